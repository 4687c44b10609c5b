"""Run the points of one invocation: one after another, in parallel or on Slurm.

A point is one config with its Plan (points.py). SweepSession (session.py) runs the one loop: a
Search proposes points, a Runner runs them, and the Search sees their results and proposes again.

    Searches   session.py (a grid), searches/, and resume.py, which continues one
    Runners    serial.py, parallel.py, slurm.py
"""
