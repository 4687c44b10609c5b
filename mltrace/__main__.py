"""The entry point of `python -m mltrace`."""

import sys

from mltrace.cli import main

sys.exit(main())
