"""Add up a step's FLOPs by shape, and find the work that they leave out."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import sqrt
from statistics import fmean, stdev

from mltrace.features.traces import classes, formulas
from mltrace.features.traces.contexts import NONE, Call, Contexts
from mltrace.features.traces.formulas import Cost
from mltrace.features.traces.profile import Flops, Gap, Phase, Shape, Uncounted
from mltrace.features.traces.ranges import Range
from mltrace.features.traces.tables import kernel_label
from mltrace.features.traces.trace import Trace

_HAS_FLOPS = (classes.MATMUL, classes.FP32_MATMUL, "convolution", "attention")
# ATen's operators that do much arithmetic, and that are in none of those classes.
_NO_FORMULA = re.compile(r"aten::.*((rnn|lstm|gru)(?!\w*cell)|fft|cdist|linalg_(?!\w*norm))")
# Without a GPU, these and the nodes of autograd only call other operators, or wait.
_DISPATCHES = re.compile(r"(autograd|torch|_?c10d\w*|profiler|prims?|inductor|fsdp)::")
# The kernels that multiply fp32 tensors on the tensor cores.
_TF32 = re.compile("tf32|tensorop|nvjet")


@lru_cache(maxsize=1 << 14)
def _may_have_flops(work_class: str, operator: str, on_gpu: bool) -> bool:
    """Return whether work may be a matmul, a convolution or attention. Unknown code may be."""
    if not on_gpu and ("::" not in operator or _DISPATCHES.match(operator)):
        return False
    return work_class in (*_HAS_FLOPS, classes.OTHER) or bool(_NO_FORMULA.match(operator))


class Tally:
    """Takes each kernel of the steps, or without a GPU each operator."""

    def __init__(self, trace: Trace, contexts: Contexts) -> None:
        self._operators = trace.operators
        self._contexts = contexts
        self._on_gpu = bool(trace.gpu_work)
        # The seconds of each call that has a formula, by its index.
        self._seconds: dict[int, float] = defaultdict(float)
        self._on_tensor_cores: set[int] = set()
        self._uncounted: dict[tuple[Gap, str], float] = defaultdict(float)
        # The calls that hold one with a formula, as aten::linear does, and so do no work.
        self._outer: set[int] = set()
        for index, name in enumerate(() if self._on_gpu else self._operators.names):
            if name in formulas.OPERATORS:
                while (index := contexts.callers[index]) != NONE and index not in self._outer:
                    self._outer.add(index)

    def add(self, call: Call) -> None:
        context, index = call.context, call.context.counted_by
        if index in self._contexts.delegated:
            index = NONE
        if index in self._operators.costs:
            self._seconds[index] += call.seconds
            if _TF32.search(call.kernel):
                self._on_tensor_cores.add(index)
        elif context.phase is Phase.OPTIMIZER or (call.call_index in self._outer and index == NONE):
            return
        elif index != NONE:
            gap = Gap.NO_FORMULA if self._operators.costs else Gap.NO_SHAPES
            self._uncounted[gap, self._operators.names[index]] += call.seconds
        elif _may_have_flops(call.work_class, call.operator, self._on_gpu):
            name = call.operator if "::" in call.operator else kernel_label(call.kernel)
            self._uncounted[Gap.GRAPHS if call.is_in_graph else Gap.NO_FORMULA, name] += (
                call.seconds
            )

    def _is_of_model(self, index: int) -> bool:
        context = self._contexts.of_call[index]
        return not context.is_recomputed and context.phase is not Phase.OPTIMIZER

    def _shapes(self, steps: int) -> Iterable[Shape]:
        calls: dict[Cost, list[int]] = defaultdict(list)
        for index in self._seconds:
            cost = self._operators.costs[index]
            is_tf32 = cost.dtype == "fp32" and index in self._on_tensor_cores
            calls[cost._replace(dtype="tf32") if is_tf32 else cost].append(index)
        for cost, indexes in calls.items():
            seconds = sum(self._seconds[index] for index in indexes)
            of_model = sum(map(self._is_of_model, indexes))
            contexts = (self._contexts.of_call[index] for index in indexes)
            modules = sorted({each.module for each in contexts if not each.is_compiled} - {""})
            yield Shape(cost, len(indexes) / steps, of_model / steps, seconds / steps, modules)

    def _error(self, steps: Sequence[Range]) -> float:
        """Return the relative standard error of the steps' mean FLOPs."""
        starts = sorted(start for start, _ in steps)
        flops: Counter[int] = Counter()
        for index in filter(self._is_of_model, self._seconds):
            step = bisect_right(starts, self._operators.starts[index]) - 1
            flops[step] += self._operators.costs[index].flops
        each = [flops[step] for step in range(len(steps))]
        return stdev(each) / sqrt(len(each)) / fmean(each) if len(each) > 1 and any(each) else 0.0

    def flops(self, steps: Sequence[Range]) -> Flops:
        count = len(steps) or 1
        shapes = sorted(self._shapes(count), key=lambda shape: -shape.seconds)
        uncounted = [Uncounted(*key, seconds / count) for key, seconds in self._uncounted.items()]
        return Flops(shapes, sorted(uncounted, key=lambda each: -each.seconds), self._error(steps))
