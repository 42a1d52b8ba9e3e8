"""Running a command as a Ray job."""
