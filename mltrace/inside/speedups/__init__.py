"""Apply the job's `speedups`. Unlike the observer, this changes how the job computes.

It runs in the timed runs and in the pass of `check=true` alike. features/tune/speedups.py has each
speed-up's edit, and says what it may change.
"""
