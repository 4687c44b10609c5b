"""Time attention kernels over a grid of shapes. The work is done in attention/, beside this."""

import importlib

if __name__ == "__main__":
    importlib.import_module("attention.engine").main()
