"""Say what a step consists of, from a trace of torch.profiler.

The measuring process uses this too, so it needs no numpy.
"""
