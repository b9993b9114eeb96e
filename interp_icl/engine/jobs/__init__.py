"""Planning a job, sharing it among processes, and keeping its progress."""
