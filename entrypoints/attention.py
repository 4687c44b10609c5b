"""The same as `mltrace attention`; see `--help`."""

import sys

from mltrace.cli import main

if __name__ == "__main__":
    sys.exit(main(["attention", *sys.argv[1:]]))
