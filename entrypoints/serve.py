"""The same as `mltrace serve`; see `--help`."""

import sys

from mltrace.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
