"""The things that a log reader can find in a line.

The line `step 10/50 | loss 0.86` gives one `Tick` (10 of 50 steps are done) and one `Reading`
(train/loss is 0.86 at step 10). Ticks are used to time the training, and readings become series.

A `time` is when the text arrived in the log. It is None for a log that mltrace did not record.
"""

from collections.abc import Mapping
from typing import NamedTuple

# The step of a value whose line names none. It gets the latest step that the log has shown.
NO_STEP = -1
LOSS = "train/loss"
# The prefix for the values of steps that a job does again after it went back to a checkpoint.
REPEATED = "repeated/"


class Reading(NamedTuple):
    """One value of a series, at its training step."""

    key: str
    value: float
    step: int
    time: float | None


class Tick(NamedTuple):
    """Evidence that `step` steps were complete at `time`."""

    # The name of the counter. A log can have several, such as a progress bar and printed lines.
    source: str
    step: int
    time: float | None
    # The line reports values of the step. A step 0 with values means that the job counts from 0.
    has_values: bool = False
    # The 50 of `10/50`, and the epoch, if the line gives them.
    total: int | None = None
    epoch: int | None = None
    # False if the program is known to count on through its epochs.
    may_restart: bool = True
    # True if the reader has already added up the epochs, so that `counters.py` has nothing to do.
    is_running_step: bool = False
    # This rises when the counter starts again or goes back. No time is measured across that.
    segment: int = 0


class Evaluation(NamedTuple):
    """Evidence that the job was evaluating at `time`, so the time around it is not training."""

    time: float | None


class ProfileLine(NamedTuple):
    """A line of the program's own profiling output, to be kept as it is."""

    text: str


Observation = Reading | Tick | Evaluation | ProfileLine


def readings(values: Mapping[str, float], step: int, time: float | None) -> list[Reading]:
    """Return a reading for each metric key in `values`."""
    return [Reading(key, value, step, time) for key, value in values.items()]
