"""Record the first steps of a training or, without one, the outputs of the job's models."""

from __future__ import annotations

import atexit
import math
import os
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import records, torch_internals
from . import model, randomness, tensors
from .epochs import Epochs
from .model import BF16, FP32, TF32
from .output import SETTINGS, around, end, keep_uncompiled, write
from .tensors import Weights, torch

# The precision whose rounding error the disturbed pass gives the weights, step by step. The finer
# ones come first, because the optimizer's state remembers the error.
_DISTURBANCES = (None, FP32, TF32, TF32, TF32, BF16, BF16, BF16)
_STEPS, _MAX_STEPS = len(_DISTURBANCES), 10
# A long sum in fp32 is off by more than its last bit.
_ERRORS = {None: 0.0, FP32: 2.0**-21, TF32: 2.0**-TF32, BF16: 2.0**-BF16}
_MAX_CALLS, _MAX_OUTPUTS, _MAX_EVENTS = 64, 4, 4096
# How long a script that may train is given to begin, once its first outputs are recorded.
_TRAINING_MAY_BEGIN_S = 30.0
# The default of 65536 often overflows at first, and a skipped step cannot be compared.
_MAX_LOSS_SCALE = 8192.0
_OPTIMIZER_SETTINGS = (
    *("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "amsgrad"),
    *("alpha", "maximize", "decoupled_weight_decay"),
)


def _numbers(value: Any) -> list[float]:
    return [float(each) for each in (value if isinstance(value, (tuple, list)) else [value])]


def _trainable(optimizer: Any) -> dict[Any, dict[str, Any]]:
    """Return each parameter of an optimizer with its group."""
    groups = optimizer.param_groups
    return {p: group for group in groups for p in group["params"] if p.requires_grad and p.numel()}


class Recorder:
    def __init__(self) -> None:
        self.epochs = Epochs(torch)
        self.optimizers: Any = weakref.WeakSet()
        self.scaler: Any = None
        # While a CUDA graph is captured: the actions to take after each of its replays.
        self.deferred: list[tuple[Any, ...]] | None = None
        self.is_in_step = False
        self.bits = FP32
        self._pid = os.getpid()
        self._parameters: dict[Any, tuple[str, str, int]] = {}
        self._weights: dict[Any, Weights] = {}
        self._steps = 0
        # What has happened since the last update, and in the step so far. Each is a record.
        self._events: list[dict[str, Any]] = []
        self._step: list[dict[str, Any]] = []
        self._updated: set[Any] = set()
        self._updated_in_first_step: set[Any] = set()
        self._gradients: dict[Any, tuple[Any, list[float] | None]] = {}
        # The parameters whose gradient has not been reset since their last update.
        self._not_reset: set[Any] = set()
        self._has_gradients = self._updates_by_hand = False
        # For a job that does not train: the modules called in this step, and each call's outputs.
        self._called: list[Any] = []
        self._outputs: list[dict[str, Any]] = []
        self._output_steps = 0
        self._gives_up = math.inf
        self._undisturbed: dict[Any, Weights] = {}
        self._modules: Any = weakref.WeakKeyDictionary()
        self._random_state = 0
        self._do_uncompiled = torch_internals.without_compiling(torch, self._do)
        keep_uncompiled(Recorder.do)

    def do(self, action: Callable[..., None], *args: Any) -> None:
        # Hiding from the compiler would import it, which takes seconds.
        (self._do_uncompiled if "torch._dynamo" in sys.modules else self._do)(action, *args)

    def _do(self, action: Callable[..., None], *args: Any) -> None:
        """Take an action. If it fails, the pass ends, as what it records would be incomplete."""
        if self.deferred is not None:
            self.deferred.append((action, *args))
        elif os.getpid() == self._pid or not torch.utils.data.get_worker_info():
            try:
                with torch.no_grad():
                    action(*args)
            except Exception as error:
                end("fault", error=repr(error))

    def _is_recording(self) -> bool:
        return self._steps < _STEPS

    def _records_outputs(self) -> bool:
        return self._output_steps < _STEPS and not self._has_gradients

    def call_begins(self, module: Any, has_grad: bool) -> None:
        """Take note of a call of an outermost module that has parameters."""
        if self._updates_by_hand and self._gradients:
            self._look_for_update()
        if module not in self._modules:
            self._modules[module] = list(module.parameters())
            self.bits = min(self.bits, TF32 if model.uses_cudnn(module) else FP32)
        self.bits = min(self.bits, model.bits_of_products(self._modules[module]))
        randomness.state.has_evaluated |= not has_grad
        if self._records_outputs() and module in self._called:
            self.end_output_step()
        if self._records_outputs():
            self._called.append(module)
            may_be_training = has_grad and module.training and SETTINGS["may_train"]
            if SETTINGS["disturbed"] and not (self.optimizers or may_be_training):
                for each in filter(torch.is_floating_point, self._modules[module]):
                    self._undisturbed[each] = self._undisturbed.get(each) or Weights(each)
                    tensors.disturb(each, _ERRORS[BF16])
        elif time.monotonic() > self._gives_up and not (self.optimizers or self._has_gradients):
            end()
        self._random_state = randomness.torch_state() if self._is_wanted(has_grad) else 0

    def _is_wanted(self, has_grad: bool) -> bool:
        return self._records_outputs() or (has_grad and self._is_recording())

    def call_ends(self, module: Any, has_grad: bool, inputs: tuple[Any, ...], result: Any) -> None:
        if not self._is_wanted(has_grad):
            return
        batch, mask = tensors.batch_in(*inputs)
        outputs = [each for each in tensors.tensors_in(result) if not each.is_nested][:_MAX_OUTPUTS]
        self.bits = min([self.bits, *(model.bits_of(each.dtype) for each in outputs)])
        state = randomness.torch_state()
        call: dict[str, Any] = {
            "module": id(module),
            "draws": state if state != self._random_state else 0,
        }
        if batch is not None and not tensors.is_marked(batch):
            call |= {"shape": list(batch.shape), "rows": tensors.row_hashes(batch, mask)}
        tensors.mark(outputs)
        if has_grad:
            self._events.append(call)
        if has_grad or not (self._has_gradients or self.optimizers):
            self.epochs.compared = self.epochs.latest
        if self._records_outputs():
            sketches = [[each.numel(), tensors.output_sketch(each, mask)] for each in outputs]
            self._outputs.append({**call, "outputs": sketches})
            for each in self._modules[module]:
                if each in self._undisturbed:
                    self._undisturbed[each].hold(0, 0.0)

    def _context(self) -> dict[str, Any]:
        return {
            "bits": self.bits,
            "seed": torch.initial_seed(),
            "dropout": sorted(randomness.dropout_rates),
            "by_hand": self._updates_by_hand,
            "has_scaler": bool(self.scaler),
            **self.epochs.facts(),
        }

    def end_output_step(self) -> None:
        if self._outputs:
            self._output_steps += 1
            disturbance = BF16 if self._undisturbed else None
            events = self._outputs[-_MAX_CALLS:]
            write("outputs", events=events, disturbance=disturbance, **self._context())
            self._called, self._outputs = [], []
        if self._output_steps == _STEPS:
            self._undisturbed.clear()
            self._gives_up = time.monotonic() + _TRAINING_MAY_BEGIN_S
            if not (self.optimizers or SETTINGS["may_train"]):
                write("compared")
                self.epochs.finish()
                self._gives_up = math.inf

    def backward_begins(self, loss: Any, is_captured: bool) -> None:
        self._not_reset = {
            p for p in self._not_reset if tensors.has_gradient(p) and not is_captured
        }
        self._has_gradients = True
        self._undisturbed.clear()
        if len(self._events) > _MAX_EVENTS:
            end("fault", error="no optimizer has stepped after hundreds of backward passes")
        if loss is not None and self._is_recording():
            self.bits = min(self.bits, model.bits_in_graph(loss))
            if loss.numel() == 1:
                scale = self.scaler.get_scale() if self.scaler else 1
                self._events.append({"loss": float(tensors.whole(loss)) / scale})

    def backward_ends(self) -> None:
        if not (self.optimizers or self._steps) or self._updates_by_hand:
            self._updates_by_hand = True
            self._parameters = self._parameters or model.parameters()
            self.update_begins({p: {} for p in self._parameters if p.grad is not None})

    def optimizer_created(self, optimizer: Any) -> None:
        if not (self.optimizers or self._steps):
            # Any backward pass so far was only a warm-up.
            self._updates_by_hand = False
            self._events, self._parameters, self._weights, self._gradients = [], {}, {}, {}
        self.optimizers.add(optimizer)

    def note_state(self, optimizer: Any) -> None:
        kept = tensors.tensors_in(getattr(optimizer, "state", None))
        self.bits = min([self.bits, *(model.bits_of(each.dtype) for each in kept)])

    def clipped(self, limit: float, norm: Any) -> None:
        if math.isfinite(limit):
            self._events.append({"clip": [float(limit), float(tensors.whole(norm))]})

    def _look_for_update(self) -> None:
        """Without an optimizer, a step ends once the weights change or the gradients are reset."""
        is_reset = not any(map(tensors.has_gradient, self._gradients))
        if is_reset or any(self._weights[p].update_sketch(None)[0] for p in self._gradients):
            self.update_ends({p: {} for p in self._gradients})

    def _register(self, parameter: Any) -> None:
        if not self._parameters:
            self._parameters = model.parameters()
        unnamed = "", f"parameter {len(self._weights)}", len(self._weights)
        owner, name, position = self._parameters.get(parameter, unnamed)
        weights = self._weights[parameter] = Weights(parameter)
        facts = {"model": owner, "name": name, "position": position, "size": parameter.numel()}
        facts |= {
            "bits": model.bits_of(parameter.dtype),
            "is_sharded": hasattr(parameter, "full_tensor"),
        }
        write("parameter", id=id(parameter), weights=weights.initial_sketch, **facts)

    def update_begins(self, groups: dict[Any, dict[str, Any]]) -> None:
        self._has_gradients = True
        if not self._updated.isdisjoint(groups):
            self._end_step()
        if self._is_recording():
            for parameter in groups:
                if parameter not in self._weights:
                    self._register(parameter)
                gradient = parameter.grad
                sketch = None if gradient is None else tensors.sketch(gradient)
                self._gradients[parameter] = None if self._updates_by_hand else gradient, sketch

    def update_ends(self, groups: dict[Any, dict[str, Any]]) -> None:
        has_loss = any("loss" in event for event in self._events)
        self._step += self._events
        self._events = []
        disturbance = self._disturbance(self._steps + 1)
        for parameter, group in groups.items():
            if parameter in self._gradients:
                weights, (gradient, sketch) = self._weights[parameter], self._gradients[parameter]
                known = (key for key in _OPTIMIZER_SETTINGS if group.get(key) is not None)
                event = {"parameter": id(parameter), "gradient": sketch}
                event["is_stale"] = has_loss and parameter in self._not_reset
                event["update"] = weights.update_sketch(gradient)
                self._step.append({**event, "settings": {k: _numbers(group[k]) for k in known}})
                weights.hold(self._steps + 1, _ERRORS[disturbance])
        self._not_reset.update(p for p in self._gradients if p in self._parameters)
        self._gradients.clear()
        self._updated.update(groups)
        if self._updates_by_hand or (self._steps and self._updated >= self._updated_in_first_step):
            self._end_step()

    def _disturbance(self, index: int) -> int | None:
        return _DISTURBANCES[index] if SETTINGS["disturbed"] and index < _STEPS else None

    def _end_step(self) -> None:
        if self._is_recording():
            disturbance = self._disturbance(self._steps)
            write("step", events=self._step, disturbance=disturbance, **self._context())
        self._updated_in_first_step = self._updated_in_first_step or self._updated
        self._step, self._updated = [], set()
        self._steps = randomness.state.steps = self._steps + 1
        following = self._disturbance(self._steps)
        if following and following != self._disturbance(self._steps - 1):
            for frozen in (p for p in self._parameters if p not in self._weights):
                if frozen.is_floating_point() and not (frozen.requires_grad or frozen.is_meta):
                    tensors.disturb(frozen, _ERRORS[following])
        if self._steps == _STEPS:
            self._write_compared()
            self.epochs.finish()
        elif self._steps == _MAX_STEPS:
            end()

    def _write_compared(self) -> None:
        unseen = (p for each in self.optimizers for p in _trainable(each) if p not in self._weights)
        write("compared", unseen=[self._parameters[p][1] for p in unseen if p in self._parameters])

    def job_ends(self) -> None:
        """Record what is left of a job that has ended by itself."""
        if self._updates_by_hand and self._gradients:
            self._look_for_update()
        if self._records_outputs() and self._outputs:
            write("outputs", events=self._outputs, disturbance=None, **self._context())
        if self._steps and self._is_recording():
            self._write_compared()
        self.epochs.record()


def _watch_calls(recorder: Recorder) -> None:
    module_class = torch.nn.Module
    original_call = module_class.__call__

    def call(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        is_hidden = torch.compiler.is_compiling() or torch_internals.is_in_backward_pass(torch)
        if is_hidden or is_inside or torch_internals.is_in_transform(torch):
            return original(module, *args, **kwargs)
        if next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)
        has_grad = torch.is_grad_enabled()
        recorder.do(recorder.call_begins, module, has_grad)
        # A compiled model must find torch's own method, as it does in the timed runs.
        installed, module_class.__call__ = module_class.__call__, original_call
        is_inside.append(True)
        try:
            result = original(module, *args, **kwargs)
        finally:
            is_inside.pop()
            module_class.__call__ = installed
        recorder.do(recorder.call_ends, module, has_grad, (*args, kwargs), result)
        return result

    def enter_autocast(original: Any, context: Any) -> Any:
        if getattr(context, "_enabled", False):
            recorder.bits = min(recorder.bits, model.bits_of(context.fast_dtype))
        return original(context)

    is_inside: list[bool] = []
    around(module_class, "__call__", call)
    around(torch.autocast, "__enter__", enter_autocast)


def _watch_updates(recorder: Recorder) -> None:
    def backward(original: Any, loss: Any, *args: Any, **kwargs: Any) -> None:
        if torch_internals.is_in_backward_pass(torch):
            original(loss, *args, **kwargs)
            return
        recorder.do(
            recorder.backward_begins,
            next(tensors.tensors_in(loss), None),
            recorder.deferred is not None,
        )
        original(loss, *args, **kwargs)
        recorder.do(recorder.backward_ends)

    def clip(original: Any, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        norm = original(parameters, max_norm, *args, **kwargs)
        recorder.do(recorder.clipped, max_norm, norm)
        return norm

    def updating(optimizer: Any, step: Callable[[], Any], has_closure: bool = False) -> Any:
        if recorder.is_in_step:
            return step()
        recorder.is_in_step = True
        try:
            if not has_closure:
                recorder.do(recorder.update_begins, _trainable(optimizer))
            result = step()
        finally:
            recorder.is_in_step = False
        recorder.do(recorder.note_state, optimizer)
        recorder.do(recorder.update_ends, _trainable(optimizer))
        return result

    def step(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        # Lightning computes the gradients within the step, in its closure.
        closure = args[0] if args else kwargs.get("closure")
        if recorder.is_in_step or not callable(closure):
            return updating(optimizer, lambda: original(optimizer, *args, **kwargs))
        calls: list[Any] = []

        def observed() -> Any:
            calls.append(closure())
            if len(calls) == 1:
                recorder.do(recorder.update_begins, _trainable(optimizer))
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

    def compress(original: Any, ddp: Any, state: Any, hook: Any) -> None:
        name = getattr(hook, "__qualname__", "")
        recorder.bits = min(
            recorder.bits, BF16 if "bf16" in name else TF32 if "fp16" in name else FP32
        )
        original(ddp, state, hook)

    around(torch.nn.parallel.DistributedDataParallel, "register_comm_hook", compress)
    around(torch.autograd, "backward", backward)
    around(torch.nn.utils, "clip_grad_norm_", clip)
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
        randomness.patch(sys.modules["torch"])
        recorder = Recorder()
        for watch in (_watch_calls, _watch_updates, _watch_graphs):
            watch(recorder)
    except Exception as error:
        end("fault", error=repr(error))
    atexit.register(recorder.job_ends)
