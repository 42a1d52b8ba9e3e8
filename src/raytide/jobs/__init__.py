"""Commands as Ray jobs: what drives the state machine, and keeps its record and its logs."""
