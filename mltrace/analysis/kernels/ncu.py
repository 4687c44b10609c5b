"""Choose a launch from an ncu capture, check it, and say what bounds it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mltrace.formats.ncu.launch import Launch, LaunchGrid, grid_text
from mltrace.formats.ncu.messages import short_name
from mltrace.record.catalogue import KERNEL, STALL_PREFIX, key_part

DURATION = "kernel/duration_ns"
_STALL = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio|stall (.+)")
# A warp that issues, or is ready and waits its turn, is not stalled.
_NOT_STALLS = ("selected", "not_selected")
_MAIN_STALLS = 5
# The thresholds of ncu's own bottleneck rule.
_LATENCY_BELOW_PCT, _BALANCED_WITHIN_PCT = 60, 10
_MAX_LISTED = 6


class Shape(NamedTuple):
    """The launches of one kernel with one grid and block."""

    launches: list[Launch]
    # The one whose duration is the median.
    typical: Launch
    duration_ns: float | None


def _values(launch: Launch) -> dict[tuple[str, str], float]:
    """By name and unit: `Memory Throughput` is a share in one section, and a rate in another."""
    return {
        (measure.name.lower(), measure.unit): measure.value
        for measure in reversed(launch.measures)
        if isinstance(measure.value, float) and math.isfinite(measure.value)
    }


def headline(launch: Launch) -> dict[str, float]:
    values = _values(launch)
    metrics = {}
    for counter in KERNEL:
        found = (values.get((name.lower(), counter.ncu_unit)) for name in counter.sources)
        if (value := next((value for value in found if value is not None), None)) is not None:
            metrics[counter.name] = value
    if launch.grid:
        metrics["kernel/blocks"] = math.prod(launch.grid)
    stalls = {
        key_part(reason[1] or reason[2]): value
        for (name, unit), value in values.items()
        if (reason := _STALL.fullmatch(name)) and unit in ("inst", "")
    }
    main = sorted(stalls.keys() - _NOT_STALLS, key=lambda name: (-stalls[name], name))
    return metrics | {STALL_PREFIX + name: stalls[name] for name in main[:_MAIN_STALLS]}


def duration_ns(launch: Launch) -> float | None:
    return headline(launch).get(DURATION)


def shapes(launches: Sequence[Launch]) -> list[Shape]:
    """The longest-running first."""
    groups: dict[tuple[str, LaunchGrid | None, LaunchGrid | None], list[Launch]] = {}
    for launch in launches:
        groups.setdefault((launch.name, launch.grid, launch.block), []).append(launch)
    found = []
    for group in groups.values():
        typical = sorted(group, key=lambda one: duration_ns(one) or 0)[(len(group) - 1) // 2]
        found.append(Shape(group, typical, duration_ns(typical)))
    return sorted(found, key=lambda shape: -(shape.duration_ns or 0))


def select(found: Sequence[Shape], grid: LaunchGrid | None) -> Shape | None:
    return next((shape for shape in found if grid in (None, shape.typical.grid)), None)


def listing(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _MAX_LISTED} more" if len(distinct) > _MAX_LISTED else ""
    return ", ".join(distinct[:_MAX_LISTED]) + more


def wrong_grid(found: Sequence[Shape], grid: LaunchGrid | None) -> str:
    grids = listing([grid_text(shape.typical.grid) for shape in found])
    kernels = listing([short_name(shape.typical.name) for shape in found])
    return f"no launch has grid {grid_text(grid)}; captured instead: {grids} of {kernels}"


def bound(metrics: Mapping[str, float]) -> str | None:
    """One line: compute, memory, both or latency, with the counters that say so."""
    compute, memory = metrics.get("kernel/compute_pct"), metrics.get("kernel/memory_pct")
    if compute is None or memory is None:
        return None

    def detail(label: str, key: str) -> str:
        return f", {label} {metrics[key]:.0f}%" if key in metrics else ""

    shares = f"compute is at {compute:.0f}% of its peak and memory at {memory:.0f}%"
    if max(compute, memory) < _LATENCY_BELOW_PCT:
        stalls = {key: value for key, value in metrics.items() if key.startswith(STALL_PREFIX)}
        reason = max(stalls, key=stalls.__getitem__, default="").removeprefix(STALL_PREFIX)
        stall = f"; warps stall most on {reason.replace('_', ' ')}" if reason else ""
        return f"latency: {shares}{detail('occupancy', 'kernel/occupancy_pct')}{stall}"
    if abs(compute - memory) < _BALANCED_WITHIN_PCT:
        return f"compute and memory: {shares}"
    if compute > memory:
        return f"compute: {shares}{detail('the tensor pipe', 'kernel/tensor_pct')}"
    return f"memory: {shares}{detail('DRAM', 'kernel/dram_pct')}"
