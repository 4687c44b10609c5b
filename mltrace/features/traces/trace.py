"""Read a trace of torch.profiler as a stream, and keep only the events that mltrace uses.

All times are microseconds, whatever the file's `displayTimeUnit` says.
"""

import gc
import json
import math
import re
import sys
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from pathlib import Path
from statistics import median_high
from typing import Any, NamedTuple, TextIO

import ijson

from mltrace.features.traces import formulas
from mltrace.features.traces.classes import short_name
from mltrace.formats.text import FormatError, open_text, read_start
from mltrace.wording import listing, one_line

EVENTS_KEY = "traceEvents"
# The trace format also allows a bare list of events, each of which has a phase.
_BARE_LIST = re.compile(r'\s*\[\s*\{[^}]*"ph"\s*:\s*"[A-Za-z]"')
KERNEL = "kernel"
# The categories that are work of the GPU. Annotations and cuda_sync are on its rows too, but are
# not. In this table and the next two, the capitalised names are those of PyTorch 1.
_GPU_WORK = {KERNEL: KERNEL, "gpu_memcpy": "copy", "gpu_memset": "copy"}
_GPU_WORK |= {"Kernel": KERNEL, "Memcpy": "copy", "Memset": "copy"}
_CUDA_CALLS = {"cuda_runtime", "cuda_driver", "Runtime", "xpu_runtime", "xpu_driver"}
_CUDA_CALLS |= {"mtia_runtime", "privateuse1_runtime", "privateuse1_driver"}
_HOST_WORK = {"cpu_op", "user_annotation", "Operator"}
# Of the frames of with_stack=True, only the calls of modules are used.
_FRAME = "python_function"
MODULE_MARK = "nn.Module: "
_USED = {*_GPU_WORK, *_CUDA_CALLS, *_HOST_WORK, _FRAME}
# PyTorch 1 gives its annotations the category of operators. All their names have a "#".
_ANNOTATION = re.compile(r"ProfilerStep#|Optimizer\.|enumerate\(Data")
_WAITS = re.compile(
    r"(cuda|cu|hip)((Stream|Device|Event|Ctx|Thread)Synchronize|Memcpy(WithStream|DtoH)?(_\w+)?$)"
    r"|(ur|pi)(Events?Wait|QueueFinish)$|ze\w+HostSynchronize"
)
_DEVICE = re.compile(r'"id": ?(\d+),\s*"name": ?"([^"]*)"')
# Some versions do not escape a name that comes from Python. This matches one that may need it.
_RAW_NAME = re.compile(
    r'("(?:python_function|user_annotation)", ?"name": ?")(?![^"\\\x00-\x1f]*", ?"\w+":)'
    r'(.*?)(?=", ?"(?:pid|ts)":)'
)
# An event this far from the middle of a trace, or this long before its launch, has a wrong time.
_MAX_DISTANCE_US, _MAX_CLOCK_SKEW_US = 3600e6, 1e6
# ijson builds all the events of a piece at once. A few at a time stay in the CPU's cache.
_PIECE_CHARS = 1 << 13
_MAX_DEPTH = 300


class HostEvent(NamedTuple):
    start: float
    end: float
    name: str
    thread: str


@dataclass(slots=True)
class GpuWork:
    """A kernel, a memcpy or a memset."""

    start: float
    end: float
    name: str
    is_kernel: bool
    device: str
    grid: tuple[int, ...]
    # When the host launched it, and the innermost operator at that time, if the trace says so.
    launched: float | None = None
    operator: str = ""
    # The index of that call, and the thread of the launch.
    call: int | None = None
    thread: str = ""
    is_in_graph: bool = False


class Operators:
    """The calls of operators, in columns: a large trace has millions."""

    def __init__(self) -> None:
        self.starts, self.ends = array("d"), array("d")
        self.names: list[str] = []
        self.threads: list[str] = []
        # The number that a call shares with its node of the backward pass, or -1.
        self.sequence_numbers = array("q")
        # The cost of each call whose shapes tell it, by its index.
        self.costs: dict[int, formulas.Cost] = {}

    def append(self, start: float, end: float, name: str, thread: str, args: Any) -> None:
        if name in formulas.OPERATORS and (cost := formulas.cost_of(name, args)):
            self.costs[len(self.names)] = cost
        self.sequence_numbers.append(args.get("Sequence number", -1))
        self.starts.append(start)
        self.ends.append(end)
        self.names.append(name)
        self.threads.append(thread)


@dataclass
class Trace:
    event_count: int = 0
    gpu_work: list[GpuWork] = field(default_factory=list)
    operators: Operators = field(default_factory=Operators)
    # The host's annotations, such as the marks of steps.
    annotations: list[HostEvent] = field(default_factory=list)
    # The calls in which the host waited for the GPU.
    waits: list[HostEvent] = field(default_factory=list)
    # The name of each GPU, by its number.
    devices: dict[str, str] = field(default_factory=dict)
    # The names of the events that were left out, as their times cannot be right.
    impossible: list[str] = field(default_factory=list)


def notes_on(trace: Trace) -> list[str]:
    if not trace.impossible:
        return []
    count = len(trace.impossible)
    events = "1 event" if count == 1 else f"{count:,} events"
    names = one_line(listing(short_name(name) for name in trace.impossible))
    return [f"The figures leave out {events} with an impossible time: {names}."]


def is_trace(head: str) -> bool:
    """Return whether a file that starts with this text is a trace, or the start of one."""
    has_key = head.lstrip().startswith("{") and re.search(rf'"{EVENTS_KEY}"\s*:', head)
    return bool(has_key or _BARE_LIST.match(head))


def _added_depth(text: str) -> int:
    return text.count("[") + text.count("{") - text.count("]") - text.count("}")


def _escaped(found: re.Match[str]) -> str:
    with suppress(ValueError):
        json.loads(f'"{found[2]}"')
        return found[0]
    return found[1] + json.dumps(found[2])[1:-1]


def _pieces(file: TextIO, devices: dict[str, str]) -> Iterator[bytes]:
    while text := file.read(_PIECE_CHARS) + file.readline(_PIECE_CHARS):
        devices.update(_DEVICE.findall(text.partition('"deviceProperties"')[2].partition("]")[0]))
        if _FRAME in text or "user_annotation" in text:
            text = _RAW_NAME.sub(_escaped, text)
        # ijson's memory grows with the square of the depth. A piece with events needs no check.
        if '"ph"' not in text and _added_depth(text) > _MAX_DEPTH:
            raise FormatError("it is nested too deeply for a trace; record the trace again")
        yield text.encode()


@contextmanager
def _json_source(path: Path, devices: dict[str, str]) -> Iterator[Any]:
    """Open a file for ijson, and turn its errors into FormatError. `devices` is filled in."""
    with open_text(path) as file:
        try:
            yield ijson.from_iter(_pieces(file, devices))
        except ijson.JSONError as error:
            reason = str(error).partition("\n")[0].rstrip(". ")
            if "premature EOF" in reason:
                raise FormatError(
                    "the trace is cut short; copy it again, or let the job finish writing it"
                ) from None
            raise FormatError(
                f"the trace is not valid JSON ({reason}); with_stack=True often causes that, so "
                "record it again without"
            ) from None


def read_events(path: Path, use_float: bool, devices: dict[str, str]) -> Iterator[Any]:
    """Yield each event as it is in the file. Without `use_float`, fractions are Decimals."""
    prefix = "item" if _BARE_LIST.match(read_start(path, _PIECE_CHARS)) else f"{EVENTS_KEY}.item"
    with _json_source(path, devices) as source:
        yield from ijson.items(source, prefix, use_float=use_float)


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the file's top-level keys other than its events. They may follow the events."""
    events_key = ("", "map_key", EVENTS_KEY)
    with _json_source(path, {}) as source:
        tokens = (
            token
            for token in ijson.parse(source)
            if token[0].partition(".")[0] != EVENTS_KEY and token != events_key
        )
        return dict(ijson.kvitems(tokens, ""))


@lru_cache(maxsize=1024)
def _thread_name(pid: object, tid: object) -> str:
    return f"{pid}/{tid}"


class _Reader:
    """Collects a trace's events, which come in no useful order, and then links them."""

    def __init__(self, plausible: tuple[float, float]) -> None:
        self.trace = Trace()
        self._earliest, self._latest = plausible
        # Times count from the first event. Near a Unix time, a float would lose their fractions.
        self._origin: float | None = None
        # The time and the thread of each launch, and whether it is of a CUDA graph.
        self._launches: dict[int, tuple[float, str, bool]] = {}
        # Each operator's "External id", and that and the "correlation" of each piece of GPU work.
        self._operator_ids = array("q")
        self._links: list[tuple[int | None, int | None]] = []

    def add(self, event: dict[str, Any]) -> None:
        self.trace.event_count += 1
        category = event.get("cat")
        if category not in _USED or event.get("ph") != "X":
            return
        if category == _FRAME and not event["name"].startswith(MODULE_MARK):
            return
        time, duration = float(event["ts"]), float(event["dur"])
        if not math.isfinite(time + duration):
            raise ValueError("its time is not a finite number")
        if time < self._earliest or time + duration > self._latest:
            self.trace.impossible.append(str(event["name"]))
            return
        if self._origin is None:
            self._origin = time
        start = time - self._origin
        end = start + duration if duration > 0 else start
        name, args = sys.intern(event["name"]), event.get("args") or {}
        external_id = args.get("External id") or args.get("external id")
        if category in _GPU_WORK:
            device = sys.intern(str(args.get("device", event.get("pid"))))
            grid = tuple(map(int, args.get("grid", ())))
            is_kernel = _GPU_WORK[category] == KERNEL
            self.trace.gpu_work.append(GpuWork(start, end, name, is_kernel, device, grid))
            self._links.append((external_id, args.get("correlation")))
            return
        thread = _thread_name(event.get("pid"), event.get("tid"))
        if category in _CUDA_CALLS:
            if "correlation" in args:
                self._launches[args["correlation"]] = start, thread, "Graph" in name
            if _WAITS.match(name):
                self.trace.waits.append(HostEvent(start, end, name, thread))
        elif category == "user_annotation" or ("#" in name and _ANNOTATION.match(name)):
            self.trace.annotations.append(HostEvent(start, end, name, thread))
        else:
            self.trace.operators.append(start, end, name, thread, args)
            self._operator_ids.append(external_id or 0)

    def link(self) -> None:
        """Give each piece of GPU work its launch and its operator."""
        operators = self.trace.operators
        wanted = {external_id for external_id, _ in self._links if external_id}
        indexes = {key: index for index, key in enumerate(self._operator_ids) if key in wanted}
        for work, (external_id, correlation) in zip(self.trace.gpu_work, self._links, strict=True):
            if correlation is None or correlation not in self._launches:
                continue
            work.launched, work.thread, work.is_in_graph = self._launches[correlation]
            index = indexes.get(external_id or 0)
            if index is None:
                continue
            # Some versions give work without an operator an id that an operator has too.
            if operators.starts[index] <= work.launched <= operators.ends[index]:
                name, work.call = operators.names[index], index
                work.operator = "" if name.startswith(MODULE_MARK) else name
        self._leave_out_work_before_its_launch()

    def _leave_out_work_before_its_launch(self) -> None:
        """Do nothing if most work is so early: then the GPU only has a clock of its own."""
        gpu_work = self.trace.gpu_work
        is_early = [w.start + _MAX_CLOCK_SKEW_US < (w.launched or -math.inf) for w in gpu_work]
        if 0 < 2 * sum(is_early) < len(gpu_work):
            self.trace.impossible += (work.name for work in compress(gpu_work, is_early))
            self.trace.gpu_work = list(compress(gpu_work, (not early for early in is_early)))

    def plausible_times(self) -> tuple[float, float] | None:
        """Return the times that an event can have, if some event has another."""
        trace = self.trace
        others: list[GpuWork | HostEvent] = [*trace.gpu_work, *trace.annotations, *trace.waits]
        starts = trace.operators.starts + array("d", (event.start for event in others))
        ends = trace.operators.ends + array("d", (event.end for event in others))
        if max(ends) - min(starts) <= _MAX_DISTANCE_US:
            return None
        middle = median_high(starts)
        distance = _MAX_DISTANCE_US + 10 * median_high(abs(start - middle) for start in starts)
        middle += self._origin or 0
        return middle - distance, middle + distance


_ANY_TIME = (-math.inf, math.inf)


def _read(path: Path, use_float: bool, plausible: tuple[float, float] = _ANY_TIME) -> Trace:
    reader = _Reader(plausible)
    # The events hold no cycles, and searching them for garbage would take a tenth of the time.
    gc.disable()
    try:
        for event in read_events(path, use_float, reader.trace.devices):
            reader.add(event)
        reader.link()
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise FormatError(
            f"event {reader.trace.event_count} of the trace is not one of torch.profiler's "
            f"({reason}); record the trace again"
        ) from None
    finally:
        gc.enable()
    if not (reader.trace.gpu_work or reader.trace.operators.names):
        raise FormatError(
            "the trace has no operator and no kernel; record it with torch.profiler while the job "
            "computes"
        )
    if plausible is _ANY_TIME and (times := reader.plausible_times()):
        return _read(path, use_float, times)
    return reader.trace


def read_trace(path: Path) -> Trace:
    """Read a trace, gzipped or not. Raises FormatError."""
    try:
        return _read(path, use_float=True)
    except FormatError as error:
        # ijson is faster with floats, but then refuses integers from 2**63, such as some ids.
        if "overflow" not in str(error):
            raise
        return _read(path, use_float=False)
