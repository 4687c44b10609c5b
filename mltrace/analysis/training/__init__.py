"""A training's progress and speed.

`progress.py` collects what the log says. `intervals.py` and `phases.py` turn step times from any
source into the step time and the phases. `bar_clock.py` gets step times from an imported log.
"""
