"""Work out the steps of Trainer logs that no progress bar places, from their epochs.

Epochs are printed rounded, so every quantity here is a range. A log gets a step only where the
ranges leave exactly one.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple


class Range(NamedTuple):
    low: float
    high: float

    def integers(self) -> range:
        if not math.isfinite(self.high):
            return range(0)
        return range(math.ceil(self.low - 1e-6), math.floor(self.high + 1e-6) + 1)


def printed_range(value: float, quoted: bool, decimals: int) -> Range:
    """What a printed value may have been.

    transformers 5 quotes values and keeps four significant digits. Version 4 rounds to `decimals`
    places, or in its last releases not at all.
    """
    if quoted:
        error = 0.5 * 10.0 ** (math.floor(math.log10(value)) - 3) if value > 0 else 0.0
    else:
        error = 0.5 * 10.0**-decimals if round(value, decimals) == value else 1e-9 * value
    return Range(max(value - error, 0.0), value + error)


def steps_per_epoch(anchors: Sequence[tuple[Range, Range]]) -> Range | None:
    """From (step, epoch) pairs. None if there are none, or if they disagree."""
    usable = [(step, epoch) for step, epoch in anchors if epoch.high > 0]
    if not usable:
        return None
    low = max(step.low / epoch.high for step, epoch in usable)
    high = min(step.high / epoch.low if epoch.low else math.inf for step, epoch in usable)
    return Range(low, high) if low <= high * (1 + 1e-9) else None


def step_at(epoch: Range, per_epoch: Range) -> int | None:
    steps = Range(epoch.low * per_epoch.low, epoch.high * per_epoch.high).integers()
    return steps[0] if steps and not steps[1:] else None


def starts_at_zero(epochs: Sequence[Range]) -> bool:
    """Whether the first log comes no later than the gap to the second: the run was not resumed."""
    return len(epochs) > 1 and 2 * epochs[0].low <= epochs[1].high * 1.05


def regular_steps(
    epochs: Sequence[Range], per_epoch: Range | None, log_steps: int | None
) -> list[int] | None:
    """The steps of logs written every N steps, with or without an extra one at step 1.

    N comes from the epochs if they settle it, else from `log_steps` if they allow that.
    """
    if per_epoch is None and len(epochs) < 2:
        return None
    # The slack is for epochs that end in a short step, which puts the later ones slightly off.
    for slack, extra in itertools.product((0, 0.1), (0, 1)):
        regular = epochs[extra:]
        # How many logs an epoch has: this fails unless they are evenly spaced from step 0.
        counts = (Range(k - slack, k + slack) for k in itertools.count(1))
        logs = steps_per_epoch(list(zip(counts, regular, strict=False)))
        if logs is None or (extra and epochs[0].high > regular[0].low):
            continue
        interval = log_steps
        if per_epoch and logs.low:
            fitting = Range(max(per_epoch.low / logs.high, 1), per_epoch.high / logs.low)
            if len(fitting.integers()[:2]) == 1:
                interval = fitting.integers()[0]
            elif log_steps is None or not fitting.low <= log_steps <= fitting.high:
                continue
        if interval and not (extra and epochs[0].low * logs.low * interval > 1 + 1e-6):
            return [1] * extra + [k * interval for k in range(1, len(regular) + 1)]
    return None
