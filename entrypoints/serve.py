"""Run `mltrace serve` as a script. Pass --help to see its arguments."""

import sys

from mltrace.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
