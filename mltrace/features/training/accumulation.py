"""The guesses about gradient accumulation, in which the optimizer steps once in several batches.

A log may then count batches as steps, and the batch size is not the number of samples in a step.
"""

import re
from collections.abc import Mapping, Sequence

from mltrace.formats.observer import Process

_FLAG = re.compile(r"grad(ient)?[-_]?acc|accum", re.IGNORECASE)
# A log that has more steps than the first of these in each of the optimizer's may count batches.
# One that has more than the second counts something that the optimizer has no part in.
_FEWEST_BATCHES, _MOST_BATCHES = 1.5, 1024


def flag_among(flags: Mapping[str, str]) -> str | None:
    """Return the name of a script's flag that turns accumulation on."""
    above_one = (name for name, value in flags.items() if value.isdecimal() and int(value) > 1)
    return next(filter(_FLAG.search, above_one), None)


def is_likely(logged_steps_per_step: float) -> bool:
    return logged_steps_per_step > _FEWEST_BATCHES


def is_ruled_out(processes: Sequence[Process], logged_steps: int) -> bool:
    """Return whether the log's steps cannot be the batches of steps that the observer counts."""
    counting = [p for p in processes if p.is_countable or not (p.steps or p.faults)]
    if logged_steps:
        # Where the observer had to guess what a step is, the log knows better.
        counting = [p for p in counting if p.has_optimizer or not p.identity.is_chosen]
    counts = [process.steps for process in counting if process.has_optimizer or process.steps]
    return logged_steps > (_MOST_BATCHES * (max(counts) + 1) if counts else 0)
