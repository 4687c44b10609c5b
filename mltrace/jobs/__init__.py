"""Typed config to Plan. Reads the machine, changes nothing."""
