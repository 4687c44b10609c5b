"""The GPUs that the points of a parallel sweep share out."""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from mltrace.errors import UsageError
from mltrace.probes import claims
from mltrace.probes.nvml import Gpu
from mltrace.record import tag_names
from mltrace.record.rundir import RunDir
from mltrace.report.console import say
from mltrace.runner.gpus import RELEASE_WAIT_S, occupant


def _claim(gpu: Gpu, owning: ExitStack) -> bool:
    return claims.claim([f"gpu/{gpu.uuid}"], owning)


def _why_busy(gpu: Gpu) -> str | None:
    with ExitStack() as trying:
        return occupant(gpu) or (None if _claim(gpu, trying) else "another mltrace has it")


class Pool:
    """A GPU that is busy at the start stays out: its user may only be between two jobs."""

    def __init__(self, names: Mapping[Gpu, str], need: int) -> None:
        self.names = names
        busy = {gpu: why for gpu in names if need and (why := _why_busy(gpu))}
        self._busy = ", ".join(f"GPU {names[gpu]} ({why})" for gpu, why in busy.items())
        self._gpus = [gpu for gpu in names if need and gpu not in busy]
        self.require(need)
        if busy:
            say(f"Left alone, as they are busy: {self._busy}.")
        self._held: dict[Gpu, ExitStack] = {}
        self._free: set[Gpu] = set()
        self._foreign: set[Gpu] = set()
        self._released: dict[Gpu, float] = {}
        # How often each arm has had each GPU, by its UUID.
        self._uses: dict[str, Counter[str]] = defaultdict(Counter)

    def require(self, need: int) -> None:
        if len(self._gpus) < need:
            busy = f", and these are busy: {self._busy}" if self._busy else ""
            raise UsageError(
                f"A point needs gpus={need}, but {len(self._gpus)} are free{busy}. "
                "Wait for them, or lower gpus."
            )

    def remember(self, runs: list[RunDir]) -> None:
        """Go on rotating from where a sweep's earlier runs left off."""
        self._uses.clear()
        for run in runs:
            with suppress(OSError, ValueError, KeyError):
                gpus = json.loads(run.artifacts.snapshots.read_bytes())["gpus"]
                self._uses[run.header.tags[tag_names.POINT]].update(gpu["uuid"] for gpu in gpus)

    def look(self) -> None:
        others = {gpu for gpu in self._gpus if gpu not in self._held}
        self._free = {gpu for gpu in others if not _why_busy(gpu)}
        # The driver frees a dead process's memory some time after the process has gone.
        long_ago = time.monotonic() - RELEASE_WAIT_S
        foreign = {g for g in others - self._free if self._released.get(g, -math.inf) < long_ago}
        for gpu in foreign - self._foreign:
            say(f"GPU {self.names[gpu]} has become busy, and is left alone until it is free.")
        self._foreign = foreign

    def take(self, arm: str, count: int) -> list[Gpu]:
        """None at all, unless those that the arm has had least are free: so repeats rotate."""
        uses = self._uses[arm]
        ranked = sorted(
            (gpu for gpu in self._gpus if gpu not in self._foreign),
            key=lambda gpu: (uses[gpu.uuid], gpu not in self._free),
        )
        chosen = {gpu: ExitStack() for gpu in self._gpus if gpu in ranked[:count]}
        if len(chosen) < count or not self._free.issuperset(chosen):
            return []
        self._held |= chosen
        if not all(_claim(*one) for one in chosen.items()):
            self.give_back(list(chosen))
            return []
        uses.update(gpu.uuid for gpu in chosen)
        return list(chosen)

    def give_back(self, gpus: list[Gpu]) -> None:
        for gpu in gpus:
            self._held.pop(gpu).close()
            self._released[gpu] = time.monotonic()
