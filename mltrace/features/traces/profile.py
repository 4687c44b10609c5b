"""The profile of one step: its parts, and how they are fitted to the time of an untraced step.

The profiler slows the host and not the kernels. So a trace shows the right busy time, and far too
much idle time. The real idle time is what an untraced step takes beyond the busy time.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple

from mltrace.features.traces import peaks
from mltrace.features.traces.classes import COMMUNICATION, COPY
from mltrace.features.traces.formulas import Cost
from mltrace.record.run import NAMES, Run

# How tables name the operator of a kernel that none launched.
NO_OPERATOR = "(no operator)"
# A trace whose kernels take this many times an untraced step did not catch typical steps.
_MAX_BUSY_SHARE = 1.15
# There are no FLOPs if work that may have some takes this share of the compute, and is not counted.
_MAX_UNCOUNTED_SHARE = 0.02
# They give no rate if the steps differ so much that their mean may be off by this share.
MAX_FLOPS_ERROR = 0.05
# Without a GPU, this is the class of a module's time outside the operators.
PYTHON = "Python"


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    OTHER = "other work"


class Row(NamedTuple):
    """The calls of one kernel by one operator in a step. Without a GPU the kernel is empty."""

    work_class: str
    operator: str
    kernel: str
    calls: float
    # The sum of the durations. Without a GPU, it is the operator's own time.
    seconds: float


class Place(NamedTuple):
    """One class of work of one module, in one phase of a step. The module may be empty."""

    phase: Phase
    module: str
    is_compiled: bool
    work_class: str
    calls: float
    seconds: float


class Shape(NamedTuple):
    """A step's calls of a matmul, a convolution or attention with one shape."""

    cost: Cost
    calls: float
    # Those that are neither recomputed nor the optimizer's.
    model_calls: float
    seconds: float
    # The modules that made the calls, other than through compiled code.
    modules: list[str]


class Gap(StrEnum):
    """Why work has no count of FLOPs."""

    NO_SHAPES = "no_shapes"
    GRAPHS = "graphs"
    NO_FORMULA = "no_formula"


class Uncounted(NamedTuple):
    gap: Gap
    # The operator, or else the kernel.
    name: str
    seconds: float


class Flops(NamedTuple):
    """Both lists have the longest first."""

    shapes: Sequence[Shape] = ()
    uncounted: Sequence[Uncounted] = ()
    # By what share the traced steps' mean FLOPs may be off: their standard error, or else by how
    # much their inputs' size differs from that of the other steps.
    error: float = 0.0


@dataclass(frozen=True)
class Profile:
    """The mean of the traced steps."""

    on_gpu: bool
    # The number of steps in the trace. If it is 0, the whole trace counts as one.
    steps: int
    step_s: float
    data_wait_s: float
    # The longest first.
    rows: list[Row]
    # The union of the kernels, or the operators' own time.
    compute_s: float
    # Of these two, only the part that nothing above overlaps.
    communication_s: float = 0.0
    copy_s: float = 0.0
    # A CUDA graph is one launch, however many kernels it has.
    launches: float = 0.0
    syncs: float = 0.0
    # How often the host waited at each line of the job's code, in one step.
    sync_lines: dict[str, int] = field(default_factory=dict)
    # Whether step_s and data_wait_s are those of untraced steps.
    is_fitted: bool = False
    # Without a GPU: how much of the operators' time did not fit into an untraced step.
    cut_s: float = 0.0
    # The class of each module that was called, by its path, which starts with its model's class.
    modules: dict[str, str] = field(default_factory=dict)
    # The paths of the modules whose own code calls one operator again and again.
    looping: list[str] = field(default_factory=list)
    # Their seconds are those of the trace, as in `rows`.
    places: list[Place] = field(default_factory=list)
    flops: Flops = field(default_factory=Flops)
    device: str = ""
    # The name of the trace among the run's artifacts.
    trace: str = ""

    @property
    def busy_s(self) -> float:
        return self.compute_s + self.communication_s + self.copy_s

    @property
    def idle_s(self) -> float:
        return max(self.step_s - self.busy_s, 0.0)

    @property
    def idle_for_data_s(self) -> float:
        """Return the idle time that is due to the DataLoader. The GPU may work during the rest."""
        return min(self.data_wait_s, self.idle_s)

    @property
    def compute_rows(self) -> list[Row]:
        """Return the rows that count in compute_s. Without a GPU, every operator does."""
        if not self.on_gpu:
            return self.rows
        return [row for row in self.rows if row.work_class not in (COMMUNICATION, COPY)]

    @property
    def fitted_places(self) -> list[Place]:
        """Return the places without communication, scaled to the parts of the step."""
        limits = {COPY: self.copy_s, PYTHON: self.idle_s - self.idle_for_data_s, "": self.compute_s}
        groups = defaultdict(list)
        for place in self.places:
            if not (self.on_gpu and place.work_class == COMMUNICATION):
                groups[place.work_class if place.work_class in limits else ""].append(place)
        fitted = []
        for key, places in groups.items():
            scale = min(1.0, limits[key] / (sum(place.seconds for place in places) or 1))
            fitted += [place._replace(seconds=scale * place.seconds) for place in places]
        return fitted

    def phases(self) -> dict[Phase, float]:
        """Return the busy time of each phase that has work, if the forward pass can be told."""
        seconds: dict[Phase, float] = defaultdict(float)
        for place in self.fitted_places:
            seconds[place.phase] += place.seconds
        return {p: seconds[p] for p in Phase if p in seconds} if Phase.FORWARD in seconds else {}

    def parts(self) -> dict[str, float]:
        """Return the phases and the rest of the step, which add up to its time."""
        parts = {str(phase): seconds for phase, seconds in self.phases().items()}
        parts = parts or {"kernels" if self.on_gpu else "operators": self.compute_s + self.copy_s}
        parts |= {COMMUNICATION: self.communication_s, "data wait": self.idle_for_data_s}
        rest_s = round(self.step_s - sum(parts.values()), 9)
        return parts | {"idle" if self.on_gpu else "Python and idle": max(rest_s, 0.0)}

    @property
    def card(self) -> peaks.Card | None:
        return peaks.card(self.device)

    @property
    def uncounted_share(self) -> float:
        total_s = sum(row.seconds for row in self.compute_rows)
        return min(sum(each.seconds for each in self.flops.uncounted) / (total_s or 1), 1.0)

    @property
    def model_flops(self) -> float | None:
        """Return the FLOPs of a step, unless it has none or too many may be hidden."""
        flops = sum(shape.cost.flops * shape.model_calls for shape in self.flops.shapes)
        return flops if flops and self.uncounted_share <= _MAX_UNCOUNTED_SHARE else None

    @property
    def mfu_pct(self) -> float | None:
        """Return the share of the step that its FLOPs would take at the peak for their types."""
        card, shapes = self.card, [shape for shape in self.flops.shapes if shape.model_calls]
        if not (card and all(card.flops_per_s(shape.cost.dtype) for shape in shapes)):
            return None
        ideal_s = sum(s.model_calls * s.cost.flops / card.flops_per_s(s.cost.dtype) for s in shapes)
        return 100 * ideal_s / self.step_s

    def work_metrics(self) -> dict[str, float]:
        """Return the phases and the FLOPs of a step. Only a fitted profile has their rate."""
        phases, flops = self.phases(), self.model_flops
        metrics = {f"step/{p}_s": seconds for p, seconds in phases.items() if p is not Phase.OTHER}
        if flops:
            metrics["step/flops"] = flops
        if flops and self.is_fitted and self.flops.error <= MAX_FLOPS_ERROR:
            metrics["tflops_per_s"] = flops / self.step_s / 1e12
            if self.mfu_pct is not None:
                metrics["mfu_pct"] = self.mfu_pct
        return metrics

    def metrics(self) -> dict[str, float]:
        """Return the parts of the step, whose seconds add up to its time, and its work."""
        if not self.on_gpu:
            parts = {"operators_s": self.compute_s, "other_s": self.idle_s - self.idle_for_data_s}
            if self.data_wait_s:
                parts["data_wait_s"] = self.idle_for_data_s
        else:
            names = ("compute_s", "communication_s", "copy_s", "idle_s", "launches", "syncs")
            parts = {name: getattr(self, name) for name in names}
        return {f"step/{name}": value for name, value in parts.items()} | self.work_metrics()

    def slowed(self, factor: float) -> "Profile":
        """Return the profile with kernels that take this many times as long."""

        def longer(parts: Iterable[Any]) -> list[Any]:
            return [part._replace(seconds=factor * part.seconds) for part in parts]

        flops = Flops(longer(self.flops.shapes), longer(self.flops.uncounted), self.flops.error)
        times = replace(self, compute_s=factor * self.compute_s, copy_s=factor * self.copy_s)
        return replace(times, rows=longer(self.rows), places=longer(self.places), flops=flops)

    def fitted(self, step_s: float, data_wait_s: float) -> "Profile | None":
        """Return the profile of an untraced step, or None if the traced ones were not typical."""
        if not self.on_gpu:
            # The profiler's own work counts in the operators' time, which can then be too long.
            compute_s = min(self.compute_s, max(step_s - data_wait_s, 0.0))
            fitted = replace(self, compute_s=compute_s, cut_s=self.compute_s - compute_s)
        elif self.compute_s + self.copy_s > _MAX_BUSY_SHARE * step_s:
            return None
        else:
            scale = min(1.0, step_s / (self.compute_s + self.copy_s or step_s))
            compute_s, copy_s = scale * self.compute_s, scale * self.copy_s
            # Communication includes waiting for other ranks, which the profiler may have slowed.
            exposed_s = min(self.communication_s, max(step_s - compute_s - copy_s, 0.0))
            fitted = replace(self, compute_s=compute_s, communication_s=exposed_s, copy_s=copy_s)
        return replace(fitted, step_s=step_s, data_wait_s=data_wait_s, is_fitted=True)

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def of_run(cls, run: Run) -> "Profile | None":
        # Asking a store for an artifact is slow, so only a run that was traced is asked.
        fields = run.read_json(NAMES.step_profile) if is_traced(run) else None
        return cls.of_fields(fields) if fields else None

    @classmethod
    def of_fields(cls, fields: dict[str, Any]) -> "Profile":
        """Return the profile of `as_json`. That of an earlier release has only the rows."""
        shapes, uncounted, error = fields.get("flops", Flops())
        shapes = [Shape(Cost(*cost), *rest) for cost, *rest in shapes]
        uncounted = [Uncounted(Gap(gap), *rest) for gap, *rest in uncounted]
        places = [Place(Phase(phase), *rest) for phase, *rest in fields.get("places", ())]
        rows = [Row(*row) for row in fields["rows"]]
        flops = Flops(shapes, uncounted, error)
        return replace(cls(**fields), rows=rows, places=places, flops=flops)

    def with_names(self, change: Callable[[str], str]) -> "Profile":
        """Return the profile with each name that comes from the job changed, as by masking."""
        change = cache(change)
        shapes = [s._replace(modules=list(map(change, s.modules))) for s in self.flops.shapes]
        uncounted = [each._replace(name=change(each.name)) for each in self.flops.uncounted]
        return replace(
            self,
            rows=[
                r._replace(operator=change(r.operator), kernel=change(r.kernel)) for r in self.rows
            ],
            sync_lines={change(line): count for line, count in self.sync_lines.items()},
            modules={change(path): change(name) for path, name in self.modules.items()},
            looping=list(map(change, self.looping)),
            places=[place._replace(module=change(place.module)) for place in self.places],
            flops=self.flops._replace(shapes=shapes, uncounted=uncounted),
            device=change(self.device),
        )


def is_traced(run: Run) -> bool:
    return any(key.startswith(("step/", "timeline/")) for key in run.metrics)


def _merged(rows: Iterable[Row], key: Callable[[Row], tuple[str, str, str]]) -> list[Row]:
    """Add up the rows for which `key` gives the same class, operator and kernel. Longest first."""
    sums: dict[tuple[str, str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for row in rows:
        total = sums[key(row)]
        total[0] += row.calls
        total[1] += row.seconds
    added = [Row(*names, calls, seconds) for names, (calls, seconds) in sums.items()]
    return sorted(added, key=lambda row: -row.seconds)


def by_kernel(rows: Iterable[Row]) -> list[Row]:
    return _merged((r for r in rows if r.kernel), lambda row: (row.work_class, "", row.kernel))


def by_operator(rows: Iterable[Row]) -> list[Row]:
    return _merged(rows, lambda row: (row.work_class, row.operator, ""))


def by_class(rows: Iterable[Row]) -> list[Row]:
    return _merged(rows, lambda row: (row.work_class, "", ""))
