"""Probes that run as processes of their own, because they initialise CUDA."""
