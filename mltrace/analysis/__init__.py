"""Compute numbers and outcomes from a run directory. Nothing here writes a file."""
