"""Nsight Compute: its CSV exports, its reports and its console messages."""
