"""The user's side of a cluster whose controller lives on its head."""
