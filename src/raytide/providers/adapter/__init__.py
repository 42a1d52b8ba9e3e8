"""Runs Ray's own `NodeProvider` classes as a `Cloud`."""
