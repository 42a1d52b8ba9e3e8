"""Bare machines on EC2."""
