"""Other work on the host: how it is measured, when it is a finding, and where that is said."""

import os
import subprocess

import numpy as np
import pytest

from mltrace.analysis.gpu.diagnosis import busy_host
from mltrace.analysis.gpu.telemetry import DeviceStats
from mltrace.comparison.compare import compare
from mltrace.report.answer import answer
from mltrace.report.gate import regressions
from tests.helpers import OFFLINE, PYTHON, made_run

SPINS_FOR_FIVE_SAMPLES = """
import os, pathlib
samples = pathlib.Path(os.environ["MLTRACE_RUN_DIR"], "raw", "host.csv")
while not samples.exists() or len(samples.read_text().splitlines()) < 6: pass
"""


@pytest.mark.parametrize(
    ("job", "others", "idle", "is_busy"),
    [
        (100, 3, 97, False),
        (100, 98, 2, True),
        (1500, 100, 0, True),
        (12_700, 100, 0, False),
        (100, 400, 5900, False),
        (100, 4000, 2300, True),
    ],
)
def test_other_work_counts_if_it_crowds_the_cores(job, others, idle, is_busy):
    host = DeviceStats()
    fields = {"cpu_pct": job, "other_cpu_pct": others, "idle_cpu_pct": idle}
    host.add(np.arange(3.0), {name: np.full(3, float(value)) for name, value in fields.items()})
    assert bool(busy_host(host)) == is_busy


def test_a_process_on_the_core_of_a_pinned_job_is_found(ws):
    pinned = ["taskset", "-c", str(min(os.sched_getaffinity(0))), PYTHON, "-c"]
    ws.started += [subprocess.Popen([*pinned, "while True: pass"]) for _ in range(3)]
    done = ws.mltrace("run", OFFLINE, "gpus=0", "--", *pinned, SPINS_FOR_FIVE_SAMPLES)
    assert "Other work kept" in ws.run.result().tags["mltrace.finding.busy_host"]
    assert "Other work kept" in done.stdout


def test_the_answer_and_the_gate_name_a_busy_host():
    busy = {"mltrace.finding.busy_host": "Other work."}
    runs = [made_run("a", {"wall_s": s}) for s in (1, 1.01)]
    runs += [made_run("b", {"wall_s": s}, tags=busy) for s in (1.2, 1.21)]
    comparison = compare([runs], 0.02)
    assert answer(comparison).endswith("Caution: a run had a busy host in b.")
    assert regressions(comparison, 0.05)[0].endswith("but a run had a busy host in b")
