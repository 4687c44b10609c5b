"""A job's log as a stream: bytes in, observations out, the same however it is split."""

import re
from collections.abc import Callable, Iterable, Iterator

from mltrace.formats.logs.attempts import Attempts
from mltrace.formats.logs.counters import StepCounters
from mltrace.formats.logs.failures import FailureReader
from mltrace.formats.logs.lines import LineSplitter, has_text
from mltrace.formats.logs.markers import Markers
from mltrace.formats.logs.observations import LOSS, NO_STEP, Line, Observation, Reading, Tick
from mltrace.formats.logs.prefixes import Prefixes
from mltrace.formats.logs.readers import bars
from mltrace.formats.logs.readers.bars import BarReader, Frame
from mltrace.formats.logs.readers.frameworks import FrameworkReader
from mltrace.formats.logs.readers.lightning import LightningReader
from mltrace.formats.logs.readers.patterns import PatternReader
from mltrace.formats.logs.readers.server import ServerReader
from mltrace.formats.logs.readers.step_lines import StepLineReader
from mltrace.formats.logs.readers.tagged import TaggedReader
from mltrace.formats.logs.readers.trainer import TrainerReader
from mltrace.record.model import Hints

MAX_SERIES = 500
_TAIL_BYTES = 2048
_STRIDE_BYTES = 4096
_ALL_MARKERS = {
    *(*TrainerReader.MARKERS, *TaggedReader.MARKERS, *FailureReader.MARKERS),
    *(*FrameworkReader.MARKERS, *LightningReader.MARKERS, *ServerReader.MARKERS),
    *(*StepLineReader.MARKERS, *BarReader.MARKERS),
}
_MARKERS = Markers(*_ALL_MARKERS)


def _any_of(markers: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(markers))))


_FOR_ANY = _any_of(_ALL_MARKERS)
_FOR_TRAINER = _any_of(TrainerReader.MARKERS)
_FOR_TAGGED = _any_of(TaggedReader.MARKERS)
_FOR_FAILURES = _any_of(FailureReader.MARKERS)
_FOR_FRAMEWORKS = _any_of(FrameworkReader.MARKERS)
_FOR_LIGHTNING = _any_of(LightningReader.MARKERS)
_FOR_SERVER = _any_of(ServerReader.MARKERS)
_FOR_STEP_LINES = _any_of(StepLineReader.MARKERS)
# The counters of these sources never start again with an epoch.
_GLOBAL_COUNTERS = (FrameworkReader.SOURCE, FrameworkReader.NANOGPT)


class TrainLog:
    def __init__(self, hints: Hints, redact: Callable[[str], str] = str) -> None:
        self.attempts = Attempts()
        self.trainer = TrainerReader(hints.steps, hints.log_steps, self.attempts)
        self.failures = FailureReader()
        self.frameworks = FrameworkReader(redact, self.attempts)
        self.lightning = LightningReader(redact, self.attempts)
        self.bars = BarReader(hints.steps, redact)
        self.server = ServerReader(redact)
        self.counters = StepCounters(_GLOBAL_COUNTERS)
        self.last_line = ""
        self._tagged = TaggedReader(redact, self.attempts)
        self._patterns = PatternReader(hints.patterns)
        self._step_lines = StepLineReader(redact, self.attempts)
        self._lines = LineSplitter()
        self._prefixes = Prefixes()
        # The general readers give way to one that knows the program's format.
        self._format_is_known = False
        self._step: int | None = None
        self._last_steps: dict[str, int] = {}
        self._printed_steps: dict[str, int] = {}
        self._too_many_series = False

    @property
    def reported(self) -> dict[str, float]:
        """The program's own closing figures."""
        ended = self.frameworks.ended or self.lightning.ended
        steps = {"reported/completed_steps": float(self._step)} if ended and self._step else {}
        return steps | self._tagged.reported | self.trainer.reported

    @property
    def bar_source(self) -> str | None:
        """The source of the progress bar that counts training steps."""
        if self.lightning.recognised:
            return LightningReader.SOURCE
        # A bar that only its title speaks for may count batches where the lines count steps.
        has_lines = self._format_is_known or self._step_lines.source
        own = self.bars.source if self.bars.is_named or not has_lines else None
        return self.trainer.bar_source or own

    @property
    def step_sources(self) -> list[str]:
        """The sources of ticks that count training steps, the most trusted first."""
        general = None if self._format_is_known else self._step_lines.source
        known = (PatternReader.SOURCE, "train", FrameworkReader.SOURCE, FrameworkReader.NANOGPT)
        return [*filter(None, (*known, general, self.bar_source, TrainerReader.SOURCE, "profile"))]

    @property
    def notes(self) -> list[str]:
        notes = [f"patterns.{name} matched no number." for name in sorted(self._patterns.unmatched)]
        if not (self._last_steps or self.reported or self._step is not None):
            note = (
                "Nothing in the log matched a known format, so there are no steps or losses. "
                "Describe its lines with patterns.NAME=REGEX."
            )
            if length := self.bars.other_length:
                note += f" If its progress bar of length {length} counts steps, set steps={length}."
            notes.append(note)
        return notes + self.remarks

    @property
    def remarks(self) -> list[str]:
        """The notes that hold whatever the job's settings were."""
        many = f"The log has more than {MAX_SERIES} series; the later ones were not read."
        readers = (*self.trainer.notes, *self.lightning.notes, *self.server.notes)
        return [*[many] * self._too_many_series, *readers, *self.counters.notes(self.step_sources)]

    def feed(self, data: bytes, time: float | None) -> Iterator[Observation]:
        for part in self._worth_reading(data):
            for line in self._lines.feed(part, time):
                yield from self._accept(self._read(line))

    def close(self) -> Iterator[Observation]:
        for line in self._lines.close():
            yield from self._accept(self._read(line))
        self.attempts.close()
        yield from self._accept(self._final_bar_values())
        yield from self._accept(self.counters.close())
        yield from self._accept(self.trainer.close())
        yield from self._accept(self.lightning.close())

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
        inside = self._tagged.in_report or self.failures.wants_every_line
        return inside or self.lightning.recognised or bool(self._patterns.patterns)

    def _read(self, raw: Line) -> Iterator[Observation]:
        if not raw.text.isspace():
            self.last_line = raw.text
        if not (self._wants_every_line or _FOR_ANY.search(raw.text)):
            return
        text, writer, rank = self._prefixes.strip(raw.text)
        line = Line(text, raw.first_byte, raw.last_byte, raw.end, writer, rank)
        frames = bars.frames(text)
        if frames and frames[0].n != frames[0].total:
            yield from self._final_bar_values()
        had_ended, losses = self._has_ended, self.trainer.training_logs
        went_on = False
        for observations in self._read_training(raw, line, frames):
            went_on |= self._shows_new_step(observations)
            yield from self.counters.count(observations, writer)
        if _FOR_SERVER.search(raw.text):
            yield from self.server.read(raw)
        if self._has_ended and not had_ended:
            self.failures.training_ended()
        elif went_on or self.trainer.training_logs > losses:
            self.failures.training_went_on()
        if self.failures.wants_every_line or _FOR_FAILURES.search(text):
            self._read_failure(line, frames)

    def _read_failure(self, line: Line, frames: list[Frame]) -> None:
        appended = self._prefixes.strip_appended(line.text, frames[-1].end if frames else 0)
        if appended and appended.writer:
            line = line._replace(**appended._asdict())
        elif appended:
            line = line._replace(text=appended.text)
        end = self.failures.read(line)
        if end is not None:
            self.attempts.failed(end, line.end)

    def _read_training(
        self, raw: Line, line: Line, frames: list[Frame]
    ) -> Iterator[list[Observation]]:
        """Yield what each reader finds in the line."""
        text, logs = line.text, self.trainer.logs
        known: list[list[Observation]] = []
        if self._patterns.patterns:
            known.append(list(self._patterns.read(raw)))
        if self._tagged.in_report or _FOR_TAGGED.search(text):
            known.append(list(self._tagged.read(line)))
        if _FOR_FRAMEWORKS.search(text):
            known.append(list(self.frameworks.read(line)))
        if self.lightning.recognised or _FOR_LIGHTNING.search(text):
            known.append(list(self.lightning.read(line)))
        is_taken = any(known)
        if _FOR_TRAINER.search(text):
            known.append(list(self.trainer.read(line, frames)))
        yield from known
        if not self._format_is_known:
            keys = (seen.key for some in known for seen in some if isinstance(seen, Reading))
            self._format_is_known = LOSS in keys or self.trainer.training_logs > 0
        if not (self.lightning.recognised or self.trainer.bar_is_certain):
            for frame in frames:
                with_values = not (self._format_is_known or self._step_lines.source)
                yield list(self.bars.read(frame, line, with_values))
        is_taken = is_taken or self._format_is_known or self.trainer.logs > logs
        rest = text[frames[-1].end :] if frames else text
        if not is_taken and _FOR_STEP_LINES.search(rest):
            yield list(self._step_lines.read(line._replace(text=rest)))

    def _final_bar_values(self) -> Iterator[Observation]:
        return self.counters.count(*self.bars.take_final_values())

    @property
    def _has_ended(self) -> bool:
        return bool(self.trainer.reported or self.frameworks.ended or self.lightning.ended)

    def _shows_new_step(self, observations: list[Observation]) -> bool:
        found = False
        for seen in observations:
            if isinstance(seen, Tick) and seen.source in self.step_sources:
                found |= self._printed_steps.get(seen.source) != seen.step
                self._printed_steps[seen.source] = seen.step
        return found

    def _accept(self, observations: Iterable[Observation]) -> Iterator[Observation]:
        """Give steps to readings that lack one, and keep one value of a series for each step."""
        for seen in observations:
            if isinstance(seen, Tick):
                is_later = self._step is None or seen.step > self._step
                if is_later and seen.source in self.step_sources:
                    self._step = seen.step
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
