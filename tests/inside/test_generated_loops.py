"""In random loops, the observer's count of the work is right or absent, and mostly there."""

import json
import os
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from mltrace.features.training import work
from mltrace.formats.observer_files import ProcessReader
from tests.helpers import PYTHON, ROOT

pytestmark = pytest.mark.e2e

LOOPS = Path(__file__).with_name("generated_loops.py")
SEEDS = range(int(os.environ.get("MLTRACE_LOOPS", "60")))


def read_rank(truth_file):
    """Return the process, its counted work, and its true samples and tokens in the same steps."""
    truth, folder = json.loads(truth_file.read_text()), truth_file.with_suffix("")
    folder.mkdir()
    for path in folder.parent.glob(f"*-{truth['pid']}-*.jsonl"):
        shutil.move(path, folder)
    (process,) = ProcessReader(folder).read()
    assert (process.steps, process.faults) == (12, {}), truth_file
    spans = [(b, b.step - a.step) for a, b in pairwise(process.spans) if "exit" not in b.pauses]
    size, first, last = len(truth["batches"]) // 12, process.spans[0].step, spans[-1][0].step
    columns = zip(*truth["batches"][first * size : last * size], strict=True)
    return process, work.count(process, spans), [sum(one) / (last - first) for one in columns]


def test_no_count_is_wrong(tmp_path):
    from tests.inside.generated_loops import settings

    observer = {"PYTHONPATH": str(ROOT / "mltrace/inside/site"), "MLTRACE_OBSERVER_DIR": tmp_path}
    command = [PYTHON, LOOPS, "0", str(SEEDS[-1])]
    subprocess.run(command, cwd=tmp_path, env=os.environ | observer, check=True)
    wrong, absent = [], []
    for seed in SEEDS:
        chosen = settings(seed)
        ranks = map(read_rank, sorted(tmp_path.glob(f"{seed}-*.json")))
        processes, counted, truths = zip(*ranks, strict=True)
        job = work.of_job(counted, processes)
        sharing = 2 if chosen["ranks"] == "tensor_parallel" else 1
        true_counts = [sum(column) / sharing for column in zip(*truths, strict=True)]
        for unit, true in zip(("samples", "tokens"), true_counts, strict=True):
            count = getattr(job, unit)
            if count is not None and (count != pytest.approx(true) or chosen["ranks"] == "by_hand"):
                wrong.append((seed, unit, count, true, chosen))
            elif count is None and true and not may_be_absent(unit, chosen):
                absent.append((seed, unit, job.doubt, chosen))
    assert not wrong, "\n".join(map(str, wrong))
    assert not absent, "\n".join(map(str, absent))


def may_be_absent(unit, chosen):
    is_data_parallel = chosen["ranks"] != "by_hand"
    is_unclear = chosen["data"] in ("graphs", "time_first") or chosen["passing"] == "list"
    is_doubtful = not chosen["loader"] and (is_unclear or chosen["model"] == "siamese")
    return not is_data_parallel or (unit == "samples" and is_doubtful)
