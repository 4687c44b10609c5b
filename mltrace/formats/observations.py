"""What the log readers find."""

from typing import NamedTuple

NUMBER = (
    r"[-+]?(?:(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,30})(?:\.\d{0,30})?|\.\d{1,30})"
    r"(?:[eE][-+]?\d{1,4})?"
)
VALUE = rf"{NUMBER}|[-+]?(?i:nan|inf)"
# Steps are stored as 64-bit integers.
MAX_STEP = 10**15
# For a value whose line names no step: it belongs to the latest one that the log has shown.
NO_STEP = -1


class Line(NamedTuple):
    """The text between two line ends or carriage returns. Times are None where unknown."""

    text: str
    first_byte: float | None
    last_byte: float | None
    # The offset in the log just past it.
    end: int = 0


class Reading(NamedTuple):
    """One value of a series, at its training step."""

    key: str
    value: float
    step: int
    time: float | None


class Tick(NamedTuple):
    """Evidence, from one source, that `step` steps were complete at `time`."""

    source: str
    step: int
    time: float | None
    # The line reports on the step, so even a step 0 has been taken.
    with_values: bool = False


class Evaluation(NamedTuple):
    """An evaluation ended: the time around it was not spent training."""

    time: float | None


class ProfileLine(NamedTuple):
    """A line of the program's own profile, to be kept verbatim."""

    text: str


Observation = Reading | Tick | Evaluation | ProfileLine


def to_number(text: str) -> float | None:
    """`1.5e3`, `37,515`, `nan` and `inf` are numbers; `1,5` is not."""
    head, *groups = text.partition(".")[0].split(",")
    if groups and (not 1 <= len(head.lstrip("+-")) <= 3 or any(len(g) != 3 for g in groups)):
        return None
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return None


def to_step(value: float | None) -> int | None:
    if value is None or not 0 <= value < MAX_STEP or value != int(value):
        return None
    return int(value)
