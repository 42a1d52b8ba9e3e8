"""Pages for people: the dashboard, and the report of a simulation. None uses another host."""
