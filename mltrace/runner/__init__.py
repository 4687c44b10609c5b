"""Execute one Plan into a run directory, and watch it."""
