"""The same as `mltrace train`; see `--help`."""

import sys

from mltrace.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
