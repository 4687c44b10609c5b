"""`fused_optimizer`: update all parameters in one kernel.

`fused` is set only during a step, so that the optimizer's checkpoint stays as it would have been.
"""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from typing import Any

from .. import hooks
from . import effects

_NAME = "fused_optimizer"


@dataclass
class _Known:
    place: effects.Place
    # The state and the number of groups that were examined. A checkpoint replaces the state.
    state: Any = None
    groups: int = 0
    is_fused: bool = False
    # Each group's own value of `fused`, while it is replaced.
    own: tuple[Any, ...] = ()


_optimizers: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


def _layout(tensor: Any) -> list[int]:
    """The stride of an axis of length 1 is arbitrary, as in the gradient of a 1x1 convolution."""
    return [stride for stride, length in zip(tensor.stride(), tensor.shape) if length > 1]


def _obstacle(torch: Any, optimizer: Any) -> str:
    groups = optimizer.param_groups
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        return f"torch has no fused form of {type(optimizer).__name__}"
    if any(group.get("fused") for group in groups):
        return "the script already uses it"
    if any(group.get("capturable") or group.get("differentiable") for group in groups):
        return "the optimizer is capturable or differentiable"
    devices = ("cuda",) if torch.__version__ < "2.4" else ("cuda", "cpu")
    for group, each in ((g, p) for g in groups for p in g["params"] if p.requires_grad):
        state = optimizer.state.get(each, {})
        alike = [t for t in (each.grad, *state.values()) if torch.is_tensor(t) and t.ndim]
        is_plain = type(each) in (torch.nn.Parameter, torch.Tensor) and each.is_floating_point()
        if not is_plain or each.device.type not in devices or any(t.is_sparse for t in alike):
            return "the fused kernels do not take these parameters"
        if any(_layout(tensor) != _layout(each) for tensor in alike):
            return "a parameter and its state have different layouts"
        if group.get("momentum") and state.get("momentum_buffer") is None:
            return "fused SGD needs a gradient for every parameter from the first step on"
    return ""


def _as_unfused(optimizer: Any, saved: dict[str, Any]) -> None:
    # A job may save because its step was interrupted.
    for group, own in zip(saved["param_groups"], _optimizers[optimizer].own):
        group["fused"] = own
    for key, state in saved["state"].items():
        if "step" in state:
            saved["state"][key] = {**state, "step": state["step"].cpu()}


def _is_examined(optimizer: Any, known: _Known) -> bool:
    return known.state is optimizer.state and known.groups == len(optimizer.param_groups)


def _before_step(optimizer: Any, *_: Any) -> None:
    known = None if hooks.dynamo.is_tracing() else _optimizers.get(optimizer)
    if known and known.is_fused and not known.own and _is_examined(optimizer, known):
        known.own = tuple(group.get("fused") for group in optimizer.param_groups)
        for group in optimizer.param_groups:
            group["fused"] = True


def _after_step(optimizer: Any, *_: Any) -> None:
    known = None if hooks.dynamo.is_tracing() else _optimizers.get(optimizer)
    subject = type(optimizer).__name__
    if known and known.own:
        for group, own in zip(optimizer.param_groups, known.own):
            group["fused"] = own
        known.own = ()
        effects.record(_NAME, known.place, subject)
    elif known and not _is_examined(optimizer, known):
        # Only a step shows the gradients and the state, so the first one is not fused.
        obstacle = _obstacle(sys.modules["torch"], optimizer)
        known.state, known.groups = optimizer.state, len(optimizer.param_groups)
        known.is_fused = effects.may_apply(_NAME, known.place, subject, obstacle)
        if known.is_fused:
            optimizer.register_state_dict_post_hook(_as_unfused, prepend=True)
            for parameter, state in optimizer.state.items():
                if "step" in state:
                    state["step"] = state["step"].to(parameter.device)


def _created(call: hooks.Call) -> None:
    _optimizers[call.args[0]] = _Known(effects.here())


def install(torch: Any) -> None:
    module = sys.modules["torch.optim.optimizer"]
    hooks.Part("speedups").wrap(torch.optim.Optimizer, "__init__", _created)
    module.register_optimizer_step_pre_hook(_before_step)
    module.register_optimizer_step_post_hook(_after_step)
    hooks.keep_from_dynamo(_before_step, _after_step)
