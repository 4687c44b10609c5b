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
LOSS = "train/loss"
_REPEATED = "repeated/"


class Line(NamedTuple):
    """The text between two line ends or carriage returns. Times are None where unknown."""

    text: str
    first_byte: float | None
    last_byte: float | None
    # The offset in the log just past it.
    end: int = 0
    # The process that wrote it and that process's rank, where a prefix names them.
    writer: str = ""
    rank: int | None = None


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
    # The 50 of `10/50`, and the epoch, where the line gives them.
    total: int | None = None
    epoch: int | None = None
    # It rises when the counter starts again or goes back. No time is measured across that.
    segment: int = 0
    # False where the reader has already made it a running step.
    printed: bool = True


class Evaluation(NamedTuple):
    """An evaluation ended: the time around it was not spent training."""

    time: float | None


class ProfileLine(NamedTuple):
    """A line of the program's own profile, to be kept verbatim."""

    text: str


Observation = Reading | Tick | Evaluation | ProfileLine


def repeated_key(key: str) -> str:
    """Return the key for a value of a step that is done again: `repeated/train/loss`."""
    return _REPEATED + key


def original_key(key: str) -> str:
    return key.removeprefix(_REPEATED)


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
