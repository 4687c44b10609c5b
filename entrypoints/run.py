"""The same as `mltrace run`; see `--help`."""

import sys

from mltrace.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
