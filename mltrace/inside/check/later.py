"""Record what shows in no gradient of the first steps, but changes the rest of the training."""

from __future__ import annotations

import copy
import math
import time
import warnings
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from . import model, randomness, tensors
from .tensors import torch

# A schedule is followed for 2 to the power of this many steps, or else epochs, and for this long.
_STEP_OCTAVES, _EPOCH_OCTAVES, _MAX_FORECAST_S = 15, 10, 3.0
# It has ended once the learning rate is below this share of its peak.
_DECAYED = 0.01


def _parts(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "_schedulers", ()))


def _position(scheduler: Any) -> int:
    return int(
        getattr(scheduler, "last_epoch", 0) or max(map(_position, _parts(scheduler)), default=0)
    )


def _copy(scheduler: Any, optimizer: Any) -> Any:
    own = copy.copy(scheduler)
    own.optimizer, own._schedulers = optimizer, [_copy(p, optimizer) for p in _parts(scheduler)]
    return own


def _rates(optimizers: Any) -> list[float]:
    return [float(group.get("lr") or 0) for each in optimizers for group in each.param_groups]


def _forecast(paces: dict[Any, int]) -> list[float]:
    """Return the mean learning rate of the next step, the next two, the next four and so on.

    `paces` has each scheduler's calls in a step. A constant rate gives no means.
    """
    optimizers: dict[int, Any] = {}
    calls = []
    for scheduler, pace in paces.items():
        groups = [{**g, "lr": float(g.get("lr") or 0)} for g in scheduler.optimizer.param_groups]
        stand_in = SimpleNamespace(param_groups=groups, step=None)
        stand_in = optimizers.setdefault(id(scheduler.optimizer), stand_in)
        calls += [_copy(scheduler, stand_in).step] * (pace or 1)
    first = peak = max(_rates(optimizers.values()), default=0)
    deadline, means = time.monotonic() + _MAX_FORECAST_S, []
    for octave in range(_STEP_OCTAVES if any(paces.values()) else _EPOCH_OCTAVES):
        means.append(0.0)
        for _ in range(1 << octave):
            try:
                for call in calls:
                    call()
            except Exception:
                # It has reached its end, or wants a metric.
                return means
            rate = max(_rates(optimizers.values()), default=0)
            peak, means[-1] = max(peak, rate), means[-1] + rate / (1 << octave)
            if rate < _DECAYED * peak:
                return means
        if time.monotonic() > deadline:
            break
    return [] if all(math.isclose(mean, first) for mean in means) else means


class Later:
    """Follows the schedulers, the averages of the weights and the layers' modes from a step on."""

    def __init__(self, trained: Collection[Any], in_use: Collection[int]) -> None:
        self._step, self._trained = randomness.state.steps, trained
        modules = [(m, list(m._parameters.values())) for m in model.modules()]
        self._layers = [m for m, own in modules if any(p in trained for p in own) and m.training]
        schedulers = model.instances(torch.optim.lr_scheduler.LRScheduler)
        inner = [part for each in schedulers for part in _parts(each)]
        self._positions = {
            each: _position(each)
            for each in schedulers
            if each not in inner and hasattr(getattr(each, "optimizer", None), "param_groups")
        }
        # An average is a copy of the weights that no optimizer and no training step uses.
        shapes = {each.shape for each in trained}
        self._copies = {
            p: tensors.sketch(p)
            for p in {p for _, own in modules for p in own}
            if type(p) is torch.nn.Parameter and p.shape in shapes and not p.is_meta
            if p not in trained and not (id(p) in in_use and p.requires_grad)
        }

    def _momentums(self) -> list[float]:
        norms = (m for m in self._layers if vars(m).get("track_running_stats"))
        return sorted({float(vars(each).get("momentum") or 0) for each in norms})

    def after_steps(self) -> dict[str, Any]:
        steps = randomness.state.steps - self._step
        paces = {each: (_position(each) - was) // steps for each, was in self._positions.items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            schedule = _forecast(paces)
        copies = (p for p in self._copies if p not in self._trained)
        moves = (math.dist(self._copies[p][1:], tensors.sketch(p)[1:]) for p in copies)
        return {
            "schedule": schedule,
            "schedule_is_per_step": any(paces.values()),
            "average_moved": math.hypot(*moves),
            "momentums": self._momentums(),
        }

    def in_next_epoch(self, optimizers: Any) -> dict[str, Any]:
        mode_matters = bool(randomness.dropout_rates or self._momentums())
        return {
            "steps_in_first_epoch": randomness.state.steps,
            "next_rate": max(_rates(optimizers), default=0),
            "stays_in_eval": mode_matters and not any(layer.training for layer in self._layers),
        }
