"""Readers of the machine: GPUs, processes and provenance."""
