"""Hydra glue: from a command line to a finished sweep."""
