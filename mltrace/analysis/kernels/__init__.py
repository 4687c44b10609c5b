"""Figures of single kernels: ncu captures and attention profiles."""
