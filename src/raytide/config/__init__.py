"""Reading cluster files."""
