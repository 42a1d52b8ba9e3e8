"""Ray nodes as pods."""
