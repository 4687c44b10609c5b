"""One reader for each log format. `base.py` says what a reader is and how to add one."""
