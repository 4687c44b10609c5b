"""From a run directory to its result and its artifacts."""
