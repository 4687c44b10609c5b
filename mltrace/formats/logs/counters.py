"""Turn the step counter that a job prints into a running step, in segments.

A counter that starts again with each epoch is added up. One that goes back, as after a loss spike,
keeps its numbers. Either begins a new segment. A lower number can also be a late copy from another
rank, so its report is held back until the next reports show which it was.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from mltrace.formats.logs.observations import (
    MAX_STEP,
    NO_STEP,
    Observation,
    Reading,
    Tick,
    repeated_key,
)

# This many different earlier steps, with no new step between them, are no late copies.
_CONFIRMING_STEPS = 3
_MAX_HELD = 10_000
_MAX_COUNTERS = 10_000


class Report(NamedTuple):
    """One line's step, and its values at that step."""

    tick: Tick
    readings: list[Reading]

    @property
    def position(self) -> tuple[int, int]:
        return self.tick.epoch or 0, self.tick.step


class StepCounter:
    """Follows one counter of one process, or of all processes that the log does not tell apart."""

    def __init__(self, may_restart: bool) -> None:
        self._may_restart = may_restart
        self._last: Report | None = None
        self._held: list[Report] = []
        self._held_positions: set[tuple[int, int]] = set()
        self._has_copies = False
        # The last two gaps between reports, in steps.
        self._gaps = (0, 0)
        self._has_risen = False
        self._starts_at_zero = False
        # A step 0 without values or a total may announce the start, or report the first step.
        self._zero_is_unclear = False
        self._segment = 0
        # What is added to a printed step: now, and in each numbered epoch.
        self._offset = 0
        self._epoch_offsets: dict[int | None, int] = {}
        # After going back, the steps up to this one are being done again.
        self._redoing_until = -1
        # True once an epoch's length had to be taken from its last report.
        self.guessed_length = False
        self.restarted = False
        self.went_back: tuple[int, int] | None = None

    @property
    def has_no_total(self) -> bool:
        # Starting again and going back, without epochs, is also how buffered ranks take turns.
        takes_turns = bool(self.went_back) and len(self._epoch_offsets) <= 1
        return self.restarted and (takes_turns or self._zero_is_unclear)

    def add(self, report: Report) -> Iterator[Observation]:
        last = self._last
        if last is None:
            first = report.tick
            self._starts_at_zero = first.step == 0 and first.with_values
            self._zero_is_unclear = not (first.step or first.with_values or first.total)
            self._gaps = (first.step or 1, 0)
            yield from self._accept(report)
        elif report.position > last.position:
            yield from self._release_copies()
            yield from self._advance(last.tick, report)
        elif report.position == last.position and not self._held:
            self._has_copies = True
            yield from self._placed(report)
        else:
            self._held.append(report)
            self._held_positions.add(report.position)
            if self._has_gone_back(last, report):
                yield from self._go_back(last)
            elif len(self._held) >= _MAX_HELD:
                yield from self._release_copies()

    def close(self) -> Iterator[Observation]:
        while self._held and self._last and not self._has_copies:
            yield from self._go_back(self._last)
        yield from self._release_copies()

    def running_step(self, step: int) -> int:
        """Return the running step for a line that does not advance the counter, as of a score."""
        is_near = self._last and abs(step - self._last.tick.step) <= max(self._gaps)
        return step + self._offset if is_near else step

    def _has_gone_back(self, last: Report, report: Report) -> bool:
        if report.tick.step == 0 and last.tick.step == last.tick.total:
            return True
        if report.position == last.position:
            return not self._has_copies
        return len(self._held_positions - {last.position}) >= _CONFIRMING_STEPS

    def _advance(self, last: Tick, report: Report) -> Iterator[Observation]:
        gap = report.tick.step - last.step
        if gap > 0:
            self._gaps = (gap, self._gaps[0] if self._has_risen else gap)
            self._has_risen = True
        elif gap < 0 or not self._has_risen:
            # Only the epoch has risen. An equal step is a new epoch's if each has one report.
            self._restart(last)
        yield from self._accept(report)

    def _go_back(self, last: Report) -> Iterator[Observation]:
        first, *later = self._held
        self._held, self._held_positions = [], set()
        if self._may_restart and first.tick.step <= max(self._gaps):
            self._restart(last.tick)
        else:
            before = last.tick.step + self._offset
            self._redoing_until = max(self._redoing_until, before)
            self._offset = self._epoch_offsets.get(first.tick.epoch, self._offset)
            self._segment += 1
            self.went_back = before, first.tick.step + self._offset
        yield from self._accept(first)
        for report in later:
            # Another rank's copy of the old last step can come after the first new one.
            if report.position != last.position or report is later[-1]:
                yield from self.add(report)

    def _restart(self, last: Tick) -> None:
        length = last.step + self._starts_at_zero
        if last.total and last.total - last.step <= 2 * max(self._gaps):
            length = max(length, last.total)
        elif max(self._gaps) > 1:
            self.guessed_length = True
        self._offset += length
        self._segment += 1
        self.restarted = True

    def _accept(self, report: Report) -> Iterator[Observation]:
        self._last = report
        self._epoch_offsets[report.tick.epoch] = self._offset
        return self._placed(report)

    def _release_copies(self) -> Iterator[Observation]:
        held, self._held, self._held_positions = self._held, [], set()
        self._has_copies |= bool(held)
        for report in held:
            yield from self._placed(report)

    def _placed(self, report: Report) -> Iterator[Observation]:
        offset = self._epoch_offsets.get(report.tick.epoch, self._offset)
        step = min(report.tick.step + offset, MAX_STEP)
        if not (offset or self._segment):
            return iter((report.tick, *report.readings))
        readings = [reading._replace(step=step) for reading in report.readings]
        if step <= self._redoing_until:
            readings = [reading._replace(key=repeated_key(reading.key)) for reading in readings]
        total = report.tick.total and report.tick.total + offset
        return iter(
            (report.tick._replace(step=step, total=total, segment=self._segment), *readings)
        )


class StepCounters:
    """Keeps a counter for each source of steps and each process."""

    def __init__(self, global_sources: Collection[str]) -> None:
        self._global_sources = global_sources
        self._counters: dict[tuple[str, str], StepCounter] = {}
        self._latest: StepCounter | None = None

    def count(self, observations: list[Observation], writer: str) -> Iterator[Observation]:
        """Renumber what one reader has found in one line."""
        tick = next(
            (seen for seen in observations if isinstance(seen, Tick) and seen.printed), None
        )
        readings = []
        for seen in observations:
            if isinstance(seen, Reading) and tick and seen.step == tick.step:
                readings.append(seen)
            elif (
                isinstance(seen, Reading)
                and self._latest
                and seen.step != NO_STEP
                and seen.key.startswith("eval/")
            ):
                yield seen._replace(step=self._latest.running_step(seen.step))
            elif seen is not tick:
                yield seen
        if tick:
            key = (tick.source, writer if len(self._counters) < _MAX_COUNTERS else "")
            if key not in self._counters:
                self._counters[key] = StepCounter(tick.source not in self._global_sources)
            if readings:
                self._latest = self._counters[key]
            yield from self._counters[key].add(Report(tick, readings))

    def close(self) -> Iterator[Observation]:
        for counter in self._counters.values():
            yield from counter.close()

    def has_no_total(self, source: str) -> bool:
        return any(counter.has_no_total for counter in self._of([source]))

    def notes(self, sources: Collection[str]) -> list[str]:
        notes = []
        counters = self._of(sources)
        if any(counter.guessed_length for counter in counters):
            notes.append(
                "The log's step count starts again with each epoch. The epochs are added up, each "
                "as far as its last report."
            )
        if went_back := next((c.went_back for c in counters if c.went_back), None):
            notes.append(
                f"The job went back from step {went_back[0]} to step {went_back[1]}. The values "
                "of the steps that it did again are under repeated/."
            )
        return notes

    def _of(self, sources: Collection[str]) -> list[StepCounter]:
        return [counter for (source, _), counter in self._counters.items() if source in sources]
