"""Each of the tests' Python processes runs this first. It imports only what is built in."""

import atexit
import gc
import os
import sys

# Looking for garbage takes a fifth of a process that does little more than import torch.
gc.set_threshold(50_000)
atexit.register(gc.freeze)

# The keeper is not among these: it must be the job's ancestor, and it starts quickly.
FORKED_HELPERS = ("mltrace.finalize.", "mltrace.upload.", "mltrace.tracking.")
address = os.environ.get("PRELOADED_SERVER")
words = sys.orig_argv[sys.orig_argv.index("-m") + 1 :] if "-m" in sys.orig_argv[:4] else [""]
if address and words[0].startswith(FORKED_HELPERS):
    client = os.environ["PRELOADED_CLIENT"]
    os.execv(sys.executable, [sys.executable, "-I", "-S", client, address, *words])
