"""Record the first steps of a training or, without one, the outputs of the job's models."""

from __future__ import annotations

import math
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from .. import hooks, torch_internals
from . import model, randomness, tensors
from .epochs import Epochs
from .inference import Inference
from .later import Later
from .model import BF16, ERRORS, FP32, TF32
from .output import SETTINGS, STEPS, end, write
from .tensors import Weights, torch

# The precision whose rounding error the disturbed pass gives the weights, step by step. The finer
# ones come first, because the optimizer's state remembers the error.
_DISTURBANCES = (None, FP32, TF32, TF32, TF32, BF16, BF16, BF16)
_MAX_STEPS, _MAX_OUTPUTS, _MAX_EVENTS = 10, 4, 4096
# How long a script that may train is given to begin, once its first outputs are recorded.
_TRAINING_MAY_BEGIN_S = 30.0
_OPTIMIZER_SETTINGS = (
    *("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "amsgrad"),
    *("alpha", "maximize", "decoupled_weight_decay"),
)


def _numbers(value: Any) -> list[float]:
    return [float(each) for each in (value if isinstance(value, (tuple, list)) else [value])]


def trainable(optimizer: Any) -> dict[Any, dict[str, Any]]:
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
        self.bits = FP32
        self.takes_gradients = False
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
        self._inference = Inference(self._context)
        self._gives_up = math.inf
        self._later: Later | None = None
        # The parameters of each outermost module, and the ids of those used with gradients.
        self._modules: Any = weakref.WeakKeyDictionary()
        self._in_use: set[int] = set()
        self._random_state = 0
        self._do_uncompiled = torch_internals.without_compiling(torch, self._do)
        hooks.keep_from_dynamo(Recorder.do)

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
        return self._steps < STEPS

    def call_begins(self, module: Any, has_grad: bool) -> None:
        """Take note of a call of an outermost module that has parameters."""
        if self._updates_by_hand and self._gradients:
            self._look_for_update()
        if module not in self._modules:
            self._modules[module] = list(module.parameters())
            self.bits = min(self.bits, TF32 if model.uses_cudnn(module) else FP32)
        self.bits = min(self.bits, model.bits_of_products(self._modules[module]))
        randomness.state.has_evaluated |= not has_grad
        if has_grad and not self._steps:
            self._in_use.update(map(id, self._modules[module]))
        if self._inference.is_on and module in self._inference.called:
            self._end_inference_step()
        if self._inference.is_on:
            self._inference.called.append(module)
            may_be_training = has_grad and module.training and SETTINGS["may_train"]
            if SETTINGS["disturbed"] and not (self.optimizers or may_be_training):
                self._inference.disturb(self._modules[module])
        elif time.monotonic() > self._gives_up and not (self.optimizers or self._has_gradients):
            end()
        self._random_state = randomness.torch_state() if self._is_wanted(has_grad) else 0

    def _is_wanted(self, has_grad: bool) -> bool:
        return self._inference.is_on or (has_grad and self._is_recording())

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
        if self._inference.is_on:
            self._inference.add(call, outputs, mask, self._modules[module])

    def _context(self) -> dict[str, Any]:
        return {
            "bits": self.bits,
            "seed": torch.initial_seed(),
            "dropout": sorted(randomness.dropout_rates),
            "by_hand": self._updates_by_hand or (self.takes_gradients and not self._has_gradients),
            "has_scaler": bool(self.scaler),
            **self.epochs.facts(),
        }

    def _end_inference_step(self) -> None:
        self._inference.end_step()
        if not self._inference.is_on:
            if self.optimizers or SETTINGS["may_train"]:
                self._gives_up = time.monotonic() + _TRAINING_MAY_BEGIN_S
            else:
                write("compared")
                self.epochs.finish()

    def backward_begins(self, loss: Any, is_captured: bool) -> None:
        if self.epochs.is_in_second and self._later:
            write("later", facts=self._later.in_next_epoch(self.optimizers))
            end()
        self._not_reset = {
            p for p in self._not_reset if tensors.has_gradient(p) and not is_captured
        }
        self._has_gradients = True
        self._inference.stop()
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

    def clips_values(self, limit: float, parameters: list[Any]) -> None:
        gradients = [each.grad for each in parameters if each.grad is not None]
        largest = max(map(tensors.largest, gradients), default=0)
        self._events.append({"clip": [float(limit), largest]})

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
        self._inference.stop()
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
                weights.hold(self._steps + 1, ERRORS[disturbance])
        self._not_reset.update(p for p in self._gradients if p in self._parameters)
        self._gradients.clear()
        self._updated.update(groups)
        if self._updates_by_hand or (self._steps and self._updated >= self._updated_in_first_step):
            self._end_step()

    def _disturbance(self, index: int) -> int | None:
        return _DISTURBANCES[index] if SETTINGS["disturbed"] and index < STEPS else None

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
                    tensors.disturb(frozen, ERRORS[following])
        # Only from the second step on does each end at the same place in the job's loop.
        if self._steps == 2:
            self._later = Later(self._weights, self._in_use)
        elif self._steps == STEPS and self._later:
            write("later", facts=self._later.after_steps())
            self._write_compared()
            self.epochs.finish()
        elif self._steps == _MAX_STEPS:
            end()

    def _write_compared(self) -> None:
        unseen = (p for each in self.optimizers for p in trainable(each) if p not in self._weights)
        write("compared", unseen=[self._parameters[p][1] for p in unseen if p in self._parameters])

    def job_ends(self) -> None:
        """Record what is left of a job that has ended by itself."""
        if self._updates_by_hand and self._gradients:
            self._look_for_update()
        self._inference.end_step()
        if self._steps and self._is_recording():
            self._write_compared()
        self.epochs.record()
