"""`mltrace doctor`: what this machine can measure, and how to fix what it cannot."""

import importlib.util
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mltrace.errors import UsageError
from mltrace.probes import ncu, nvml, visible
from mltrace.record import clock
from mltrace.record.catalogue import GPU_FIELDS
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.report.console import show
from mltrace.tracking import address, schema
from mltrace.tracking.cursor import Cursor
from mltrace.tracking.faults import StoreError, classify
from mltrace.tracking.store import Store

_LOW_DISK_GIB = 1
# "limit" costs a measurement; "fail" would cost a job or its upload.
_OK, _LIMIT, _FAIL = "ok", "limit", "fail"


class Finding(NamedTuple):
    level: str
    subject: str
    text: str


def _gpu(gpu: nvml.Gpu) -> Iterator[Finding]:
    device = nvml.Device(gpu)
    device.dear(clock.now())
    time.sleep(0.15)
    sample = device.cheap() | device.dear(clock.now())
    subject = f"GPU {gpu.index}"
    yield Finding(
        _OK, subject, f"{gpu.name}, {gpu.uuid}: {len(sample)} of {len(GPU_FIELDS)} fields"
    )
    if missing := [field.name for field in GPU_FIELDS if field.name not in sample]:
        why = (
            "A MIG slice has no power or activity of its own; use a whole GPU for those."
            if gpu.is_mig
            else "The card or driver lacks them; activity needs Hopper or later, and NVLink links."
        )
        yield Finding(_LIMIT, subject, f"no {', '.join(missing)}. {why}")
    if sample.get("processes"):
        advice = "Their load would count as the job's; choose free GPUs with gpus=[...]."
        yield Finding(_LIMIT, subject, f"{sample['processes']:g} processes are on it. {advice}")


def _gpus() -> Iterator[Finding]:
    machine = nvml.inventory()
    selection = visible.select(machine, os.environ, None)
    if machine.driver:
        yield Finding(_OK, "driver", f"{machine.driver}, CUDA {machine.cuda}")
    if selection.problem:
        advice = (
            f"Correct or unset {visible.VARIABLE}."
            if machine.cards
            else "Install the NVIDIA driver, or start the container with --gpus all."
        )
        yield Finding(_LIMIT, "GPU", f"{selection.problem}, so no GPU metrics. {advice}")
    for gpu in selection.gpus:
        yield from _gpu(gpu)


def _ncu() -> Iterator[Finding]:
    program = ncu.find()
    if program is None:
        advice = "Install Nsight Compute, or give jobs profiler.path."
        yield Finding(_LIMIT, "ncu", f"not found, so no kernel counters. {advice}")
    elif not nvml.inventory().cards:
        yield Finding(_LIMIT, "ncu", f"{ncu.version(program)} can only read reports without a GPU")
    elif problem := ncu.counter_problem(program, os.environ):
        yield Finding(_LIMIT, "ncu", f"{ncu.version(program)}: {problem}.")
    else:
        yield Finding(_OK, "ncu", f"{ncu.version(program)} at {program} can read counters")


def _tools() -> Iterator[Finding]:
    if importlib.util.find_spec("torch"):
        yield Finding(_OK, "torch", f"in {sys.executable}")
    else:
        yield Finding(_LIMIT, "torch", f"not in {sys.executable}. Give train jobs python=PATH.")
    for program, loss, advice in (
        ("git", "runs have no commit or diff", "Install git."),
        ("nvidia-smi", "runs have no GPU topology", "It comes with the NVIDIA driver."),
    ):
        path = shutil.which(program)
        yield Finding(_OK if path else _LIMIT, program, path or f"not on PATH: {loss}. {advice}")


def _outputs() -> Iterator[Finding]:
    folder = Path(OUTPUTS) if Path(OUTPUTS).exists() else Path()
    free_gib = shutil.disk_usage(folder).free / (1 << 30)
    if not os.access(folder, os.W_OK):
        yield Finding(
            _FAIL, "outputs", f"cannot write {folder.resolve()}. Start in another folder."
        )
    elif free_gib < _LOW_DISK_GIB:
        yield Finding(_LIMIT, "outputs", f"only {free_gib:.2f} GiB are free. Make room.")
    else:
        yield Finding(_OK, "outputs", f"{Path(OUTPUTS).resolve()}, {free_gib:,.0f} GiB free")
    runs = []
    for run in RunDir.all_under(Path(OUTPUTS), damaged_too=True):
        problem = run.damage()
        if problem:
            yield Finding(_LIMIT, "outputs", problem)
        else:
            runs.append(run)
    if waiting := sum(not any(c.done for c in Cursor.all_of(run)) for run in runs):
        yield Finding(_LIMIT, "outputs", f"{waiting} runs are not uploaded. Run `mltrace sync`.")


def _store(uri: str | None) -> Iterator[Finding]:
    store = address.readable(uri)
    database = address.sqlite_path(store)
    if database and not database.exists():
        yield Finding(_OK, "store", f"{store} will be created by the first run")
        return
    reader = Store(store, read_only=True)
    if address.is_database(store):
        try:
            found = schema.inspect(store)
        except Exception as error:
            raise classify(error, reader.name) from error
        if found is schema.Schema.EMPTY:
            yield Finding(_OK, "store", f"{reader.name} will be set up by the first run")
            return
        if found is not schema.Schema.CURRENT:
            raise schema.refusal(store, found)
    with reader.session() as client:
        client.search_experiments(max_results=1)
    yield Finding(_OK, "store", f"{address.public(store)} answers")


def examine(uri: str | None) -> int:
    """Returns the exit status."""
    status = 0
    checks = {
        "GPU": _gpus(),
        "ncu": _ncu(),
        "tools": _tools(),
        "outputs": _outputs(),
        "store": _store(uri),
    }
    for subject, check in checks.items():
        findings: list[Finding] = []
        try:
            findings.extend(check)
        except (UsageError, StoreError) as error:
            findings.append(Finding(_FAIL, subject, str(error)))
        for finding in findings:
            show(f"{finding.level:6}{finding.subject:12}{finding.text}")
            status |= finding.level == _FAIL
    return status
