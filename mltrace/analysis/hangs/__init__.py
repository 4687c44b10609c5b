"""Read snapshots of a job's processes: what each one is doing, and which rank holds it up."""
