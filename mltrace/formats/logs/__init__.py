"""A job's log: its lines, its step counters and its failures."""
