"""Put the hooks into torch and the other modules of libraries.py, and pass their calls on."""

from __future__ import annotations

import atexit
import io
import os
import sys
from functools import partial, reduce
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from typing import Any, cast

from . import batches, files, generation, hooks, libraries, records, step_function, torch_internals
from .calls import CALLS
from .hooks import Call, Handler, Part, part
from .loop import COMPILER, PAUSES, STEPS, TOTALS, WINDOW, Loop
from .memory import OutOfMemory
from .period import Graphs
from .responder import Responder

LOADERS = part("data_loaders")
GENERATION = part("generation")
GRAPHS = part("cuda_graphs")
RANKS = part("ranks")
STACKS = part("stacks")
MEMORY = part("out_of_memory")
# A transform in a loader and a model within `generate` are not outermost.
LOADERS.modules = CALLS
GENERATION.modules = SimpleNamespace(
    hide=lambda: _loops[-1].claim() and CALLS.hide(), show=CALLS.show
)

# The loop of this process is the last. A forked process keeps its parent's too, because it must
# not destroy their CUDA events.
_loops: list[Loop] = []
_responders: list[Responder] = []


def _start_responder() -> None:
    if _responders:
        STACKS.run(_responders.pop().close)
    else:
        os.register_at_fork(after_in_child=_start_responder)
    _responders.append(Responder())
    STACKS.run(_responders[-1].start)


def _start_loop() -> None:
    if not _loops:
        os.register_at_fork(after_in_child=_start_loop)
        atexit.register(_close_loop)
    _loops.append(Loop(sys.modules.get("torch")))
    if _responders:
        _responders[-1].loop = _loops[-1]
    # A process that multiprocessing has forked runs its finalizers, and no atexit function.
    multiprocessing_util = sys.modules.get("multiprocessing.util")
    if multiprocessing_util:
        multiprocessing_util.register_after_fork(_loops[-1], _close_at_exit)


def _close_at_exit(loop: Loop) -> None:
    def close() -> None:
        if loop is _loops[-1] and loop.steps:
            _close_loop()

    sys.modules["multiprocessing.util"].Finalize(None, close, exitpriority=0)


def _close_loop() -> None:
    loop = _loops[-1]
    STEPS.run(loop.close)
    if "torch" in sys.modules:
        COMPILER.run(loop.totals.check_compilations)
        TOTALS.run(loop.totals.check_memory)


def _optimizer_created(call: Call) -> None:
    """Wrap `step` of the optimizer's class, just after torch has put its own wrapper there."""
    optimizer = call.args[0]
    hooks.Tripwire(optimizer, STEPS, _stepped)
    STEPS.wrap(type(optimizer), "step", step_called, tripwire=True)
    _loops[-1].optimizer_created(optimizer)


def step_called(call: Call) -> None:
    _stepped(call.args[0])


def ignore(_: Call) -> None:
    """Handle a call that is wrapped only to hide the calls within it."""


def group_created(call: Call) -> None:
    _responders[-1].group_created(call)


def _stepped(optimizer: Any) -> None:
    loop = _loops[-1]
    is_first = not loop.counter.steps
    loop.optimizer_stepped(optimizer)
    if is_first and loop.world_size > 1:
        autograd = sys.modules["torch.autograd"]
        RANKS.wrap(autograd, "backward", lambda _: _loops[-1].backward_begins(), before=True)


def _function_returned(call: Call) -> None:
    if not _loops:
        _start_loop()
    _loops[-1].function_returned(call)


def script_begins(path: list[str]) -> None:
    """The script's own function ends the steps. `path` is its name within the script."""
    step_function.in_script(path, _function_returned)


def _backward_ended(call: Call) -> None:
    _loops[-1].backward_ended(call.kwargs.get("accumulate_grad", True))


def _module_returned(call: Call, _: Any) -> None:
    _loops[-1].module_returned(call.result, call.started)


def generated(call: Call) -> None:
    _loops[-1].generated(call, ".generate", generation.new_tokens)


def pipeline_created(call: Call) -> None:
    """Each kind of pipeline has a `__call__` of its own."""
    if callable(call.args[0]):
        GENERATION.wrap(type(call.args[0]), "__call__", _pipeline_called)


def _pipeline_called(call: Call) -> None:
    _loops[-1].generated(call, "", generation.outputs)


def loader_started(call: Call) -> None:
    _loops[-1].loader_started(call)


def _iterator_begins(call: Call) -> None:
    iterator = call.args[0]
    iterator._mltrace_sizes = batches.BatchSizes(torch_internals.reads_stream(iterator))


def _saved(call: Call) -> None:
    # Pickling a tensor also calls torch.save, with a buffer.
    is_buffer = isinstance(call.argument(1, "f"), io.BytesIO)
    if not is_buffer or isinstance(call.argument(0, "obj"), dict):
        checkpointed(call)


def checkpointed(call: Call) -> None:
    _loops[-1].pause("checkpoint", records.now() - call.started)


def saves_in_background(call: Call) -> None:
    checkpointed(call)
    _loops[-1].stop.background_save = getattr(call.result, "upload_completion", call.result)


def _capture_begins(_: Call) -> None:
    with Graphs.lock:
        _loops[-1].captured, Graphs.exist = [], True
    CALLS.rest(False)


def _capture_ends(call: Call) -> None:
    """Count each replay of a CUDA graph as the calls and the steps that were captured in it."""
    graph, loop = call.args[0], _loops[-1]
    graph._mltrace_events, loop.captured = loop.captured, None
    if graph._mltrace_events:
        STEPS.wrap(sys.modules["torch"].cuda.CUDAGraph, "replay", _replayed)


def _replayed(call: Call) -> None:
    # A graph within a module is a part of that module's call, which has been counted.
    for event in () if CALLS.depth else getattr(call.args[0], "_mltrace_events", None) or ():
        event()


def _profiler_starts(call: Call) -> None:
    loop = _loops[-1]
    if loop.window.give_way(call.args[0]):
        loop.pause("trace")


def _look_up(module: Any, path: str) -> tuple[Any, str]:
    """Return what holds the function at a dotted path, or None, and the function's name."""
    *owners, name = path.split(".")
    return reduce(lambda owner, inner: getattr(owner, inner, None), owners, module), name


def _hook(owning_part: Part, path: str, handler: Handler, before: bool = False) -> None:
    """Wrap a function of torch. If it is gone, only this hook is lost, and a note names it."""
    owner, name = _look_up(sys.modules["torch"], path)
    Part(f"torch.{path}").run(_wrap_with_alias, owning_part, owner, name, handler, before)


def _wrap_with_alias(owning_part: Part, owner: Any, name: str, *how: Any) -> None:
    """Wrap a function also in the package above its module, which has torch.save, for example."""
    original = getattr(owner, name)
    owning_part.wrap(owner, name, *how)
    package = sys.modules.get(getattr(owner, "__package__", ""))
    if package and vars(package).get(name) is original:
        setattr(package, name, getattr(owner, name))


def patch_torch(torch: Any) -> None:
    if not _responders:
        _start_responder()
    _start_loop()
    if tuple(map(int, torch.__version__.split(".")[:2])) < torch_internals.OLDEST_TORCH:
        # Its compiler would remove some wrappers and trace others.
        raise RuntimeError(f"torch {torch.__version__} is too old to be observed")
    # The calls that create an optimizer get a part of their own, so that one within a step is seen.
    _hook(Part(STEPS.name), "optim.Optimizer._patch_step_function", _optimizer_created)
    # GradScaler skips the optimizer's step after an overflow. That is still a training step.
    _hook(STEPS, "amp.GradScaler.step", lambda call: _stepped(call.argument(1, "optimizer")))
    _hook(GRAPHS, "cuda.CUDAGraph.capture_begin", _capture_begins, before=True)
    _hook(GRAPHS, "cuda.CUDAGraph.capture_end", _capture_ends, before=True)

    iterator = "utils.data.dataloader._BaseDataLoaderIter"
    _hook(LOADERS, "utils.data.DataLoader.__iter__", loader_started)
    # A pass begins with one of these, before a worker is given any indices.
    for name in ("__init__", "_reset"):
        _hook(Part(LOADERS.name), f"{iterator}.{name}", _iterator_begins)
    LOADERS.run(batches.watch_indices, torch.utils.data.dataloader._BaseDataLoaderIter)
    _hook(LOADERS, f"{iterator}.__next__", lambda call: _loops[-1].batch_fetched(call))

    CALLS.part.run(
        CALLS.watch, torch, lambda call: _loops[-1].module_called(call), _module_returned
    )
    CALLS.part.run(CALLS.watch_backward, torch, _backward_ended)

    _hook(PAUSES, "nn.Module.eval", lambda call: _loops[-1].eval_called(call.args[0]))
    _hook(PAUSES, "serialization.save", _saved)

    reset = "cuda.memory.reset_peak_memory_stats"
    _hook(TOTALS, reset, lambda _: _loops[-1].totals.read_peaks(), before=True)
    out_of_memory = OutOfMemory(torch, lambda: _loops[-1].steps)
    attach = partial(MEMORY.run, out_of_memory.attach, MEMORY.run)
    MEMORY.run(torch_internals.once_cuda_is_initialised, torch, attach)

    _hook(WINDOW, "profiler.profile.start", _profiler_starts, before=True)
    _hook(WINDOW, "autograd.profiler.profile._prepare_trace", _profiler_starts, before=True)
    _hook(WINDOW, "autograd.profiler.emit_nvtx.__enter__", _profiler_starts, before=True)


def _own_function(path: str) -> Any:
    """Return the function that libraries.py names as "FILE.FUNCTION"."""
    file, _, name = path.rpartition(".")
    return getattr(import_module(f"{__package__}.{file}"), name)


def _add_hooks(name: str, module: Any) -> None:
    step_function.in_module(name, module, _function_returned)
    if name in libraries.PATCHED:
        _own_function(libraries.PATCHED[name])(module)
    part_name, handlers = libraries.WRAPPED.get(name, ("", {}))
    for path, handler in handlers.items():
        owner, function = _look_up(module, path)
        if hasattr(owner, function):
            part(part_name).wrap(owner, function, _own_function(handler))


def patch(name: str, module: Any) -> None:
    """Patch a module that the job has imported."""
    if files.IS_WATCHING and name in files.NATIVE_ACCESS:
        Part(f"files:{name}").run(files.announce_native_access, module)
    if records.FOLDER:
        Part(f"hooks:{name}").run(_add_hooks, name, module)
    if files.HIDES_TRACKERS and name in libraries.PATCHED_FOR_TRACKERS:
        _own_function(libraries.PATCHED_FOR_TRACKERS[name])(module)
    if files.HAS_SPEEDUPS and name in libraries.PATCHED_FOR_SPEEDUPS:
        _own_function(libraries.PATCHED_FOR_SPEEDUPS[name])(module)
    if files.IS_CHECK and name in libraries.PATCHED_FOR_CHECK:
        _own_function(libraries.PATCHED_FOR_CHECK[name])(module)


class _ExecuteAndPatch:
    """Stands in for a loader's `exec_module` once."""

    def __init__(self, name: str, loader: Any) -> None:
        self._name = name
        self._execute = loader.exec_module
        self._loader = loader

    def __call__(self, module: Any) -> None:
        self._loader.exec_module = self._execute
        # Importing torch can take minutes on a shared disk, and mltrace may ask meanwhile.
        if self._name == "torch" and records.FOLDER and not _responders:
            _start_responder()
        self._execute(module)
        patch(self._name, module)

    def __reduce__(self) -> Any:
        """Leave the observer out of a pickled spec."""
        return self._execute.__reduce__()


def _keep_bytecode() -> None:
    """Spare a trial or a pass the compiling of its libraries, which many images have not done."""
    sys.pycache_prefix, sys.dont_write_bytecode = f"{files.OWN_CACHE}/__pycache__", False


def find_spec(name: str, path: Any, target: Any) -> ModuleSpec | None:
    """Find a module as Python would, and have it patched once it has run."""
    specs = (finder.find_spec(name, path, target) for finder in sys.meta_path)
    spec: Any = next(filter(None, specs), None)
    if spec is not None:
        spec.loader.exec_module = _ExecuteAndPatch(name, spec.loader)
        if name == "torch" and files.HIDES_TRACKERS and not os.path.exists(spec.cached or ""):
            _keep_bytecode()
    return cast("ModuleSpec | None", spec)
