"""The things that a log reader can find in a line.

The line `step 10/50 | loss 0.86 | lr 0.1` gives one `Tick` (10 of 50 steps are done) and one
`Readings` (train/loss is 0.86 and train/lr is 0.1 at step 10). Ticks are used to time the training,
and readings become series.

A `time` is when the text arrived in the log. It is None for a log that mltrace did not record.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

_Value = TypeVar("_Value")

# The step of a value whose line names none. It gets the latest step that the log has shown.
NO_STEP = -1
LOSS = "train/loss"
# The prefix for the values of steps that a job does again after it went back to a checkpoint.
REPEATED = "repeated/"
# The header of a CSV file that has a row for each value.
CSV_COLUMNS = ("key", "value", "step", "time")


# A log can have millions of these and of ticks. Classes with slots are faster than named tuples.
@dataclass(slots=True)
class Readings:
    """The values of one or more series at one training step, by their metric keys."""

    values: dict[str, float]
    step: int
    time: float | None

    def rows(self) -> list[tuple[str, float, int, float | None]]:
        """Return a row with the CSV_COLUMNS for each value."""
        return [(key, value, self.step, self.time) for key, value in self.values.items()]


@dataclass(slots=True)
class Tick:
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


Observation = Readings | Tick | Evaluation | ProfileLine


def readings(values: dict[str, float], step: int, time: float | None) -> list[Readings]:
    """Return the values as one observation, or as none if there are no values."""
    return [Readings(values, step, time)] if values else []


def first_values(pairs: Iterable[tuple[str, _Value]]) -> dict[str, _Value]:
    """Return the first value of each key, because a series has only one value at a step."""
    values: dict[str, _Value] = {}
    for key, value in pairs:
        values.setdefault(key, value)
    return values
