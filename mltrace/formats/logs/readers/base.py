"""What all readers of a known log format have in common.

To add a format, write a subclass of `Reader` and add it to the list `_readers` in `job_log.py`:

    class AcmeReader(Reader):
        MARKERS = ("acme> ",)
        STEP_SOURCES = ("acme",)

        def read(self, line: Line) -> Iterator[Observation]:
            # acme> 10 0.86
            if match := re.match(r"acme> ([0-9]{1,15}) ([0-9]+[.][0-9]+)", line.text):
                step = int(match[1])
                yield Tick("acme", step, line.time, has_values=True)
                yield Readings({LOSS: float(match[2])}, step, line.time)

A reader need not handle colours, prefixes, other ranks' copies, epochs that restart the count, or
errors. `TrainLog` does that for all readers.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from mltrace.formats.logs.attempts import Attempts
from mltrace.formats.logs.fields import Redact
from mltrace.formats.logs.lines import Line
from mltrace.formats.logs.observations import Observation
from mltrace.record.model import Hints

SEVERAL_TRAININGS = "The log holds more than one training; only the first was read."


@dataclass(frozen=True)
class Context:
    """What the readers of one log share."""

    hints: Hints = field(default_factory=Hints)
    # Apply it to any text from the log that becomes part of a metric key.
    redact: Redact = str
    attempts: Attempts = field(default_factory=Attempts)


class Reader:
    # `read` gets only the lines that hold one of these strings. They must have no digits.
    MARKERS: tuple[str, ...] = ()
    # The sources of the reader's ticks that always count training steps.
    STEP_SOURCES: tuple[str, ...] = ()

    def __init__(self, context: Context) -> None:
        self.context = context
        # Set this while `read` needs the lines without a marker too. It makes reading slower.
        self.wants_every_line = False
        # The program's own closing figures, under keys that start with `reported/`.
        self.reported: dict[str, float] = {}
        # The number of samples in a step, if the log states it.
        self.global_batch: float | None = None
        self.ended = False
        self.notes: list[str] = []

    def read(self, line: Line) -> Iterable[Observation]:
        """Yield or return what the line shows."""
        raise NotImplementedError

    def close(self) -> Iterator[Observation]:
        """Yield what was held back until the end of the log."""
        yield from ()

    def recognised_line(self, observations: list[Observation]) -> bool:
        """Return whether the line just read was in this format, and needs no general reader."""
        return bool(observations)

    def end_training(self, line: Line) -> None:
        """Record that the line announces the successful end of the training."""
        self.ended = True
        self.context.attempts.finished(line.end)

    def add_note(self, text: str) -> None:
        """Tell the user something about the log, once."""
        if text not in self.notes:
            self.notes.append(text)
