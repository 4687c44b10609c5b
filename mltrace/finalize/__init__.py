"""Turn a run directory into its result and its artifacts. Start with `steps.py`."""
