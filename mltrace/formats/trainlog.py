"""A job's log as a stream: bytes in, observations out, the same however it is split."""

import re
from collections.abc import Callable, Iterable, Iterator

from mltrace.formats.attempts import Attempts
from mltrace.formats.failures import FailureReader
from mltrace.formats.frameworks import FrameworkReader
from mltrace.formats.lightning import LightningReader
from mltrace.formats.lines import LineSplitter, has_text
from mltrace.formats.markers import Markers
from mltrace.formats.observations import NO_STEP, Line, Observation, Reading, Tick
from mltrace.formats.patterns import PatternReader
from mltrace.formats.server import ServerReader
from mltrace.formats.tagged import TaggedReader
from mltrace.formats.trainer import TrainerReader
from mltrace.record.model import Hints

MAX_SERIES = 500
_TAIL_BYTES = 2048
_STRIDE_BYTES = 4096
_MARKERS = Markers(
    *(*TrainerReader.MARKERS, *TaggedReader.MARKERS, *FailureReader.MARKERS),
    *(*FrameworkReader.MARKERS, *LightningReader.MARKERS, *ServerReader.MARKERS),
)


def _any_of(markers: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


_FOR_TRAINER = _any_of(TrainerReader.MARKERS)
_FOR_TAGGED = _any_of(TaggedReader.MARKERS)
_FOR_FAILURES = _any_of(FailureReader.MARKERS)
_FOR_FRAMEWORKS = _any_of(FrameworkReader.MARKERS)
_FOR_LIGHTNING = _any_of(LightningReader.MARKERS)
_FOR_SERVER = _any_of(ServerReader.MARKERS)


class TrainLog:
    def __init__(self, hints: Hints, redact: Callable[[str], str] = str) -> None:
        self.attempts = Attempts()
        self.trainer = TrainerReader(hints.steps, hints.log_steps, self.attempts)
        self.failures = FailureReader()
        self.frameworks = FrameworkReader(redact, self.attempts)
        self.server = ServerReader(redact)
        self.last_line = ""
        self._lightning = LightningReader(redact, self.attempts)
        self._tagged = TaggedReader(redact, self.attempts)
        self._patterns = PatternReader(hints.patterns)
        self._lines = LineSplitter()
        self._step: int | None = None
        self._last_steps: dict[str, int] = {}
        self._too_many_series = False

    @property
    def reported(self) -> dict[str, float]:
        """The program's own closing figures."""
        ended = self.frameworks.ended or self._lightning.ended
        steps = {"reported/completed_steps": float(self._step)} if ended and self._step else {}
        return steps | self._tagged.reported | self.trainer.reported

    @property
    def step_sources(self) -> list[str]:
        """The sources of ticks that count training steps, the most trusted first."""
        bar = self.trainer.bar_source
        # To the Trainer's reader, Lightning's bars are one for each epoch.
        bars = [LightningReader.SOURCE] if self._lightning.recognised or not bar else [bar]
        lines = [FrameworkReader.SOURCE, FrameworkReader.NANOGPT]
        return [PatternReader.SOURCE, "train", *lines, *bars, TrainerReader.SOURCE, "profile"]

    @property
    def notes(self) -> list[str]:
        notes = [f"patterns.{name} matched no number." for name in sorted(self._patterns.unmatched)]
        if not (self._last_steps or self.reported or self._step is not None):
            notes.append(
                "Nothing in the log matched a known format, so there are no steps or losses. "
                "Describe its lines with patterns.NAME=REGEX."
            )
        return notes + self.remarks

    @property
    def remarks(self) -> list[str]:
        """The notes that hold whatever the job's settings were."""
        many = f"The log has more than {MAX_SERIES} series; the later ones were not read."
        readers = (*self.trainer.notes, *self._lightning.notes, *self.server.notes)
        return [*[many] * self._too_many_series, *readers]

    def feed(self, data: bytes, time: float | None) -> Iterator[Observation]:
        for part in self._worth_reading(data):
            for line in self._lines.feed(part, time):
                yield from self._accept(self._read(line))

    def close(self) -> Iterator[Observation]:
        for line in self._lines.close():
            yield from self._accept(self._read(line))
        self.attempts.close()
        yield from self._accept(self.trainer.close())
        yield from self._accept(self._lightning.close())

    def _worth_reading(self, data: bytes) -> Iterator[bytes]:
        """In the middle of a large piece, leave out the lines that no reader could want."""
        at = data.find(b"\n") + 1
        yield data[:at]
        tail = data.rfind(b"\n", at, max(at, len(data) - _TAIL_BYTES)) + 1
        # The tail is read whatever it holds, for the sake of `last_line`.
        if tail and has_text(data[tail : data.rfind(b"\n")]):
            for start, end in [*_MARKERS.lines(data, at, tail), (tail, tail)]:
                while at < start and self._wants_every_line:
                    stop = data.find(b"\n", min(at + _STRIDE_BYTES, start - 1)) + 1
                    yield data[at:stop]
                    at = stop
                self._lines.offset += start - at
                yield data[start:end]
                at = end
        yield data[at:]

    @property
    def _wants_every_line(self) -> bool:
        inside = self._tagged.in_report or self.failures.in_traceback
        return inside or self._lightning.recognised or bool(self._patterns.patterns)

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
        if _FOR_FRAMEWORKS.search(text):
            yield from self.frameworks.read(line)
        if self._lightning.recognised or _FOR_LIGHTNING.search(text):
            yield from self._lightning.read(line)
        if _FOR_SERVER.search(text):
            yield from self.server.read(line)
        suspect = self.failures.in_traceback or _FOR_FAILURES.search(text)
        if suspect and (end := self.failures.read(text.rstrip())) is not None:
            self.attempts.failed(end, line.end)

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
