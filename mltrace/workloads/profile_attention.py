"""Time attention kernels over a grid of shapes. The work is done in attention/engine.py.

When this runs as a script, its folder is on sys.path, so `attention` is a top-level package.
"""

import importlib

if __name__ == "__main__":
    importlib.import_module("attention.engine").main()
