"""The files that GPU monitors write, such as nvidia-smi's CSV."""
