"""`speedups` changes how an unmodified job computes, and `mltrace tune` searches for the best set.

The speed-ups themselves are in inside/speedups/.
"""
