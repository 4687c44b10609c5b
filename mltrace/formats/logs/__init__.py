"""Read a job's log: its steps, its values and why it failed. Start with `job_log.py`."""
