"""`check=true`: say whether an arm computes what its baseline does.

To check one config against another, run both with `check=true` in one sweep, the baseline first,
and give their runs to `checks.check`.
"""
