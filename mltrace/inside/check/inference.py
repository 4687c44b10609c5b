"""Record the outputs of the job's models, until it turns out to train."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import tensors
from .model import BF16, ERRORS
from .output import STEPS, write
from .tensors import Weights, torch

_MAX_CALLS = 64


class Inference:
    """A step ends when one of its modules is called again."""

    def __init__(self, context: Callable[[], dict[str, Any]]) -> None:
        self.is_on = True
        self.called: list[Any] = []
        self._context = context
        self._steps = 0
        self._calls: list[dict[str, Any]] = []
        self._undisturbed: dict[Any, Weights] = {}

    def disturb(self, parameters: list[Any]) -> None:
        """Give the weights a rounding error until `add` is called."""
        for each in filter(torch.is_floating_point, parameters):
            self._undisturbed[each] = self._undisturbed.get(each) or Weights(each)
            tensors.disturb(each, ERRORS[BF16])

    def add(self, call: dict[str, Any], outputs: list[Any], mask: Any, weights: list[Any]) -> None:
        sketches = [[each.numel(), tensors.output_sketch(each, mask)] for each in outputs]
        self._calls.append({**call, "outputs": sketches})
        for each in filter(self._undisturbed.__contains__, weights):
            self._undisturbed[each].hold(0, 0.0)

    def end_step(self) -> None:
        if self.is_on and self._calls:
            self._steps += 1
            events, disturbance = self._calls[-_MAX_CALLS:], BF16 if self._undisturbed else None
            write("outputs", events=events, disturbance=disturbance, **self._context())
            self.called, self._calls = [], []
        if self._steps == STEPS:
            self.stop()

    def stop(self) -> None:
        self.is_on = False
        self._undisturbed.clear()
