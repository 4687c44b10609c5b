"""A new job kind and a new profiler need only rows in the tables, and their YAML files."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import OFFLINE, PYTHON

TRAINING = """
import time
for step in range(1, 201):
    print(f"[train] step={step} loss={1 / step}")
    time.sleep(0.02)
"""


@pytest.fixture(autouse=True)
def toys(ws):
    """Register the toys in every process, since finalizing has a process of its own."""
    # An idle GPU during training gives the finding `starved`, which depends on timings.
    ws.replay_gpus(gpus=1, idle=True)
    shutil.copy(Path(__file__).with_name("toys.py"), ws.write("site/toys.py", ""))
    # Only mltrace and its finalizing need the tables. The others would only start more slowly.
    code = """
        import sys
        if {"mltrace", "mltrace.finalize.steps"} & set(sys.orig_argv):
            import toys
    """
    ws.write("site/sitecustomize.py", code)
    ws.env["PYTHONPATH"] += f":{ws.path / 'site'}"
    defaults = "[square_schema, common, _self_, {profiler: none}]"
    ws.write("conf/square.yaml", f"defaults: {defaults}\n\nnumber: 2\n")
    for name in ("stamp", "slow_stamp"):
        defaults = f"[/{name}_profiler_schema@_here_, _self_]"
        ws.write(f"conf/profiler/{name}.yaml", f"defaults: {defaults}\n\nvalue: 1\n")


def train(ws, *settings):
    ws.write("job.py", TRAINING)
    ws.mltrace("run", OFFLINE, *settings, "--", PYTHON, "job.py")
    return ws.run.result()


def test_a_toy_kind_runs_under_a_toy_profiler(ws):
    ws.mltrace("square", OFFLINE, "number=12", "profiler=stamp", "profiler.value=7")
    header, result = ws.run.header, ws.run.result()
    assert (header.kind, header.tags["mltrace.profiler"]) == ("square", "stamp")
    assert (header.params["number"], header.params["profiler.value"]) == ("12", "7")
    assert result.outcome == "ok"
    assert not [note for note in result.notes if note.startswith("mltrace failed")]
    assert (result.metrics["toy/square"], result.metrics["toy/stamp"]) == (144, 7)
    assert result.metrics["wall_s"] > 0
    assert ws.run.artifacts.report.exists()


def test_a_toy_profilers_keys_are_typed(ws):
    done = ws.mltrace("square", "profiler=stamp", "profiler.value=many", status=2)
    assert "profiler.value: Value 'many'" in done.stderr


def test_a_profiler_that_does_not_distort_timings_keeps_the_findings(ws):
    result = train(ws, "profiler=stamp")
    assert result.metrics["toy/stamp"] == 1
    assert "toy/square" not in result.metrics
    assert "mltrace.finding.starved" in result.tags
    assert "mltrace.timed_under" not in ws.run.header.tags | result.tags


def test_a_profiler_that_distorts_timings_costs_the_findings(ws):
    result = train(ws, "profiler=slow_stamp")
    assert result.metrics["toy/stamp"] == 1
    assert "step_time_s" in result.metrics
    assert "mltrace.finding.starved" not in result.tags
    assert result.tags["mltrace.timed_under"] == "slow_stamp"
