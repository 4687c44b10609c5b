"""Find the ranges of a trace's time that are steps, the optimizer's work, and waits for data."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from mltrace.features.traces.trace import Trace

Range = tuple[float, float]

# The names that torch.profiler, sglang and vLLM give to a step.
_STEP_MARK = re.compile(r"ProfilerStep#|step\[|execute_(\d+_)?(context|new)_")
_OPTIMIZER_STEP = "Optimizer.step#"
BACKWARD = "autograd::engine::evaluate_function"
# A last step that makes under this share of the calls of every other step is only the loop's end.
_EMPTY_SHARE = 0.1


class Ranges:
    """A set of times. Ranges that overlap are merged."""

    def __init__(self, ranges: Iterable[Range]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in sorted(ranges):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(end, self._ends[-1])
            else:
                self._starts.append(start)
                self._ends.append(end)

    def __contains__(self, time: float) -> bool:
        index = bisect_right(self._starts, time) - 1
        return index >= 0 and time < self._ends[index]

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in zip(self._starts, self._ends, strict=True)) / 1e6


def _ends_with_empty_step(trace: Trace, steps: Sequence[Range]) -> bool:
    """Return whether the profiler's `step()` began a step that the loop never took."""
    launches = (work.launched for work in trace.gpu_work if work.launched is not None)
    times = sorted([*trace.operators.starts, *launches])
    calls = [bisect_left(times, end) - bisect_left(times, start) for start, end in steps]
    return len(calls) > 1 and calls[-1] < _EMPTY_SHARE * min(filter(None, calls[:-1]), default=0)


def marked_steps(trace: Trace, skipped: Collection[int] = ()) -> list[Range]:
    """Return the steps that the trace marks. Those of torch.profiler can be skipped by number."""
    names = {f"ProfilerStep#{number}" for number in skipped}
    marks = [a for a in trace.annotations if _STEP_MARK.match(a.name) and a.name not in names]
    # A server's steps may lie within one step of the profiler.
    of_server = [mark for mark in marks if not mark.name.startswith("ProfilerStep#")]
    steps = sorted((mark.start, mark.end) for mark in of_server or marks)
    return steps[:-1] if not of_server and _ends_with_empty_step(trace, steps) else steps


def optimizer_steps(trace: Trace) -> list[Range]:
    """Return the steps of a trace without marks: each ends with a step of the last optimizer.

    The trace may have begun within the first step. So that one counts only if it calls about as
    many operators as the second, or if there is no second.
    """
    calls = sorted(a for a in trace.annotations if a.name.startswith(_OPTIMIZER_STEP))
    if not calls:
        return []
    last = max(calls, key=lambda call: call.end)
    ends = sorted(call.end for call in calls if call.name == last.name)
    # If a hook stopped the profiler within the last call, that call lasts until the export.
    ends[-1] = max(
        (end for end in trace.operators.ends if last.start < end < last.end), default=last.end
    )
    starts = trace.operators.starts
    steps = list(pairwise([min(min(trace.annotations).start, min(starts, default=ends[0])), *ends]))
    if len(steps) > 1:
        first, second = (sum(begin <= time < end for time in starts) for begin, end in steps[:2])
        if abs(first - second) > 0.01 * second:
            return steps[1:]
    return steps


def optimizer_work(trace: Trace) -> Ranges:
    """Return when an optimizer updated the parameters.

    Lightning runs the forward and backward pass within the optimizer's `step`. They are left out.
    """
    operators = zip(trace.operators.names, trace.operators.ends, strict=True)
    backward_ends = sorted(end for name, end in operators if name.startswith(BACKWARD))
    ranges = []
    for start, end, name, _ in trace.annotations:
        if name.startswith(_OPTIMIZER_STEP):
            count = bisect_right(backward_ends, end)
            ranges.append((max(start, backward_ends[count - 1]) if count else start, end))
    return Ranges(ranges)


def data_waits(trace: Trace, steps: Ranges) -> Ranges:
    """Return when the steps were fetching a batch from a DataLoader."""
    fetches = (a for a in trace.annotations if a.name.startswith("enumerate(Data"))
    return Ranges((fetch.start, fetch.end) for fetch in fetches if fetch.start in steps)
