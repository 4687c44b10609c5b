import sys

from mltrace.cli import main

sys.exit(main())
