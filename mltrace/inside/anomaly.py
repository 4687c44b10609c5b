"""Record when the job turns autograd's anomaly detection on and off."""

from __future__ import annotations

import sys

from . import records
from .hooks import Call
from .lines import outwards, own_line

# A job may turn it on in every step. That is recorded each time the count has grown by this factor.
_RECORD_FACTOR = 1.2
# The compiler turns it on while it traces a backward pass.
_COMPILER = "/torch/_functorch/"


class _Switch:
    def __init__(self) -> None:
        self._is_on = self._is_recorded = False
        self._count = self._recorded_count = 0

    def __call__(self, _: Call) -> None:
        is_on = sys.modules["torch"].is_anomaly_enabled()
        if is_on == self._is_on:
            return
        stack = list(outwards(sys._getframe()))
        if any(_COMPILER in path for path, _ in stack):
            return
        self._is_on = is_on
        if is_on:
            self._count += 1
            self._is_recorded = self._count >= _RECORD_FACTOR * self._recorded_count
        if self._is_recorded:
            self._recorded_count = self._count
            records.write("anomaly", time=records.now(), is_on=is_on, line=own_line(stack))


switched = _Switch()
