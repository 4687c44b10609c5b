"""Find memory that grows from step to step, and say when it would run out."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from mltrace.formats.observer import Process
from mltrace.record.findings import Finding

# The cause of the pause in each step that a profiler disturbs.
_TRACE = "trace"
_PARTS = 4
_MIN_STEPS = 8
# Each part must grow by this share of the mean growth. Otherwise it is a jump, or levels off.
_EVEN_SHARE = 0.4
# Less growth than this may only be a cache, or the allocators' own behaviour.
_MIN_MIB = {"gpu_mib": 16, "host_mib": 64}
# On the host that grows with the job, as each of a loader's workers has a heap of its own.
_MIN_HOST_SHARE = 0.05
# A loop that does not train usually collects its outputs. Its growth is reported only if memory
# would run out within this many times its steps.
_INFERENCE_HORIZON = 10
_ADVICE = {
    "gpu_mib": "Look for tensors that are kept, such as losses or outputs in a list: keep "
    "`.item()` or `.detach().cpu()` of them instead.",
    "host_mib": "Look for a list or a cache that grows, in the loop and in the data set.",
}


class Growth(NamedTuple):
    mib_per_step: float
    first_step: int
    first_mib: float
    last_step: int
    last_mib: float

    def __str__(self) -> str:
        rate = round(self.mib_per_step, 3 if self.mib_per_step < 1 else 1)
        return (
            f"{rate:,g} MiB a step, from {self.first_mib:,.0f} MiB at step "
            f"{self.first_step:,} to {self.last_mib:,.0f} MiB at step {self.last_step:,}"
        )


def _steady_growth(points: Sequence[tuple[int, float]], min_mib: float) -> Growth | None:
    """Return the growth, if the lowest use rises evenly through the run after its first fifth.

    The lowest use ignores what comes and goes, such as an evaluation or a DataLoader's queue.
    """
    before = points[0][0] - 1 if points else 0
    steps = points[-1][0] - before if points else 0
    if steps < _MIN_STEPS:
        return None
    lowest: dict[int, tuple[float, int]] = {}
    for step, mib in points:
        part = (_PARTS + 1) * (step - 1 - before) // steps
        lowest[part] = min((mib, step), lowest.get(part, (mib, step)))
    floors = [lowest[part] for part in range(1, _PARTS + 1) if part in lowest]
    if len(floors) < _PARTS - 1 or floors[-1][0] - floors[0][0] < min_mib:
        return None
    slope = (floors[-1][0] - floors[0][0]) / (floors[-1][1] - floors[0][1])
    slopes = ((b[0] - a[0]) / (b[1] - a[1]) for a, b in pairwise(floors))
    if min(slopes) < _EVEN_SHARE * slope:
        return None
    return Growth(slope, floors[0][1], floors[0][0], *points[-1])


def growth_of(process: Process, key: str) -> Growth | None:
    """Return the growth of a process's "gpu_mib" or "host_mib", if it grows steadily.

    A profiler takes memory, and keeps some. So only the longest stretch without one counts.
    """
    traced = sorted(span.step for span in process.spans if _TRACE in span.pauses)
    stretches: dict[int, list[tuple[int, float]]] = defaultdict(list)
    for step, use in sorted(process.memory.items()):
        earlier = bisect_right(traced, step)
        if key in use and not (earlier and traced[earlier - 1] == step):
            stretches[earlier].append((step, use[key]))
    points = max(stretches.values(), key=lambda each: each[-1][0] - each[0][0], default=[])
    least_mib = min((mib for _, mib in points), default=0) if key == "host_mib" else 0
    return _steady_growth(points, max(_MIN_MIB[key], _MIN_HOST_SHARE * least_mib))


def finding(processes: Sequence[Process], key: str, left_mib: float | None) -> str | None:
    """Describe the fastest growth. `left_mib` is the memory that was still free at the end."""
    found = [(growth, p) for p in processes if (growth := growth_of(p, key))]
    if not found:
        return None
    growth, process = max(found, key=lambda pair: pair[0])
    where = "GPU memory in tensors" if key == "gpu_mib" else "Host memory"
    whose = f" of rank {process.identity.rank}" if process.identity.world_size > 1 else ""
    text = f"{where}{whose} grows by {growth}."
    step = None
    if left_mib is not None:
        # The processes share the host's memory, but each has a GPU of its own.
        rates = [each.mib_per_step for each, _ in found]
        rate = sum(rates) if key == "host_mib" else max(rates)
        step = growth.last_step + max(left_mib, 0) / rate
        if not process.identity.is_training and step > _INFERENCE_HORIZON * growth.last_step:
            return None
        text += f" At that rate it runs out near step {step:,.0f}."
    return Finding(f"{text} {_ADVICE[key]}", **growth._asdict(), runs_out_at_step=step)
