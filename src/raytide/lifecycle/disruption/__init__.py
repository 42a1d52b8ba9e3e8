"""Voluntary removals of healthy workers. `pipeline.py` runs each method under one budget."""
