"""Run `mltrace train` as a script. Pass --help to see its arguments."""

import sys

from mltrace.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
