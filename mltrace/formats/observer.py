"""What the observer in mltrace/inside records about a process."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import takewhile
from typing import Any, NamedTuple

_MAX_UNCLEAR_SHARE = 0.05
# This many spans show how far a process can be ahead of its records.
LATEST_SPANS = 20


class ObserverPart(StrEnum):
    """The ids of those parts of the observer whose faults change what its records mean."""

    STEPS = "steps"
    DATA_LOADERS = "data_loaders"
    PROFILER = "profiler"
    WORK = "work"


class StepKind(StrEnum):
    """What ends a step. Runs store these as the names of their clocks."""

    OPTIMIZER = "optimizer"
    BACKWARD = "backward"
    FUNCTION = "function"
    BATCH = "batch"
    FORWARD = "forward"


# What earlier releases called them.
_OLD_PART_NAMES = {"data loaders": ObserverPart.DATA_LOADERS, "the profiler": ObserverPart.PROFILER}


class Span(NamedTuple):
    """The steps since the span before, up to `step`, which ended at `time` by the host's clock."""

    step: int
    time: float
    batches: int
    # None if a batch had no clear size.
    samples: int | None
    # The time blocked on a DataLoader.
    wait_s: float
    # How many steps so far may have been only a part of a training step.
    unclear_steps: int
    # What held up the span's last step: each cause, with its seconds if they are known, or 0.
    pauses: dict[str, float]
    # The `rows` and `elements` in the first tensor of each batch, the `backwards` passes, the
    # seconds of garbage collection as `gc_s`, the `handovers` of the loop between threads, and a
    # training's `inferences`, which are its calls of models without gradients.
    work: dict[str, float] = {}  # noqa: RUF012
    # The fields of ModelWork for each outermost module, by an id. Counts of 0 are left out.
    models: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    # In a very fast loop, only some spans have the models, the rows and the backward passes.
    is_counted: bool = True


class ModelWork(NamedTuple):
    """What an outermost module was given, either with gradients or without."""

    parameters: int
    has_gradients: bool
    # Whether it is only an embedding.
    is_embedding: bool
    is_frozen: bool
    calls: float = 0
    # The lengths of its main input's first two axes, and that input's size.
    rows: float = 0
    columns: float = 0
    elements: float = 0
    # The samples in the calls whose axis was clear.
    samples: float = 0
    # The calls without a tensor, with an unclear axis, and with another number of rows than before.
    opaque: float = 0
    unclear: float = 0
    resized: float = 0
    # Its token ids with their padding, and those of them in which padding can be recognised.
    positions: float = 0
    padded: float = 0
    # The calls that look like a step of generation, their new tokens, and the calls of `generate`.
    decoding: float = 0
    new_tokens: float = 0
    generated: float = 0

    @property
    def weight(self) -> float:
        """This is roughly proportional to the model's share of the computation."""
        return self.calls * max(self.parameters, 1)


class Padding(NamedTuple):
    """How many of the positions that a model was given up to `time` were padding."""

    model: str
    time: float
    positions: int
    padding: int
    # If the model declares no padding, `padding` counts the ids that repeat the three before them.
    is_declared: bool


class Identity(NamedTuple):
    """What a process knew at its first step."""

    rank: int = 0
    world_size: int = 1
    # Into how many parts the ranks divide a step's data, or 0 if that is not known. In the records
    # of earlier releases, None stands for the world size.
    data_replicas: int | None = None
    # The number of tensors that its optimizer updates.
    parameters: int = 0
    first_batch_time: float | None = None
    # The most batches that a DataLoader's workers hold ready.
    prefetched: int = 0
    # Whether each rank's model is given whole sequences.
    has_whole_sequences: bool = False
    step_kind: str = StepKind.OPTIMIZER
    # The function or the class of module whose calls are the steps.
    step_name: str = ""
    # Whether the observer chose the steps for want of an optimizer's.
    is_chosen: bool = False
    # Whether its steps have backward passes. If not: whether its code shows that it can train.
    is_training: bool = True
    may_train: bool = False

    @property
    def may_be_prelude(self) -> bool:
        """Return whether the steps may only come before the job's real work, such as a training."""
        return self.is_chosen and not self.is_training

    @property
    def step_on(self) -> str:
        """Return a value of `step_on` that names these steps, or the next best ones."""
        return StepKind.FORWARD if self.step_kind == StepKind.FUNCTION else self.step_kind


class WindowState(NamedTuple):
    """How far the window for a profiler has come in a process."""

    # "waiting", "open", "closed", or "own_profiler". It is empty in a process that is not traced.
    # A period of time can also end as "full", if it was cut short, or as "idle", without a trace.
    state: str = ""
    first_step: int = 0
    last_step: int = 0
    # The name of the trace.
    file: str = ""
    # How often the host waited for the GPU at each line, in the step after the window.
    sync_lines: dict[str, int] = {}  # noqa: RUF012
    # Whether the job's steps have since proved to be others, as after a first evaluation.
    is_outdated: bool = False


class OutOfMemory(NamedTuple):
    """The moment at which a GPU ran out of memory. Sizes are in bytes."""

    time: float
    rank: int
    # How many steps had ended.
    steps: int
    # "forward", "evaluation", "backward", "optimizer", "data" or "".
    phase: str
    line: str
    uuid: str
    requested: int
    total: int
    free: int
    reserved: int
    allocated: int
    parameters: int
    gradients: int
    optimizer_state: int
    # With memory_lines=true: the lines that allocated the most.
    lines: dict[str, int]
    # The name of the file with the allocator's snapshot.
    snapshot: str


class AnomalySwitch(NamedTuple):
    """A line of the job that turned autograd's anomaly detection on or off."""

    time: float
    is_on: bool
    line: str


class Loaded(NamedTuple):
    """A file that the process read, and that had been modified since its sweep began."""

    path: str
    modified: float
    time: float


@dataclass
class Process:
    identity: Identity = field(default_factory=Identity)
    has_optimizer: bool = False
    spans: list[Span] = field(default_factory=list)
    # The length of each span by the GPU's clock, by the span's last step.
    gpu_seconds: dict[int, float] = field(default_factory=dict)
    # The same two for each kind of step that the process has recorded. The above are the job's.
    series: dict[str, tuple[list[Span], dict[int, float]]] = field(default_factory=dict)
    padding: list[Padding] = field(default_factory=list)
    # Samples of the time from the end of a step to the next backward pass, by that step.
    forward_seconds: dict[int, float] = field(default_factory=dict)
    # torch's own counts, such as peak_allocated_mib.
    totals: dict[str, float] = field(default_factory=dict)
    # The error that turned off each part of the observer, by the part's id.
    faults: dict[str, str] = field(default_factory=dict)
    # "host_mib" and perhaps "gpu_mib" at the end of some steps, by the step.
    memory: dict[int, dict[str, float]] = field(default_factory=dict)
    # The latest error. This is None too if the job had so many that the latest was not recorded.
    out_of_memory: OutOfMemory | None = None
    window: WindowState = field(default_factory=WindowState)
    # The windows that mltrace requested while the job ran, by the request's name.
    requested: dict[str, WindowState] = field(default_factory=dict)
    pid: int = 0
    # This rises with each span, and about twice a second while batches come without a step.
    progress: int = 0
    # Its rank once it has joined a process group, and the shortest time-out of its groups.
    group_rank: int | None = None
    collective_timeout_s: float = math.inf
    # Whether it waits in a step for `until` to stop it.
    is_held: bool = False
    loaded: list[Loaded] = field(default_factory=list)
    anomaly_switches: list[AnomalySwitch] = field(default_factory=list)
    # Whether it may have gone on for a few steps that do not count, until it was stopped.
    was_cut: bool = False

    @property
    def steps(self) -> int:
        return self.spans[-1].step if self.spans else 0

    @property
    def awaits_training(self) -> bool:
        """Return whether it has an optimizer that has yet to step, as during an accumulation."""
        return self.has_optimizer and (self.identity.is_chosen or not self.steps)

    def padding_within(self, spans: Sequence[Span]) -> dict[tuple[str, bool], tuple[int, int]]:
        """Return the positions that were checked in some spans, and their padding, by the model."""
        ends, wanted = [span.time for span in self.spans], {span.time for span in spans}
        found: dict[tuple[str, bool], tuple[int, int]] = {}
        for one in self.padding:
            index = bisect_left(ends, one.time)
            if index < len(ends) and ends[index] in wanted:
                positions, padding = found.get((one.model, one.is_declared), (0, 0))
                found[one.model, one.is_declared] = positions + one.positions, padding + one.padding
        return found

    @property
    def is_countable(self) -> bool:
        """Return whether the process has taken steps that are known to be whole ones."""
        if not self.spans or ObserverPart.STEPS in self.faults:
            return False
        return self.spans[-1].unclear_steps <= max(1, _MAX_UNCLEAR_SHARE * self.steps)

    @property
    def awaits_window(self) -> bool:
        """Return whether the process has yet to be traced."""
        # The step after the window finds the lines at which the host waits.
        is_finishing = self.window.state == "closed" and self.steps <= self.window.last_step + 1
        is_due = is_finishing or self.window.state in ("waiting", "open")
        return is_due and ObserverPart.PROFILER not in self.faults

    def cut(self, last_time: float, last_step: float) -> "Process":
        """Return the process without the spans after a time or a step."""
        spans = [span for span in self.spans if span.time <= last_time and span.step <= last_step]
        return replace(self, spans=spans, was_cut=True)

    def add(self, record: dict[str, Any]) -> None:
        name = record.pop("series", "")
        if name not in self.series:
            is_own = not (name or self.series)
            self.series[name] = (self.spans, self.gpu_seconds) if is_own else ([], {})
        spans, gpu_seconds = self.series[name]
        match record.pop("type"):
            case "span":
                span = Span(**record)
                # The observer counts again from 1 if its first steps prove to be parts of one.
                while spans and spans[-1].step >= span.step:
                    spans.pop()
                spans.append(span)
                self.progress += not self.identity.may_be_prelude and spans is self.spans
            case "batch":
                self.progress += 1
            case "group":
                if record["rank"] is not None:
                    self.group_rank = record["rank"]
                timeout_s = record["timeout_s"] or math.inf
                self.collective_timeout_s = min(self.collective_timeout_s, timeout_s)
            case "routine":
                # What looked like pauses has proved to be part of the steps.
                after_step = record["after_step"]
                for span in takewhile(lambda s: s.step > after_step, reversed(spans)):
                    span.pauses.pop(record["cause"], None)
            case "held":
                self.is_held = True
            case "anomaly":
                self.anomaly_switches.append(AnomalySwitch(**record))
            case "loaded":
                self.loaded.append(Loaded(**record))
            case "optimizer":
                self.has_optimizer = True
            case "gpu_span":
                gpu_seconds[record["step"]] = record["seconds"]
            case "forward":
                self.forward_seconds[record["step"]] = record["seconds"]
            case "totals":
                self.totals |= record["values"]
            case "process":
                self.identity = Identity(**record)
                self.spans, self.gpu_seconds, self.memory = spans, gpu_seconds, {}
                for request, window in self.requested.items():
                    self.requested[request] = window._replace(is_outdated=bool(window.first_step))
            case "replicas":
                self.identity = self.identity._replace(**record)
            case "padding":
                self.padding.append(Padding(**record))
            case "memory":
                step = record.pop("step")
                self.memory[step] = record
            case "out_of_memory":
                self.out_of_memory = OutOfMemory(**record) if record else None
            case "window" if "request" in record:
                name = record.pop("request")
                self.requested[name] = self.requested.get(name, WindowState())._replace(**record)
            case "window":
                self.window = self.window._replace(**record)
            case "fault":
                self.faults[_OLD_PART_NAMES.get(record["part"], record["part"])] = record["error"]


def is_trace_pending(processes: Sequence[Process]) -> bool:
    """Return whether a job has yet to be traced. Of each rank, only its latest process counts."""
    trainers = sorted((p for p in processes if p.spans), key=lambda p: p.spans[-1].time)
    latest = {process.identity.rank: process for process in trainers}
    states = (window.state for p in latest.values() for window in p.requested.values())
    return "open" in states or any(process.awaits_window for process in latest.values())
