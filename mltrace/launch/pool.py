"""The GPUs that the points of a parallel sweep share out."""

import math
import time
from collections import Counter
from collections.abc import Mapping

from mltrace.errors import UsageError
from mltrace.probes.nvml import Gpu
from mltrace.report.console import say
from mltrace.runner.gpus import RELEASE_WAIT_S, occupant


class Pool:
    """A GPU that is busy at the start stays out: its user may only be between two jobs."""

    def __init__(self, names: Mapping[Gpu, str], largest_need: int) -> None:
        self.names = names
        busy = {gpu: why for gpu in names if largest_need and (why := occupant(gpu))}
        listed = ", ".join(f"GPU {names[gpu]} ({why})" for gpu, why in busy.items())
        self._gpus = [gpu for gpu in names if largest_need and gpu not in busy]
        if len(self._gpus) < largest_need:
            raise UsageError(
                f"A point needs {largest_need} of the {len(names)} GPUs, and these are busy: "
                f"{listed or 'none'}. Wait, or lower gpus."
            )
        if busy:
            say(f"Left alone, as they are busy: {listed}.")
        self._held: set[Gpu] = set()
        self._free: set[Gpu] = set()
        self._foreign: set[Gpu] = set()
        self._released: dict[Gpu, float] = {}
        self._uses: dict[str, Counter[Gpu]] = {}

    def look(self) -> None:
        self._free = {gpu for gpu in self._gpus if gpu not in self._held and not occupant(gpu)}
        # The driver frees a dead process's memory some time after the process has gone.
        long_ago = time.monotonic() - RELEASE_WAIT_S
        others = set(self._gpus) - self._held - self._free
        foreign = {gpu for gpu in others if self._released.get(gpu, -math.inf) < long_ago}
        for gpu in foreign - self._foreign:
            say(f"GPU {self.names[gpu]} has become busy, and is left alone until it is free.")
        self._foreign = foreign

    def take(self, arm: str, count: int) -> list[Gpu]:
        """None at all, unless those that the arm has had least are free: so repeats rotate."""
        uses = self._uses.setdefault(arm, Counter())
        ranked = sorted(
            (gpu for gpu in self._gpus if gpu not in self._foreign),
            key=lambda gpu: (uses[gpu], gpu not in self._free),
        )
        chosen = [gpu for gpu in self._gpus if gpu in ranked[:count]]
        if len(chosen) < count or not self._free.issuperset(chosen):
            return []
        uses.update(chosen)
        self._held.update(chosen)
        return chosen

    def give_back(self, gpus: list[Gpu]) -> None:
        self._held.difference_update(gpus)
        self._released |= dict.fromkeys(gpus, time.monotonic())
