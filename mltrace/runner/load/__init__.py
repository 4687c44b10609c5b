"""The client of a serve job that has stages. It runs as a process of its own, from `stages.py`."""
