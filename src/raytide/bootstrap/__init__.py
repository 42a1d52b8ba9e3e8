"""Turns a bare machine into a Ray node, with the system's `ssh` and `rsync`."""
