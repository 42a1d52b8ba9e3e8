"""A cluster whose head and controller run on this machine."""
