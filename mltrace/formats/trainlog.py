"""A training log as a stream: bytes in, observations out, the same however it is split."""

import re
from collections.abc import Callable, Iterable, Iterator

from mltrace.formats.failures import FailureReader
from mltrace.formats.lines import MAX_LINE_BYTES, LineSplitter
from mltrace.formats.observations import NO_STEP, Line, Observation, Reading, Tick
from mltrace.formats.patterns import PatternReader
from mltrace.formats.tagged import TaggedReader
from mltrace.formats.trainer import TrainerReader
from mltrace.record.model import Hints

MAX_SERIES = 500
_MARKERS = (*TrainerReader.MARKERS, *TaggedReader.MARKERS, *FailureReader.MARKERS)
_MARKER_BYTES = [marker.encode() for marker in _MARKERS]


def _any_of(markers: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


_FOR_TRAINER = _any_of(TrainerReader.MARKERS)
_FOR_TAGGED = _any_of(TaggedReader.MARKERS)
_FOR_FAILURES = _any_of(FailureReader.MARKERS)


class TrainLog:
    def __init__(self, hints: Hints, redact: Callable[[str], str] = str) -> None:
        self.trainer = TrainerReader(hints.steps, hints.log_steps)
        self.failures = FailureReader()
        self.last_line = ""
        self._tagged = TaggedReader(redact)
        self._patterns = PatternReader(hints.patterns)
        self._lines = LineSplitter()
        self._step: int | None = None
        self._last_steps: dict[str, int] = {}
        self._too_many_series = False

    @property
    def reported(self) -> dict[str, float]:
        """The program's own closing figures."""
        return self._tagged.reported | self.trainer.reported

    @property
    def step_sources(self) -> list[str]:
        """The sources of ticks that count training steps, the most trusted first."""
        bar = self.trainer.bar_source
        sources = [PatternReader.SOURCE, "train", bar, TrainerReader.SOURCE, "profile"]
        return [source for source in sources if source]

    @property
    def notes(self) -> list[str]:
        notes = [f"patterns.{name} matched no number." for name in sorted(self._patterns.unmatched)]
        if not (self._last_steps or self.reported or self._step is not None):
            notes.append(
                "Nothing in the log matched a known format, so there are no steps or losses. "
                "Describe its lines with patterns.NAME=REGEX."
            )
        if self._too_many_series:
            notes.append(
                f"The log has more than {MAX_SERIES} series; the later ones were not read."
            )
        return notes + self.trainer.notes

    def feed(self, data: bytes, time: float | None) -> Iterator[Observation]:
        for part in self._worth_reading(data):
            for line in self._lines.feed(part, time):
                yield from self._accept(self._read(line))

    def close(self) -> Iterator[Observation]:
        for line in self._lines.close():
            yield from self._accept(self._read(line))
        yield from self._accept(self.trainer.close())

    def _worth_reading(self, data: bytes) -> Iterator[bytes]:
        """Leave out the middle of a large piece if no reader could want any line of it."""
        head = data.find(b"\n") + 1
        yield data[:head]
        tail = data.rfind(b"\n", head, max(head, len(data) - 2 * MAX_LINE_BYTES)) + 1
        busy = self._patterns.patterns or self._tagged.in_report or self.failures.in_traceback
        skip = tail and not busy and all(data.find(m, head, tail) < 0 for m in _MARKER_BYTES)
        yield data[tail if skip and data[tail:].strip() else head :]

    def _read(self, line: Line) -> Iterator[Observation]:
        text = line.text
        if not text.isspace():
            self.last_line = text
        if self._patterns.patterns:
            yield from self._patterns.read(line)
        if _FOR_TRAINER.search(text):
            yield from self.trainer.read(line)
        if self._tagged.in_report or _FOR_TAGGED.search(text):
            yield from self._tagged.read(line)
        if self.failures.in_traceback or _FOR_FAILURES.search(text):
            self.failures.read(text)

    def _accept(self, observations: Iterable[Observation]) -> Iterator[Observation]:
        """Give steps to readings that lack one, and keep one value of a series for each step."""
        for seen in observations:
            if isinstance(seen, Tick) and seen.source in self.step_sources:
                if self._step is None or seen.step > self._step:
                    self._step = seen.step
                    self.failures.training_went_on()
            elif isinstance(seen, Reading):
                last = self._last_steps.get(seen.key)
                if last is None and len(self._last_steps) >= MAX_SERIES:
                    self._too_many_series = True
                    continue
                if seen.step == NO_STEP:
                    seen = seen._replace(step=(last or 0) + 1 if self._step is None else self._step)
                if last is not None and seen.step <= last:
                    continue  # Another rank's copy.
                self._last_steps[seen.key] = seen.step
            yield seen
