"""The observer's calls of private parts of torch and Lightning.

Each holds from torch 2.3 or Lightning 2.0 on, unless it names other versions. The tests run only
the torch in constraints.txt. The private functions that are wrapped, and not called, are named in
libraries.py and in `patches.patch_torch`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from .lines import outwards

OLDEST_TORCH = (2, 3)
# Both `backward` and `grad` of torch.autograd call this.
RUN_BACKWARD = "_engine_run_backward"
# A module runs this in place of `_call_impl`, unless it is None.
COMPILED_CALL = "_compiled_call_impl"
# Inductor's counters, with their names as totals.
_COUNTERS = {
    "fxgraph_cache_hit": "compiler_cache_hits",
    "fxgraph_cache_miss": "compiler_cache_misses",
    "cudagraph_skips": "cuda_graph_skips",
}


def keep_known_to_torchscript(original: object, wrapper: object) -> None:
    """Register a wrapper, as TorchScript knows functions such as torch.save by their identity."""
    builtins = sys.modules.get("torch.jit._builtins")
    if builtins and builtins._find_builtin(original):
        builtins._register_builtin(wrapper, builtins._find_builtin(original))


def never_compile(function: Any) -> None:
    sys.modules["torch._dynamo"].eval_frame.skip_code(function.__code__)


def compiler_switch() -> Any:
    """Return the function that sets Dynamo's callback, or None for off, and returns the last."""
    return sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame


def watch_compiler(on_switch: Callable[[bool], None], undo: ExitStack) -> bool:
    """Call back as a thread enters or leaves compiled code, and return whether that is possible.

    Before torch 2.5 it is not, which matters only if the job has compiled something.
    """
    module: Any = sys.modules.get("torch._dynamo.eval_frame")
    original: Any = getattr(module, "_maybe_set_eval_frame", None)
    if original is None:
        return not compile_times()
    set_callback = compiler_switch()

    def switch(callback: Any) -> Any:
        prior = set_callback(None)
        on_switch(callback is not None)
        original(callback)
        return prior

    never_compile(switch)
    module._maybe_set_eval_frame = switch
    undo.callback(setattr, module, "_maybe_set_eval_frame", original)
    return True


def is_in_compiled_code() -> bool:
    return any(path.endswith("_dynamo/eval_frame.py") for path, _ in outwards(sys._getframe()))


def module_calls(base: Any, modules: list[Any]) -> Iterator[tuple[Any, str, Any]]:
    """Yield the owner, the name and the value of each function that runs a module's call."""
    yield base, "_call_impl", base._call_impl
    for module in modules:
        # Module.compile() sets this.
        if compiled := vars(module).get(COMPILED_CALL):
            yield module, COMPILED_CALL, compiled


def quick_record_function(torch: Any, name: str) -> Any:
    """Return a context like record_function's, which takes a tenth of the time."""
    return torch._C._profiler._RecordFunctionFast(name)


def compile_times() -> list[float]:
    """Return the seconds of each compilation so far."""
    utils = sys.modules.get("torch._dynamo.utils")
    times: dict[str, list[float]] = getattr(utils, "compilation_time_metrics", {})
    # The second name is that of the first versions from 2.3 on.
    return times.get("_compile.compile_inner") or times.get("_compile.<locals>.compile_inner", [])


def compile_totals() -> dict[str, float]:
    """Return the compiler's time, and what this version counts of its work."""
    totals = {"compile_s": sum(compile_times())}
    utils = sys.modules["torch._dynamo.utils"]
    if hasattr(utils, "cumulative_time_spent_ns"):
        # This includes the backward pass, which is compiled when it first runs.
        totals["compile_s"] = utils.calculate_time_spent()["total_wall_time"]
    counts = getattr(sys.modules["torch._dynamo.convert_frame"], "FRAME_COMPILE_COUNTER", None)
    if counts:
        totals["recompilations"] = sum(count - 1 for count in counts.values() if count)
    inductor = utils.counters.get("inductor", {})
    totals.update((name, inductor[key]) for key, name in _COUNTERS.items() if key in inductor)
    return totals


def is_profiling(torch: Any) -> bool:
    return bool(torch.autograd._profiler_enabled())


def hide_thread_from_profiler(torch: Any) -> None:
    torch.autograd._enable_record_function(False)


def is_unfinished(profiler: Any) -> bool:
    """Return whether a profiler of autograd's has been prepared, and has yet to stop."""
    return getattr(profiler, "kineto_results", False) is None


def profile_all_threads(torch: Any, with_annotations: bool, **options: Any) -> Any:
    """Start a profiler and return it. In torch 2.3 it sees only the other threads' kernels.

    Torch 2.13 crashes if a range begins in one such trace and ends in the next. Operators are too
    short for that, but annotations are not. So only a process's last trace may have them.
    """
    bindings = torch._C._profiler
    with suppress(TypeError):
        options["experimental_config"] = bindings._ExperimentalConfig(profile_all_threads=True)
    profiler = torch.profiler.profile(**options)
    profiler.prepare_trace()
    if not with_annotations:
        inner, scope = profiler.profiler, bindings.RecordScope
        how = inner.config(), inner.kineto_activities, {scope.FUNCTION, scope.BACKWARD_FUNCTION}
        inner._start_trace = lambda: torch.autograd._enable_profiler(*how)
    profiler.start_trace()
    return profiler


def stop_recording_operators(torch: Any) -> None:
    """Keep other threads from adding to a trace while it is read. This needs torch 2.5."""
    toggle = getattr(torch.autograd, "_toggle_collection_dynamic", None)
    if toggle:
        toggle(False, {torch.profiler.ProfilerActivity.CPU})


def used_gpus(torch: Any) -> list[int]:
    """Return the GPUs on which the process has a context. This creates none."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [device for device in range(count) if torch._C._cuda_hasPrimaryContext(device)]


def is_in_backward_pass(torch: Any) -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def once_cuda_is_initialised(torch: Any, action: Callable[[], None]) -> None:
    torch.cuda._lazy_call(action)


def watch_allocator(torch: Any, on_out_of_memory: Callable[..., None], with_stacks: bool) -> None:
    """Have the allocator call back before it raises. It can also keep each block's stack."""
    torch._C._cuda_attach_out_of_memory_observer(on_out_of_memory)
    if with_stacks:
        torch.cuda.memory._record_memory_history(enabled="state", context="state", stacks="python")


def allocator_snapshot(torch: Any) -> Any:
    return torch.cuda.memory._snapshot()


def process_groups() -> dict[str, list[int]]:
    """Return the ranks of each process group, by its name."""
    world = sys.modules["torch.distributed.distributed_c10d"]._world
    names, members = dict(world.pg_names), dict(world.pg_group_ranks)
    return {name: list(members.get(group, ())) for group, name in names.items()}


def flight_records() -> Iterator[bytes]:
    """Yield the JSON of the recorders that this version has: NCCL's, and the other backends'."""
    bindings = sys.modules["torch"]._C._distributed_c10d
    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
        if hasattr(bindings, name):
            yield getattr(bindings, name)()


def lightning_step(trainer: Any) -> int:
    """Return the step that Lightning gives its loggers if the script names none."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def without_compiling(torch: Any, function: Callable[..., None]) -> Any:
    """Return a function at which torch.compile ends its graph, and which it never compiles."""
    return torch._disable_dynamo(lambda *args: function(*args))


def run_while_compiling(function: Any) -> None:
    """Do what `torch.compiler.assume_constant_result` does, without importing the compiler."""
    function._dynamo_marked_constant = True


def is_in_transform(torch: Any) -> bool:
    """Return whether vmap, TorchScript's tracer or the like runs, whose tensors cannot be read."""
    return torch._C._functorch.peek_interpreter_stack() is not None or torch.jit.is_tracing()


def gradient_types(node: Any) -> list[Any]:
    """Return the types of an autograd node's outputs, and of what a compiled graph saved."""
    inside = node.saved_tensors if node.name() == "CompiledFunctionBackward" else ()
    return [each.dtype for each in (*getattr(node, "_input_metadata", ()), *inside)]


def limit_first_scale(scaler: Any, limit: float) -> None:
    scaler._init_scale = min(scaler._init_scale, limit)


def is_tracing(torch: Any) -> bool:
    """Return whether tensors are stand-ins now, as under jit.trace, export or vmap."""
    return is_in_transform(torch) or bool(torch._C._len_torch_dispatch_stack())


def flattened(torch: Any, tensors: list[Any]) -> Any:
    """Return the tensors as one vector, with one call."""
    return torch._utils._flatten_dense_tensors(tensors)


def data_parallel_size(wrapper: Any) -> int:
    """Return the ranks of a DistributedDataParallel, or of a FullyShardedDataParallel."""
    between_nodes = vars(wrapper).get("_inter_node_pg")
    return int(wrapper.process_group.size() * (between_nodes.size() if between_nodes else 1))


def reads_stream(iterator: Any) -> bool:
    """Return whether a DataLoader's iterator reads an IterableDataset."""
    return bool(iterator._dataset_kind == 1)


def pytree() -> Any:
    return sys.modules["torch.utils._pytree"]


def queue_length(iterator: Any) -> int:
    """Return how many batches the workers of a DataLoader's iterator load in advance."""
    return int(getattr(iterator, "_num_workers", 0) * getattr(iterator, "_prefetch_factor", 0))


def copies(torch: Any, tensors: list[Any]) -> Any:
    """Return a copy of each tensor, with one call."""
    return torch._foreach_mul(tensors, 1) if tensors else ()


def is_autocast_on(torch: Any, device: str) -> bool:
    """Before torch 2.4, each device has a function of its own."""
    if device != "cuda" and not hasattr(torch, "get_autocast_dtype"):
        return bool(torch.is_autocast_cpu_enabled())
    return bool(torch.is_autocast_enabled(*[device] * (device != "cuda")))


def is_compiled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def compiled_graphs() -> int:
    return int(sys.modules["torch._dynamo.utils"].counters["stats"]["unique_graphs"])


def has_hooks(module: Any) -> bool:
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return any(vars(module).get(f"_{kind}_hooks") for kind in kinds)


def has_compiled_cuda_graphs(device: int) -> bool:
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return bool(trees and trees.get_manager(device, create_if_none_exists=False))


def end_refused_capture(torch: Any, stream: Any, pool: Any) -> None:
    """Finish the clean-up that torch 2.11 breaks off if CUDA refuses a graph's capture.

    It leaves the capture's stream in place of this one, an allocator that frees no more memory, and
    a generator that draws no more random numbers. Any complete capture releases the generator.
    """
    if torch.cuda.current_stream() != stream:
        with suppress(RuntimeError, AttributeError):
            torch._C._cuda_endAllocateToPool(stream.device_index, pool)
            torch._C._cuda_releasePool(stream.device_index, pool)
        with suppress(RuntimeError):
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
        torch.cuda.set_stream(stream)


def _is_declared_causal(_mask: Any, is_causal: bool | None = None, _size: Any = None) -> bool:
    return is_causal is True


@contextmanager
def without_reading_masks(torch: Any, layers: list[Any]) -> Iterator[None]:
    """Keep nn.Transformer from waiting for the GPU to see whether its mask is causal.

    It then applies the mask as it would any other, but not with cuDNN. Given a mask, that can
    return NaN gradients where its causal kernel does not: pytorch/pytorch#196678.
    """
    module, cuda = torch.nn.modules.transformer, torch.backends.cuda
    detect, uses_cudnn = module._detect_is_causal_mask, cuda.cudnn_sdp_enabled()
    if any(isinstance(m, (module.TransformerEncoder, module.TransformerDecoder)) for m in layers):
        module._detect_is_causal_mask = _is_declared_causal
        cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        module._detect_is_causal_mask = detect
        cuda.enable_cudnn_sdp(uses_cudnn)
