"""The speed-ups that act on a model, or that begin with its first call."""

from __future__ import annotations

import gc
import math
from typing import Any

from .. import torch_internals
from .graphs import CudaGraphs
from .models import Model, Unit, torch

_ALREADY = "the script already uses it"
_AMPERE = 8
# cuDNN's autotuner runs again for each new shape.
_MAX_SHAPES = 8
# A training that is given its loss seldom reads its logits. So an output with this many values is
# not cast back to fp32 then, which would cost GPT-2 6% of a step.
_LOGITS_VALUES = 1 << 26
# Python itself freezes a few hundred objects.
_FROZEN_BY_JOB, _GC_THRESHOLD = 10_000, 20_000


def _precision_obstacle(model: Model) -> str:
    if torch_internals.is_autocast_on(torch, model.device.type):
        return "the script already uses autocast"
    if not any(each.dtype == torch.float32 for each in model.weights):
        return "the model's weights are not in fp32"
    if model.device.type == "cuda" and torch.cuda.get_device_capability(model.device)[0] < _AMPERE:
        return "the GPU is older than Ampere"
    return ""


def _has_convolutions(model: Model) -> bool:
    return any(isinstance(layer, torch.nn.modules.conv._ConvNd) for layer in model.layers)


def _mapped(change: Any, values: Any) -> Any:
    """Change each tensor. What holds them is rebuilt only if one has changed."""
    tree = torch_internals.pytree()
    leaves, structure = tree.tree_flatten(values)
    changed = [change(each) if isinstance(each, torch.Tensor) else each for each in leaves]
    is_same = all(new is old for new, old in zip(changed, leaves))
    return values if is_same else tree.tree_unflatten(changed, structure)


class _Switch(Unit):
    """A setting of the whole process, which the first model turns on."""

    is_ours = False

    def is_on(self) -> bool:
        raise NotImplementedError

    def obstacle(self) -> str:
        return _ALREADY if self.is_on() and not self.is_ours else ""

    def apply(self) -> None:
        if not self.is_ours:
            self.record()
        type(self).is_ours = True


class Tf32(_Switch):
    name = "tf32"

    def is_on(self) -> bool:
        matmul = torch.backends.cuda.matmul
        is_new = hasattr(matmul, "fp32_precision")
        return bool(matmul.fp32_precision == "tf32" if is_new else matmul.allow_tf32)

    def obstacle(self) -> str:
        if Bf16.name in self.model.applied:
            return "bf16 takes its place"
        if not any(each.ndim == 2 for each in self.model.weights):
            return "the model has no matrix of weights, and convolutions use TF32 by default"
        return super().obstacle() or _precision_obstacle(self.model)

    def apply(self) -> None:
        super().apply()
        torch.backends.cuda.matmul.allow_tf32 = True


class CudnnBenchmark(_Switch):
    name = "cudnn_benchmark"

    def is_on(self) -> bool:
        return bool(torch.backends.cudnn.benchmark)

    def obstacle(self) -> str:
        if not _has_convolutions(self.model):
            return "the model has no convolution"
        if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
            return "the script asks for deterministic kernels"
        return super().obstacle()

    def apply(self) -> None:
        super().apply()
        self._shapes: set[tuple[Any, ...]] = set()
        torch.backends.cudnn.benchmark = True

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if len(self._shapes) <= _MAX_SHAPES:
            self._shapes.add(tuple(getattr(v, "shape", ()) for v in (*args, *kwargs.values())))
            if len(self._shapes) > _MAX_SHAPES:
                torch.backends.cudnn.benchmark = False
                self.record("the inputs' shapes vary, so it was turned off again")
        return self.inner(*args, **kwargs)


class Gc(_Switch):
    name, needs_gpu = "gc", False

    def is_on(self) -> bool:
        return not gc.isenabled() or gc.get_freeze_count() > _FROZEN_BY_JOB

    def apply(self) -> None:
        if not self.is_ours:
            gc.collect()
            gc.freeze()
            gc.set_threshold(max(_GC_THRESHOLD, gc.get_threshold()[0]))
        super().apply()


class Bf16(Unit):
    name, needs_gpu = "bf16", False
    _is_first, _is_on = True, True

    def obstacle(self) -> str:
        # Accelerate, and so the Trainer, puts its autocast within the model's `forward`.
        if "_original_forward" in vars(self.model.module):
            return "the script already uses autocast"
        return _precision_obstacle(self.model)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        device = self.model.device.type
        if not self._is_on or torch_internals.is_autocast_on(torch, device):
            return self.inner(*args, **kwargs)
        with torch.autocast(device, torch.bfloat16):
            result = (self._first_call if self._is_first else self.inner)(*args, **kwargs)
        halves = (torch.bfloat16, torch.float16) if self._is_on else ()
        has_loss = isinstance(result, dict) and getattr(result.get("loss"), "requires_grad", False)
        most = _LOGITS_VALUES if has_loss else math.inf
        return _mapped(lambda x: x.float() if x.dtype in halves and x.numel() < most else x, result)

    def _first_call(self, *args: Any, **kwargs: Any) -> Any:
        """Step aside if the model turns autocast on by itself."""
        enter, self._is_first = torch.autocast.__enter__, False

        def entered(context: Any) -> Any:
            self._is_on &= not getattr(context, "_enabled", False)
            return enter(context)

        # Compiled code enters the caller's autocast again.
        torch.autocast.__enter__ = enter if _is_compiled(self.model) else entered
        try:
            result = self.inner(*args, **kwargs)
        finally:
            torch.autocast.__enter__ = enter
        self.record("" if self._is_on else "the model already uses autocast")
        return result


def _is_image(tensor: Any) -> bool:
    is_dense = tensor.ndim == 4 and tensor.layout == torch.strided and tensor.is_floating_point()
    return is_dense and not tensor.is_contiguous(memory_format=torch.channels_last)


class ChannelsLast(Unit):
    """Convolutions follow their input's layout. The weights keep theirs, and so do checkpoints."""

    name, needs_gpu = "channels_last", False

    def obstacle(self) -> str:
        if not _has_convolutions(self.model):
            return "the model has no convolution"
        if any(each.ndim == 4 and not each.is_contiguous() for each in self.model.weights):
            return _ALREADY
        if not any(map(_is_image, self.model.inputs)):
            return "the model gets no images whose layout would change"
        return ""

    def apply(self) -> None:
        self.record()

    def call(self, *args: Any, **kwargs: Any) -> Any:
        def converted(each: Any) -> Any:
            is_image = torch.is_tensor(each) and _is_image(each)
            return each.contiguous(memory_format=torch.channels_last) if is_image else each

        result = self.inner(*map(converted, args), **{k: converted(v) for k, v in kwargs.items()})
        return _mapped(lambda each: each.contiguous() if each.ndim == 4 else each, result)


def _is_compiled(model: Model) -> bool:
    """Return whether the job has compiled the model, or a part of it."""
    for layer in model.layers:
        own = getattr(vars(layer).get(torch_internals.COMPILED_CALL), "compiled", None)
        if own or "_orig_mod" in layer._modules or torch_internals.is_compiled(layer.forward):
            return True
    return False


class Compile(Unit):
    name, needs_gpu = "compile", False
    _calls = 0

    def obstacle(self) -> str:
        if isinstance(self.model.module, torch.jit.ScriptModule):
            return "the model is in TorchScript"
        return _ALREADY if _is_compiled(self.model) else ""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        # What a model sets up in its first call would make it compile twice.
        self._calls += 1
        if self._calls == 2:
            self.inner = torch.compile(self.model.module).forward
        result = self.inner(*args, **kwargs)
        if self._calls == 2:
            self.record("" if torch_internals.compiled_graphs() else "torch.compile made no graph")
        return result


# A call passes through the last of these first.
UNITS = (Compile, Bf16, ChannelsLast, CudaGraphs, CudnnBenchmark, Tf32, Gc)
