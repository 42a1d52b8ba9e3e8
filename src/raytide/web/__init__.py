"""Pages for people. Each is whole by itself: no script, and nothing fetched."""
