"""The run directory: its paths, its format and the names of what it holds."""
