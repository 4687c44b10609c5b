"""The job's GPUs around a run: opening them, snapshots, and waiting for their memory."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict

from mltrace.probes.nvml import Device, Gpu, Sample
from mltrace.record import clock
from mltrace.record.files import write_json
from mltrace.record.rundir import RunDir
from mltrace.report.console import say

RELEASE_WAIT_S = 30.0
_SLACK_MIB = 64
# More than an old driver reserves for itself.
_IDLE_MIB = 1024


class Snapshots:
    def __init__(self, run: RunDir, gpus: tuple[Gpu, ...]) -> None:
        self._path = run.artifacts.snapshots
        self._gpus = gpus
        self._taken: dict[str, list[Sample]] = {}

    def take(self, moment: str) -> None:
        samples = []
        for device in map(Device, self._gpus):
            samples.append({"time": clock.now(), **device.cheap(), **device.dear(clock.now())})
            samples[-1].pop("job_processes", None)
            device.close()
        self._taken[moment] = samples
        write_json(self._path, {"gpus": list(map(asdict, self._gpus)), **self._taken})


def memory_in_use(gpus: tuple[Gpu, ...]) -> dict[Gpu, float]:
    samples = {gpu: Device(gpu).cheap() for gpu in gpus}
    return {gpu: sample["memory_mib"] for gpu, sample in samples.items() if "memory_mib" in sample}


def occupant(gpu: Gpu) -> str | None:
    """What shows that somebody uses the GPU. A container may not see other people's processes."""
    try:
        with closing(Device(gpu)) as device:
            sample = device.cheap() | device.dear(clock.now())
    except Exception as error:
        return f"it cannot be read: {error}"
    mib, processes = sample.get("memory_mib", 0), sample.get("processes", 0)
    return f"{mib:,.0f} MiB in use" if processes or mib > _IDLE_MIB else None


def await_release(before: dict[Gpu, float], cancelled: Callable[[], bool]) -> None:
    """The driver frees a dead process's memory some time after the process has gone."""
    deadline = time.monotonic() + RELEASE_WAIT_S
    while not cancelled():
        now = memory_in_use(tuple(before))
        held = {
            gpu: mib - before[gpu] for gpu, mib in now.items() if mib > before[gpu] + _SLACK_MIB
        }
        if not held:
            return
        if time.monotonic() > deadline:
            where = ", ".join(f"GPU {gpu.index}: {mib:,.0f} MiB" for gpu, mib in held.items())
            say(f"More memory is in use than before the last point ({where}); going on anyway.")
            return
        time.sleep(0.1)
