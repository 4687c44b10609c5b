"""`cuda_graphs`: replay a model's forward and backward passes as one CUDA graph each.

This is `torch.cuda.make_graphed_callables` made safe for a script that does not expect it. The
job's own calls are the warm-up, and outputs and gradients are copies. A graph is replayed only for
the arguments and the attributes that it was captured with. Any other call runs as it would have.
"""

from __future__ import annotations

import pickle
import random
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from traceback import walk_tb
from typing import Any

from .. import lines, torch_internals
from ..calls import CALLS
from .models import Unit, torch

_WARM_UP_CALLS, _MAX_GRAPHS, _MAX_KEYS = 2, 4, 64
# Beyond the first graphs, a capture must be earned by this many replays.
_REPLAYS_FOR_A_CAPTURE = 100
# Longer lists and dictionaries in a module are data, and are not watched for changes.
_MAX_ITEMS = 64
_CONSTANTS = (type(None), bool, int, float, str)


class _CannotCaptureError(Exception):
    pass


@contextmanager
def _without_host_draws() -> Iterator[None]:
    """Take back any random number that is drawn on the host, as a graph would repeat it."""
    generators = [(random.getstate, random.setstate), (torch.get_rng_state, torch.set_rng_state)]
    if numpy := sys.modules.get("numpy.random"):
        generators.append((numpy.get_state, numpy.set_state))

    def comparable(states: list[Any]) -> object:
        return states[0], states[1].tolist(), pickle.dumps(states[2:])

    before = [get() for get, _ in generators]
    try:
        yield
        if comparable([get() for get, _ in generators]) != comparable(before):
            raise _CannotCaptureError("the model draws random numbers on the host")
    finally:
        for (_, restore), state in zip(generators, before):
            restore(state)


def _leaves(outputs: list[Any]) -> Iterator[Any]:
    """Yield the tensors that a backward pass from these would give a gradient."""
    seen, nodes = set(), [each.grad_fn for each in outputs]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


@contextmanager
def _capturing(graph: Any, stream: Any, pool: Any) -> Iterator[None]:
    """A wait for the GPU raises an error here, before it can spoil the capture."""
    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # A loader's thread may pin memory meanwhile.
        options = {"pool": pool, "stream": stream, "capture_error_mode": "thread_local"}
        undo.callback(torch_internals.end_refused_capture, torch, torch.cuda.current_stream(), pool)
        undo.enter_context(torch.cuda.graph(graph, **options))
        if CALLS.hide():
            undo.callback(CALLS.show)
        undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")
        yield


@contextmanager
def _with_aliases(layers: list[Any], weights: list[Any]) -> Iterator[list[Any]]:
    """Swap in parameters that share the memory, but not the autograd nodes of another stream."""
    with torch.inference_mode(False):
        aliases = {id(p): torch.nn.Parameter(p.detach(), p.requires_grad) for p in weights}
    own = [(layer._parameters, dict(layer._parameters)) for layer in layers]
    for held, before in own:
        held.update({name: aliases.get(id(each), each) for name, each in before.items()})
    try:
        yield list(aliases.values())
    finally:
        for held, before in own:
            held.update(before)


class _Graph:
    """The passes of a model for one kind of call."""

    def __init__(self, unit: CudaGraphs, call: Callable[[list[Any]], Any], inputs: list[Any]):
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # It gives what the autograd node of the latest replay holds, until its backward pass.
        self.pending: Callable[[], object] = lambda: None
        # The graph reads this memory, and its key has these objects' ids.
        self._held = unit.attributes(), [each.detach() for each in unit.model.weights]
        with torch.inference_mode(False):
            self.inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        versions = [each._version for each in self.inputs]
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        with _with_aliases(unit.model.layers, unit.model.weights) as weights:
            with _without_host_draws(), _capturing(self.forward, stream, pool):
                self.results, self.structure = torch_internals.pytree().tree_flatten(
                    call(self.inputs)
                )
            self.outputs = [each for each in self.results if not isinstance(each, _CONSTANTS)]
            if not all(type(each) is torch.Tensor and each.is_cuda for each in self.outputs):
                raise _CannotCaptureError("the model returns more than tensors on the GPU")
            if versions != [each._version for each in self.inputs]:
                raise _CannotCaptureError("the model changes its input in place")
            self.has_gradient = [each.requires_grad for each in self.outputs]
            if any(self.has_gradient):
                self._capture_backward([*self.inputs, *weights], stream)
        self.outputs = [each.detach() for each in self.outputs]
        self.results = [each if isinstance(each, _CONSTANTS) else ... for each in self.results]

    def _capture_backward(self, sources: list[Any], stream: Any) -> None:
        outputs = [each for each in self.outputs if each.requires_grad]
        if not set(map(id, _leaves(outputs))) <= set(map(id, sources)):
            raise _CannotCaptureError("the model trains tensors that are not its own parameters")
        self.output_gradients = [torch.zeros_like(each) for each in outputs]
        wanted = [each for each in sources if each.requires_grad]
        no_autocast = torch.autocast("cuda", enabled=False)
        with no_autocast, _capturing(self.backward, stream, self.forward.pool()):
            found = torch.autograd.grad(outputs, wanted, self.output_gradients, allow_unused=True)
            # In another layout, autograd would copy each gradient by itself in every step.
            by_source = {
                id(x): g if g.stride() == x.stride() else torch.empty_like(x).copy_(g)
                for x, g in zip(wanted, found)
                if g is not None
            }
        self.is_used = [id(each) in by_source for each in sources]
        self.gradients = list(by_source.values())

    def run_forward(self, inputs: Any) -> tuple[Any, ...]:
        for own, given in zip(self.inputs, inputs):
            own.detach().copy_(given.detach())
        self.forward.replay()
        return tuple(each.clone() for each in self.outputs)

    def replay(self, inputs: list[Any], weights: list[Any]) -> Any:
        is_trained = any(self.has_gradient)
        outputs = iter(
            _Replay.apply(self, *inputs, *weights) if is_trained else self.run_forward(inputs)
        )
        results = [next(outputs) if each is ... else each for each in self.results]
        return torch_internals.pytree().tree_unflatten(results, self.structure)


class _Token:
    pass


class _Replay(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, graph: _Graph, *sources: Any) -> tuple[Any, ...]:
        context.graph, context.token = graph, _Token()
        graph.pending = weakref.ref(context.token)
        outputs = graph.run_forward(sources)
        context.mark_non_differentiable(*(x for x, g in zip(outputs, graph.has_gradient) if not g))
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        graph, token, context.token = context.graph, context.token, None
        if token is None or torch.is_grad_enabled():
            raise RuntimeError("speedups=[cuda_graphs] rules out retain_graph and create_graph")
        given = (each for each, is_wanted in zip(gradients, graph.has_gradient) if is_wanted)
        for own, each in zip(graph.output_gradients, given):
            own.copy_(each)
        graph.backward.replay()
        # Autograd keeps what it is given as `.grad`, which the next replay must not overwrite.
        copies = iter(torch_internals.copies(torch, graph.gradients))
        return None, *(next(copies) if is_used else None for is_used in graph.is_used)


class CudaGraphs(Unit):
    name = "cuda_graphs"

    def obstacle(self) -> str:
        layers = self.model.layers
        if torch_internals.has_compiled_cuda_graphs(self.model.device.index):
            return "the script already uses them, through torch.compile"
        if any(isinstance(layer, torch.nn.RNNBase) for layer in layers):
            return "the model has a recurrent layer, whose weights cuDNN moves"
        if any(getattr(layer, "sparse", False) is True for layer in layers):
            return "the model has sparse gradients"
        if any(map(torch_internals.has_hooks, layers)):
            return "the model has hooks, which a graph would not run"
        if any(each.device != self.model.device for each in self.model.weights):
            return "the model is on several devices"
        return ""

    def apply(self) -> None:
        self._graphs: dict[object, _Graph] = {}
        # How often each kind of call was seen. Its attributes are held, so that no id is reused.
        self._seen: Counter[object] = Counter()
        self._held: list[object] = []
        self._replays = self._captures = 0
        self._is_on = True
        own = [vars(layer) for layer in self.model.layers]
        inner = [v for each in own for v in each.values() if isinstance(v, (dict, list))]
        small = [each for each in inner if len(each) <= _MAX_ITEMS]
        self._views = [each.values() if isinstance(each, dict) else each for each in own + small]
        self.record("no call came three times with the same shapes, on the GPU, to the same model")

    def attributes(self) -> list[Any]:
        return list(chain.from_iterable(self._views))

    def _key(self, leaves: list[Any], structure: Any) -> object:
        """Return all that a graph would take for granted, or None if there can be no graph."""
        arguments: list[object] = []
        for each in leaves:
            if type(each) is torch.Tensor and each.is_cuda and each.layout == torch.strided:
                arguments.append((each.shape, each.stride(), each.dtype, each.requires_grad))
            elif isinstance(each, _CONSTANTS):
                arguments.append(each)
            else:
                return None
        weights = [(each.data_ptr(), each.requires_grad) for each in self.model.weights]
        autocast = torch_internals.is_autocast_on(torch, "cuda")
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast
        ids = tuple(map(id, chain.from_iterable(self._views)))
        return repr(structure), tuple(arguments), tuple(weights), modes, ids

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on or torch.cuda.is_current_stream_capturing():
            return self.inner(*args, **kwargs)
        tree = torch_internals.pytree()
        leaves, structure = tree.tree_flatten((args, kwargs))
        key = self._key(leaves, structure)
        inputs = [each for each in leaves if torch.is_tensor(each)]

        def call_with(tensors: list[Any]) -> Any:
            own = iter(tensors)
            given = [next(own) if torch.is_tensor(each) else each for each in leaves]
            positional, named = tree.tree_unflatten(given, structure)
            with torch_internals.without_reading_masks(torch, self.model.layers):
                return self.inner(*positional, **named)

        graph = key and (self._graphs.get(key) or self._capture(key, call_with, inputs))
        if not graph and self._seen[key] == _WARM_UP_CALLS:
            # The last warm-up must take the same path as the capture.
            with torch_internals.without_reading_masks(torch, self.model.layers):
                return self.inner(*args, **kwargs)
        # A second call before the backward pass would overwrite what that needs.
        if not isinstance(graph, _Graph) or graph.pending():
            return self.inner(*args, **kwargs)
        self._replays += 1
        self.record()
        return graph.replay(inputs, self.model.weights)

    def _capture(self, key: object, call: Any, inputs: list[Any]) -> _Graph | None:
        if len(self._seen) > _MAX_KEYS:
            self._seen.clear()
            self._held.clear()
        if not self._seen[key]:
            self._held.append(self.attributes())
        self._seen[key] += 1
        is_earned = self._captures < _MAX_GRAPHS + self._replays // _REPLAYS_FOR_A_CAPTURE
        if self._seen[key] <= _WARM_UP_CALLS or not is_earned:
            return None
        if len(self._graphs) == _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        self._captures += 1
        try:
            weights = [p for p in self.model.module.parameters() if p.is_floating_point()]
            if obstacle := self.obstacle():
                raise _CannotCaptureError(obstacle)
            if list(map(id, weights)) != list(map(id, self.model.weights)):
                raise _CannotCaptureError("the model's parameters were replaced")
            with torch.cuda.device(self.model.device):
                self._graphs[key] = _Graph(self, call, inputs)
        except Exception as error:
            self._is_on = False
            self._graphs.clear()
            why = str(error).partition("\n")[0]
            if not isinstance(error, _CannotCaptureError):
                stack = [(f.f_code.co_filename, n) for f, n in walk_tb(error.__traceback__)]
                why = f"the capture failed at {lines.own_line(reversed(stack))}: {why}"
            self.record(why)
        return self._graphs.get(key)
