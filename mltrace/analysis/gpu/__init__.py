"""Figures and findings from GPU samples."""
