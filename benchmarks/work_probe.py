"""Run a script unchanged, and time and count its steps without the observer's help.

python work_probe.py FOLDER STEP COUNT SECONDS SCRIPT [ARGUMENT...]

After its first steps, the script waits for its turn among the jobs that share the folder. It is
then timed between two waits for the GPU, and ended. See work_accuracy.py for STEP and COUNT.
"""

import fcntl
import functools
import importlib
import json
import os
import runpy
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

FOLDER, STEP, COUNT = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
WAITS_AT, STARTS_AT, SECONDS = 3, 5, float(sys.argv[4])
LONGEST_WAIT_S = 600
# The script's own loops add their counts here too.
torch.probe_counts = counts = []
turn = (FOLDER / "turn").open("a")
steps = began = 0


def clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def step():
    global steps, began
    steps += 1
    if steps == WAITS_AT:
        (FOLDER / f"{os.getpid()}.ready").touch()
        deadline, jobs = clock() + LONGEST_WAIT_S, int((FOLDER / "jobs").read_text())
        while len(list(FOLDER.glob("*.ready"))) < jobs and time.perf_counter() < deadline:
            time.sleep(0.2)
        fcntl.flock(turn, fcntl.LOCK_EX)
        time.sleep(1)
    elif steps == STARTS_AT:
        counts.clear()
        began = clock()
    elif began and time.perf_counter() - began > SECONDS:
        timed = steps - STARTS_AT
        step_time_s = (clock() - began) / timed
        count = int(COUNT) if COUNT.isdecimal() else sum(map(int, counts)) / timed
        Path("clock.json").write_text(json.dumps({"step_time_s": step_time_s, "count": count}))
        fcntl.flock(turn, fcntl.LOCK_UN)
        sys.exit()


def after(owner, name, action):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        result = original(*args, **kwargs)
        action(args, result)
        return result

    setattr(owner, name, wrapper)


def count_ids(args, _):
    ids, weight = args[:2]
    # The smaller embeddings are those of positions and types.
    if len(weight) > 10_000:
        counts.append((ids != 0).sum() if COUNT == "ids-unpadded" else ids.numel())


if STEP == "optimizer":
    first = {}
    register_optimizer_step_post_hook(lambda one, *_: first.setdefault(0, one) is one and step())
else:
    module, path = STEP.split(":")
    *owners, name = path.split(".")
    after(
        functools.reduce(getattr, owners, importlib.import_module(module)), name, lambda *_: step()
    )
if COUNT == "labels":
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    after(iterator, "__next__", lambda _, batch: counts.append(len(batch[1])))
elif COUNT.startswith("ids"):
    after(torch.nn.functional, "embedding", count_ids)
sys.argv = sys.argv[5:]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
