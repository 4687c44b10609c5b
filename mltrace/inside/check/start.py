"""Begin the pass: wrap torch's functions, and tell the recorder of their calls."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import hooks, records, torch_internals
from ..calls import CALLS
from . import model, randomness, tensors
from .model import BF16, FP32, TF32
from .output import around, end, write
from .recorder import Recorder, trainable
from .tensors import torch

# The default of 65536 often overflows at first, and a skipped step cannot be compared.
_MAX_LOSS_SCALE = 8192.0


def _watch_calls(recorder: Recorder) -> None:
    def before(call: hooks.Call) -> None:
        module = call.args[0]
        is_hidden = torch.compiler.is_compiling() or torch_internals.is_in_backward_pass(torch)
        if is_hidden or CALLS.depth or torch_internals.is_in_transform(torch):
            return
        if next(module.parameters(), None) is not None:
            CALLS.thread, call.result = threading.get_ident(), [torch.is_grad_enabled()]
            recorder.do(recorder.call_begins, module, *call.result)

    def after(call: hooks.Call, result: Any) -> None:
        (module, args), (has_grad,) = call.args, call.result
        recorder.do(recorder.call_ends, module, has_grad, (*args, call.kwargs), result)

    CALLS.watch(torch, before, after)


def _watch_precision(recorder: Recorder) -> None:
    def enter_autocast(original: Any, context: Any) -> Any:
        if getattr(context, "_enabled", False):
            recorder.bits = min(recorder.bits, model.bits_of(context.fast_dtype))
        return original(context)

    def compress(original: Any, ddp: Any, state: Any, hook: Any) -> None:
        name = getattr(hook, "__qualname__", "")
        recorder.bits = min(
            recorder.bits, BF16 if "bf16" in name else TF32 if "fp16" in name else FP32
        )
        original(ddp, state, hook)

    around(torch.nn.parallel.DistributedDataParallel, "register_comm_hook", compress)
    around(torch.autocast, "__enter__", enter_autocast)


def _watch_updates(recorder: Recorder) -> None:
    in_step: list[Any] = []

    def backward(original: Any, loss: Any, *args: Any, **kwargs: Any) -> None:
        if torch_internals.is_in_backward_pass(torch):
            original(loss, *args, **kwargs)
            return
        is_captured = recorder.deferred is not None
        recorder.do(recorder.backward_begins, next(tensors.tensors_in(loss), None), is_captured)
        original(loss, *args, **kwargs)
        recorder.do(recorder.backward_ends)

    def clip(original: Any, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        norm = original(parameters, max_norm, *args, **kwargs)
        recorder.do(recorder.clipped, max_norm, norm)
        return norm

    def clip_values(
        original: Any, parameters: Any, clip_value: float, *args: Any, **kwargs: Any
    ) -> None:
        parameters = [parameters] if torch.is_tensor(parameters) else list(parameters)
        recorder.do(recorder.clips_values, clip_value, parameters)
        original(parameters, clip_value, *args, **kwargs)

    def run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        """`torch.autograd.grad` comes here too, with the tensors whose gradients it wants."""
        kinds = map(type, tensors.tensors_in(args))
        recorder.takes_gradients |= torch.nn.Parameter in kinds
        return original(*args, **kwargs)

    def updating(optimizer: Any, step: Callable[[], Any], has_closure: bool = False) -> Any:
        if in_step:
            return step()
        in_step.append(optimizer)
        try:
            if not has_closure:
                recorder.do(recorder.update_begins, trainable(optimizer))
            result = step()
        finally:
            in_step.pop()
        recorder.do(recorder.note_state, optimizer)
        recorder.do(recorder.update_ends, trainable(optimizer))
        return result

    def step(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        # Lightning computes the gradients within the step, in its closure.
        closure = args[0] if args else kwargs.get("closure")
        if in_step or not callable(closure):
            return updating(optimizer, lambda: original(optimizer, *args, **kwargs))
        calls: list[Any] = []

        def observed() -> Any:
            calls.append(closure())
            if len(calls) == 1:
                recorder.do(recorder.update_begins, trainable(optimizer))
            return calls[-1]

        rest = {key: value for key, value in kwargs.items() if key != "closure"}
        return updating(optimizer, lambda: original(optimizer, observed, *args[1:], **rest), True)

    def optimizer_created(original: Any, optimizer: Any) -> None:
        original(optimizer)
        recorder.optimizer_created(optimizer)
        if not vars(type(optimizer).step).get("_mltrace_checked"):
            around(type(optimizer), "step", step)
            type(optimizer).step._mltrace_checked = True
        # Without a seed, the ranks would have drawn different numbers all along.
        if torch.initial_seed() == randomness.SEED and records.rank_and_world_size()[0]:
            torch.manual_seed(randomness.SEED + records.rank_and_world_size()[0])

    def scale(original: Any, scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            torch_internals.limit_first_scale(scaler, _MAX_LOSS_SCALE)
            recorder.scaler = scaler
        return original(scaler, outputs)

    def scaled_step(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        # This fails if the job has already done it.
        with suppress(RuntimeError):
            scaler.unscale_(optimizer)
        return updating(optimizer, lambda: original(scaler, optimizer, *args, **kwargs))

    around(torch.autograd, "backward", backward)
    around(torch.autograd, torch_internals.RUN_BACKWARD, run_backward)
    for module in (torch.nn.utils, torch.nn.utils.clip_grad):
        around(module, "clip_grad_norm_", clip)
        around(module, "clip_grad_value_", clip_values)
    around(torch.optim.Optimizer, "_patch_step_function", optimizer_created)
    around(torch.amp.GradScaler, "scale", scale)
    around(torch.amp.GradScaler, "step", scaled_step)


def _watch_graphs(recorder: Recorder) -> None:
    """Nothing can be read while a CUDA graph is captured, so read it after each replay."""

    def capture_begin(original: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        recorder.deferred = graph._mltrace_actions = []
        original(graph, *args, **kwargs)

    def capture_end(original: Any, graph: Any) -> None:
        recorder.deferred = None
        original(graph)

    def replay(original: Any, graph: Any) -> None:
        actions = getattr(graph, "_mltrace_actions", [])
        # A model's call must begin before the graph runs, as that may change its weights.
        for action in (each for each in actions[:1] if each[0] == recorder.call_begins):
            recorder.do(*action)
            actions = actions[1:]
        original(graph)
        for action in actions:
            recorder.do(*action)

    for handler in (capture_begin, capture_end, replay):
        around(torch.cuda.CUDAGraph, handler.__name__, handler)


def start(_: object) -> None:
    """Begin the pass, once the job has imported torch."""
    write("started")
    try:
        randomness.patch(torch)
        recorder = Recorder()
        for watch in (_watch_calls, _watch_precision, _watch_updates, _watch_graphs):
            watch(recorder)
    except Exception as error:
        end("fault", error=repr(error))
    atexit.register(recorder.job_ends)
