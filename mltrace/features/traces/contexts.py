"""Place each call of a trace: in a phase of the step, in a module, and in an operator's FLOPs."""

import re
from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from mltrace.features.traces import formulas, ranges
from mltrace.features.traces.profile import Phase
from mltrace.features.traces.trace import MODULE_MARK, GpuWork, Trace

NONE = -1
# The observer's mark has a module's path and class. That of with_stack=True has only "CLASS_N".
_OWN_MARK = re.compile(r"(.*) \((\w*)\)", re.DOTALL)
_COMPILED = ("Torch-Compiled Region", "CompiledFunction")
_COMPILERS_OWN = ("(GraphModule)", "(<lambda>)")
# No formula of a gradient calls these with autograd on. So in a backward pass they are recomputed.
_FORWARD_ONLY = re.compile(r"aten::(linear|matmul|einsum|conv\dd|scaled_dot_product_attention)$")

# A module loops in Python if one call of it calls one operator this often. Indexing does not count.
_MIN_LOOP, _INDEXING = 8, "aten::slice"


class Context(NamedTuple):
    phase: Phase
    # The innermost module, whose path starts with the class of its model. It may be empty.
    module: str = ""
    is_compiled: bool = False
    is_recomputed: bool = False
    # The index of the call whose formula counts this call's work.
    counted_by: int = NONE


class Call(NamedTuple):
    """A kernel or a copy. Without a GPU it is an operator, with its own time and no kernel."""

    work_class: str
    operator: str
    kernel: str
    # When the host made it.
    time: float
    seconds: float
    context: Context
    # The index of the operator's call.
    call_index: int | None
    is_in_graph: bool = False


class _Role(Enum):
    MODULE = auto()
    BACKWARD_NODE = auto()
    COMPILED = auto()
    FORWARD_ONLY = auto()
    FORMULA = auto()


@lru_cache(maxsize=1 << 14)
def _role(name: str) -> _Role | None:
    if name.startswith(MODULE_MARK):
        return _Role.MODULE
    if name.startswith(ranges.BACKWARD):
        return _Role.BACKWARD_NODE
    if name.startswith(_COMPILED):
        return _Role.COMPILED
    if name in formulas.OPERATORS:
        return _Role.FORMULA
    return _Role.FORWARD_ONLY if _FORWARD_ONLY.match(name) else None


_OUTSIDE = {phase: Context(phase) for phase in Phase}


class Contexts:
    """The context and the caller of each call of an operator, by its index."""

    def __init__(self, trace: Trace) -> None:
        self._operators = operators = trace.operators
        self.of_call = [_OUTSIDE[Phase.OTHER]] * len(operators.names)
        self.callers = array("q", [NONE]) * len(operators.names)
        # The class of each module that was called.
        self.modules: dict[str, str] = {}
        # The calls with a formula whose work counts for the calls within them.
        self.delegated = {NONE}
        # How often each call of a module has itself called each operator.
        self._direct_calls: Counter[tuple[int, str]] = Counter()
        # The calls of each thread, in their order.
        self.by_thread: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self.optimizer = ranges.optimizer_work(trace)
        # The sequence numbers of the calls that have a backward node, which has the same one.
        self._differentiated = {
            number
            for name, number in zip(operators.names, operators.sequence_numbers, strict=True)
            if number != NONE and _role(name) is _Role.BACKWARD_NODE
        }
        # The module of each sequence number. Autograd's thread counts apart when it recomputes.
        self._of_forward: dict[int, str] = {}
        self._of_backward: dict[int, str] = {}
        self._last_node = ""
        self._has_node_recomputed = False
        self._last_phase = Phase.OTHER
        # The calls since the last backward pass, such as the clipping of gradients.
        self._after_backward: list[int] = []
        self._place_all()

    def _place_all(self) -> None:
        starts, ends, threads = (
            self._operators.starts,
            self._operators.ends,
            self._operators.threads,
        )
        # Of two calls that start together, the longer holds the other.
        order = sorted(range(len(starts)), key=ends.__getitem__, reverse=True)
        order.sort(key=starts.__getitem__)
        for index in order:
            calls = self.by_thread[threads[index]]
            self.callers[index] = self._around(calls[-1] if calls else NONE, starts[index])
            calls.append(index)
            context = self.of_call[index] = self._place(index)
            self._follow_phases(index, context.phase)

    def _around(self, index: int, time: float) -> int:
        """Return this call, or else its nearest caller, that has not ended by the time."""
        while index != NONE and self._operators.ends[index] <= time:
            index = self.callers[index]
        return index

    def _place(self, index: int) -> Context:
        operators, caller = self._operators, self.callers[index]
        name, number = operators.names[index], operators.sequence_numbers[index]
        if caller != NONE:
            context = self.of_call[caller]
            if _role(operators.names[caller]) is _Role.MODULE:
                self._direct_calls[caller, name] += 1
        else:
            context = _OUTSIDE[Phase.FORWARD if self._last_phase is Phase.FORWARD else Phase.OTHER]
        if context.phase is not Phase.OPTIMIZER and operators.starts[index] in self.optimizer:
            context = _OUTSIDE[Phase.OPTIMIZER]
        role = _role(name)
        if role is _Role.BACKWARD_NODE:
            self._has_node_recomputed = False
            return Context(Phase.BACKWARD, self._module_of_node(number, context))
        is_backward = context.phase is Phase.BACKWARD
        if context.phase is Phase.OTHER and (
            role is _Role.MODULE or number in self._differentiated
        ):
            context = context._replace(phase=Phase.FORWARD)
        if role is _Role.MODULE and not (context.is_compiled and name.endswith(_COMPILERS_OWN)):
            module = self._module(name, context.module)
            context = context._replace(module=module, is_recomputed=is_backward)
        elif role is _Role.COMPILED:
            context = context._replace(is_compiled=True)
        elif role is _Role.FORMULA and self._does_the_work(index, context.counted_by):
            self.delegated.add(context.counted_by)
            context = context._replace(counted_by=index)
        # A call has a number only if autograd is on.
        if number != NONE and is_backward:
            # Under vmap, a gradient's formula calls aten::matmul itself.
            is_forward = role is _Role.FORWARD_ONLY and context.counted_by == NONE
            if is_forward or self._has_node_recomputed:
                context = context._replace(is_recomputed=True)
            if context.is_recomputed or name.startswith("aten::"):
                self._of_backward[number] = context.module
        elif number != NONE:
            # Several calls have one number. The last of them has made the node.
            self._of_forward[number] = context.module
        self._has_node_recomputed |= context.is_recomputed
        return context

    def _does_the_work(self, index: int, outer: int) -> bool:
        """Return whether a call with a formula counts in place of the one that holds it.

        Autocast and tensor subclasses call an operator again, perhaps in another type. Under vmap
        the outer call has the shapes of only one sample.
        """
        names, costs = self._operators.names, self._operators.costs
        if outer in self.delegated or names[outer] == names[index]:
            return True
        if index not in costs or outer not in costs:
            return False
        more = costs[index].flops - costs[outer].flops
        return more > 0 or (more == 0 and costs[index].dtype != costs[outer].dtype)

    def _module(self, mark: str, caller: str) -> str:
        name = mark.removeprefix(MODULE_MARK)
        if own := _OWN_MARK.fullmatch(name):
            path, module_class = own.groups()
        else:
            path, module_class = f"{caller}.{name}" if caller else name, name.rpartition("_")[0]
        self.modules[path] = module_class
        return path

    def _module_of_node(self, number: int, context: Context) -> str:
        # AccumulateGrad has no number. It follows the node that computed the gradient.
        if number != NONE:
            known, other = self._of_forward, self._of_backward
            if context.phase is Phase.BACKWARD:
                known, other = other, {}
            # A gradient with create_graph=True has nodes too. A change of a view makes two at once.
            self._last_node = known.get(number, other.get(number, known.get(number - 1, "")))
        return self._last_node

    def _follow_phases(self, index: int, phase: Phase) -> None:
        """Give the optimizer what lies between a backward pass and its step."""
        if phase is Phase.OTHER:
            if self._last_phase is Phase.BACKWARD:
                self._after_backward.append(index)
            return
        while self._after_backward:
            earlier = self._after_backward.pop()
            if phase is Phase.OPTIMIZER:
                self.of_call[earlier] = self.of_call[earlier]._replace(phase=phase)
        self._last_phase = phase

    def looping_modules(self) -> list[str]:
        calls = self._direct_calls.items()
        loops = (index for (index, name), n in calls if n >= _MIN_LOOP and name != _INDEXING)
        return sorted({self.of_call[index].module for index in loops})

    def of_work(self, work: GpuWork) -> Context:
        """Return the context of the call that launched work on the GPU."""
        index = work.call
        if index is None and work.launched is not None:
            calls = self.by_thread.get(work.thread, ())
            count = bisect_right(calls, work.launched, key=self._operators.starts.__getitem__)
            index = self._around(calls[count - 1] if count else NONE, work.launched)
        if index is not None and index != NONE:
            return self.of_call[index]
        is_optimizer = work.launched is not None and work.launched in self.optimizer
        return _OUTSIDE[Phase.OPTIMIZER if is_optimizer else Phase.OTHER]
