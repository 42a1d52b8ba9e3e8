"""Matching claims to machines and Ray nodes; deadlines; scaling. No I/O."""
