"""Execute a plan into a run directory, and finalize it."""
