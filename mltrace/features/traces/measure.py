"""Measure a trace: its totals over the whole file, and the profile of its mean step."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from operator import sub

from mltrace.features.traces import classes, flops, ranges
from mltrace.features.traces.contexts import NONE, Call, Contexts
from mltrace.features.traces.profile import PYTHON, Phase, Place, Profile, Row
from mltrace.features.traces.ranges import Range, Ranges
from mltrace.features.traces.trace import MODULE_MARK, GpuWork, Trace

# The fields of a Place, without its figures.
_PlaceKey = tuple[Phase, str, bool, str]


def of_busiest_gpu(trace: Trace) -> list[GpuWork]:
    """Return the work of one GPU. Added together, several would seem to be never idle."""
    busy: dict[str, float] = defaultdict(float)
    for work in trace.gpu_work:
        busy[work.device] += work.end - work.start
    busiest = max(busy, key=lambda device: busy[device], default=None)
    return [work for work in trace.gpu_work if work.device == busiest]


def _class_of(work: GpuWork) -> str:
    return classes.classify(work.name, work.operator) if work.is_kernel else classes.COPY


def _busy_seconds(gpu_work: Sequence[GpuWork]) -> tuple[float, float, float]:
    """Return the compute, the communication that it does not hide, and the copies beyond both."""
    kernels = [work for work in gpu_work if work.is_kernel]
    computing = [work for work in kernels if _class_of(work) != classes.COMMUNICATION]
    compute, with_communication, with_copies = (
        Ranges((work.start, work.end) for work in some).seconds
        for some in (computing, kernels, gpu_work)
    )
    return compute, max(with_communication - compute, 0), max(with_copies - with_communication, 0)


def _span(trace: Trace) -> Range:
    """Return the time from the GPU's first work to its last, or else that of the operators."""
    gpu_work = of_busiest_gpu(trace)
    if gpu_work:
        return min(work.start for work in gpu_work), max(work.end for work in gpu_work)
    return min(trace.operators.starts), max(trace.operators.ends)


def totals(trace: Trace) -> dict[str, float]:
    """Return the timeline/ metrics, which are of the whole file."""
    start, end = _span(trace)
    figures = {"span_s": (end - start) / 1e6}
    if trace.gpu_work:
        busy = _busy_seconds(of_busiest_gpu(trace))
        figures |= dict(zip(("compute_s", "communication_s", "copy_s"), busy, strict=True))
        figures |= {"idle_s": max(figures["span_s"] - sum(busy), 0), "syncs": len(trace.waits)}
    return {f"timeline/{name}": value for name, value in figures.items()}


def _printable(name: str) -> str:
    return "".join(filter(str.isprintable, name))


class _Sums:
    """Adds up the calls of the steps: by kernel, by place and by shape."""

    def __init__(self, trace: Trace, contexts: Contexts, operators: Sequence[str]) -> None:
        """`operators` are those of the calls to come, in the order in which the host made them."""
        self._attention = classes.unfused_attention(operators)
        self._contexts = contexts
        self._tally = flops.Tally(trace, contexts)
        # The calls and the seconds of each.
        self._rows: dict[tuple[str, str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._places: dict[_PlaceKey, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, position: int, call: Call) -> None:
        work_class, operator, kernel, time, seconds, context = call[:6]
        if work_class not in (classes.COMMUNICATION, classes.COPY, PYTHON):
            if position in self._attention:
                work_class = classes.UNFUSED_ATTENTION
            elif context.phase is Phase.OPTIMIZER and time in self._contexts.optimizer:
                work_class = classes.OPTIMIZER
        totals = [self._places[context.phase, context.module, context.is_compiled, work_class]]
        if work_class != PYTHON:
            totals.append(self._rows[work_class, operator, kernel])
            self._tally.add(call)
        for total in totals:
            total[0] += 1
            total[1] += seconds

    def added_to(self, profile: Profile, steps: Sequence[Range]) -> Profile:
        count = len(steps) or 1
        rows = [Row(*key, calls / count, s / count) for key, (calls, s) in self._rows.items()]
        return replace(
            profile,
            rows=sorted(rows, key=lambda row: -row.seconds),
            places=[Place(*key, n / count, s / count) for key, (n, s) in self._places.items()],
            modules=self._contexts.modules,
            looping=self._contexts.looping_modules(),
            flops=self._tally.flops(steps),
        ).with_names(_printable)


def _launch_time(work: GpuWork) -> float:
    return work.start if work.launched is None else work.launched


def _gpu_profile(trace: Trace, steps: Sequence[Range], step_s: float, wait_s: float) -> Profile:
    gpu_work, waits, count = of_busiest_gpu(trace), trace.waits, len(steps) or 1
    busy = [(work.start, work.end) for work in gpu_work]
    if steps:
        # Work without a recorded launch was launched before the trace began.
        within = Ranges(steps)
        gpu_work = [w for w in gpu_work if w.launched is not None and w.launched in within]
        waits = [wait for wait in waits if wait.start in within]
    gpu_work.sort(key=_launch_time)
    contexts = Contexts(trace)
    # A matmul's memset is not a matmul of its own.
    sums = _Sums(trace, contexts, [work.operator if work.is_kernel else "" for work in gpu_work])
    for position, work in enumerate(gpu_work):
        names, seconds = (_class_of(work), work.operator, work.name), (work.end - work.start) / 1e6
        where = contexts.of_work(work), work.call, work.is_in_graph
        sums.add(position, Call(*names, _launch_time(work), seconds, *where))
    compute_s, communication_s, copy_s = (seconds / count for seconds in _busy_seconds(gpu_work))
    if steps and gpu_work:
        # The host may run ahead. Then the steps take longer on the GPU, or wait for earlier work.
        busy_s = compute_s + communication_s + copy_s
        idle_s = (Ranges([*steps, *busy]).seconds - Ranges(busy).seconds) / count
        step_s = max(min(step_s, busy_s + idle_s), busy_s)
    launches = len({_launch_time(work) for work in gpu_work if work.is_kernel}) / count
    figures = (compute_s, communication_s, copy_s, launches, len(waits) / count)
    device = trace.devices.get(gpu_work[0].device, "") if gpu_work else ""
    return sums.added_to(
        Profile(True, len(steps), step_s, wait_s, [], *figures, device=device), steps
    )


def _own_times(trace: Trace, contexts: Contexts) -> Sequence[float]:
    """Return the time of each call, without that of the calls within it."""
    starts, ends = trace.operators.starts, trace.operators.ends
    own = array("d", map(sub, ends, starts))
    for index, caller in enumerate(contexts.callers):
        if caller != NONE:
            own[caller] -= min(ends[index], ends[caller]) - starts[index]
    return own


def _cpu_profile(trace: Trace, steps: Sequence[Range], step_s: float, wait_s: float) -> Profile:
    """Profile the thread with the most calls. A DataLoader's calls count as waiting for data."""
    operators, within = trace.operators, Ranges(steps or [_span(trace)])
    loading, contexts = ranges.data_waits(trace, within), Contexts(trace)
    starts, own = operators.starts, _own_times(trace, contexts)
    of_thread = max(contexts.by_thread.values(), key=len)
    indexes = [i for i in of_thread if starts[i] in within and starts[i] not in loading]
    sums = _Sums(trace, contexts, [operators.names[index] for index in indexes])
    compute_s = 0.0
    for position, index in enumerate(indexes):
        name, seconds = operators.names[index], max(own[index], 0.0) / 1e6
        work_class = PYTHON if name.startswith(MODULE_MARK) else classes.classify("", name)
        compute_s += 0 if work_class == PYTHON else seconds / (len(steps) or 1)
        context = contexts.of_call[index]
        sums.add(position, Call(work_class, name, "", starts[index], seconds, context, index))
    return sums.added_to(Profile(False, len(steps), step_s, wait_s, [], compute_s), steps)


def profile(trace: Trace, steps: Sequence[Range] | None = None) -> Profile:
    """Return the mean of the given steps, or by default of those that can be found in the trace."""
    if steps is None:
        found = profile(trace, ranges.marked_steps(trace) or ranges.optimizer_steps(trace))
        # If no work can be assigned to the steps, as without its launches, they would seem idle.
        return found if found.rows else profile(trace, [])
    within, count = Ranges(steps or [_span(trace)]), len(steps) or 1
    wait_s = ranges.data_waits(trace, within).seconds / count
    measure = _gpu_profile if trace.gpu_work else _cpu_profile
    return measure(trace, steps, within.seconds / count, wait_s)
