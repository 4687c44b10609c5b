"""`check=true`: say whether an arm computes what its baseline does.

To check one config against another, run both with `check=true` in one sweep, the baseline first,
and give their runs to `checks.check`. The passes get the plan's observer settings, but not
MLTRACE_OBSERVER_DIR, so whatever changes the job from inside must load without that.
"""
