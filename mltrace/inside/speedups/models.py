"""Pass the calls of each outermost module through the speed-ups.

This uses the attribute that `Module.compile` sets, which torch leaves out of copies and
checkpoints. The class gets a function in its place, which each module runs once, at its first call.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from .. import hooks, torch_internals
from ..models import layers_of, wrapped_by
from . import effects

torch: Any = sys.modules["torch"]
_CALL = torch_internals.COMPILED_CALL
_SHARDING_CLASSES = ("DataParallel", "FullyShardedDataParallel", "FSDP", "DeepSpeedEngine")
_units: list[type[Unit]] = []
_thread = threading.local()


class Unit:
    """A speed-up for one model. The job's call goes through each unit's `call` in turn."""

    name = ""
    needs_gpu = True

    def __init__(self, model: Model, inner: Callable[..., Any]) -> None:
        self.model, self.inner = model, inner

    def obstacle(self) -> str:
        """Return why it would have no effect, or nothing. This is asked at the first call."""
        return ""

    def apply(self) -> None:
        """Do what is needed only once."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)

    def record(self, obstacle: str = "") -> None:
        effects.record(self.name, self.model.place, self.model.name, obstacle)


def _only_passes_on(module: Any) -> bool:
    """Return whether the module within this one is the model."""
    kind = type(module).__name__
    # Under DDP, Lightning runs a whole `training_step` as its module's `forward`.
    if getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward":
        return True
    is_single = kind == "DataParallel" and len(module.device_ids) < 2
    return is_single or isinstance(module, torch.nn.parallel.DistributedDataParallel)


def _is_within_a_call() -> bool:
    """Return whether another model, a backward pass or the job's compiled code is running."""
    compiler = hooks.dynamo.set_eval_frame(None)
    is_inside = getattr(_thread, "is_inside", False) or torch_internals.is_in_backward_pass(torch)
    hooks.dynamo.set_eval_frame(compiler)
    return bool(is_inside or compiler)


class Model:
    def __init__(self, module: Any, compiled: Callable[..., Any] | None = None) -> None:
        self.module, self.compiled = module, compiled
        self._call: Callable[..., Any] | None = None

    def plain_call(self, *args: Any, **kwargs: Any) -> Any:
        return (self.compiled or self.module._call_impl)(*args, **kwargs)

    def _examine(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
        self.layers, self.place = layers_of(self.module), effects.here()
        self.name = type(wrapped_by(self.module)[-1]).__name__
        self.weights = [each for each in self.module.parameters() if each.is_floating_point()]
        self.device = self.weights[0].device if self.weights else torch.device("cpu")
        self.inputs = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
        is_sharded = type(self.module).__name__.startswith(_SHARDING_CLASSES)
        call: Callable[..., Any] = self.plain_call
        self.applied: list[str] = []
        for kind in _units:
            unit = kind(self, call)
            if is_sharded and kind.name not in ("tf32", "cudnn_benchmark", "gc"):
                obstacle = f"{type(self.module).__name__} spreads the model over several devices"
            elif kind.needs_gpu and self.device.type != "cuda":
                obstacle = "the model is not on a GPU"
            else:
                obstacle = unit.obstacle()
            if effects.may_apply(kind.name, self.place, self.name, obstacle):
                unit.apply()
                self.applied.append(kind.name)
                call = unit.call
        self.inputs = []
        return call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if hooks.dynamo.is_tracing() or _is_within_a_call() or _only_passes_on(self.module):
            return self.plain_call(*args, **kwargs)
        if torch_internals.is_tracing(torch):
            return self.plain_call(*args, **kwargs)
        _thread.is_inside = True
        try:
            self._call = self._call or self._examine(args, kwargs)
            return self._call(*args, **kwargs)
        finally:
            _thread.is_inside = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Be None in a copy of a module that has its own `__getstate__`."""
        return type(None), ()


def _adopt(module: Any, is_outermost: bool) -> None:
    is_model = is_outermost and next(module.parameters(), None) is not None
    is_loading = torch.utils.data.get_worker_info()
    vars(module)[_CALL] = Model(module) if is_model and not is_loading else None


class _FirstCall:
    """Stands in the class until a module has the attribute itself."""

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None or hooks.dynamo.is_tracing():
            return None
        _ADOPTING.run(_adopt, module, not _is_within_a_call())
        return vars(module).get(_CALL)


def _compiled_by_job(call: hooks.Call) -> None:
    module = call.args[0]
    vars(module)[_CALL] = Model(module, vars(module)[_CALL])


_ADOPTING = hooks.Part("speedups")


def install(units: Sequence[type[Unit]]) -> None:
    _units.extend(units)
    setattr(torch.nn.Module, _CALL, _FirstCall())
    hooks.Part("speedups").wrap(torch.nn.Module, "compile", _compiled_by_job)
    own = (_FirstCall.__get__, Model.__call__, Model.plain_call, _is_within_a_call, _only_passes_on)
    hooks.keep_from_dynamo(*own)
