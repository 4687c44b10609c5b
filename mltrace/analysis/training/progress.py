"""What a log says of a training: its progress, its speed and whether it diverged."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median

from mltrace.analysis.training import phases
from mltrace.analysis.training.intervals import Reports
from mltrace.analysis.training.phases import Phases
from mltrace.formats.logs.job_log import TrainLog
from mltrace.formats.logs.observations import (
    LOSS,
    Evaluation,
    Observation,
    Reading,
    Tick,
    original_key,
)
from mltrace.formats.logs.readers import bars
from mltrace.formats.logs.readers.frameworks import FrameworkReader
from mltrace.formats.logs.readers.lightning import LightningReader
from mltrace.record import tag_names
from mltrace.record.model import Hints
from mltrace.record.secrets.redact import Redactor

# Under fp16 a step whose gradients overflow is skipped, and a few in a row are normal.
_OVERFLOWS_IN_A_ROW = 3
# Each progress bar is one, and a log can hold millions.
_MAX_SOURCES = 5000
_LOSSES = (LOSS, "by_line/loss")
# A line's first and last bytes can arrive this far apart.
_SAME_TIME_S = 0.02
_SEVERAL_BARS = (
    "No step_time_s: several different progress bars may count the steps. Set steps to the length "
    "of the training's bar, or describe it with patterns.NAME=REGEX."
)
_RICH_BAR = (
    "No step_time_s: Lightning's rich progress bar leaves only its last frame in a log. Give the "
    "Trainer a TQDMProgressBar."
)
_INPUT_WAIT = re.compile(r"profile/(data|dataload(er|ing)?|data_(load(ing)?|time|wait))_(ms|s)")


class _Progress:
    """One source's reports, without the copies that other ranks print."""

    def __init__(self, source: str) -> None:
        from_bar = source.startswith(bars.SOURCE_PREFIX) or source == LightningReader.SOURCE
        self.reports = Reports(from_bar=from_bar)
        self._last: Tick | None = None
        self._first_steps: list[int] = []
        self._starts_at_zero = False
        # How many copies have followed the last report, and how many followed the one before.
        self._copies = self._usual_copies = 0

    def add(self, tick: Tick) -> None:
        last = self._last
        if last and (tick.segment, tick.step) <= (last.segment, last.step):
            self._copies += 1
            return
        self._last = tick
        self._starts_at_zero |= last is None and tick.step == 0 and tick.with_values
        if len(self._first_steps) < 3:
            self._first_steps.append(tick.step)
        # A step that is reported once more than usual may have been done again.
        was_repeated = self._copies > self._usual_copies and not self.reports.from_bar
        self._copies, self._usual_copies = 0, self._copies
        steps, times = self.reports.steps, self.reports.times
        if tick.time is not None:
            if last and steps and (tick.segment != last.segment or was_repeated):
                self.reports.breaks.add(len(steps))
            steps.append(tick.step + self._starts_at_zero)
            times.append(max(tick.time, times[-1]) if times else tick.time)

    @property
    def steps(self) -> int:
        """How many steps the job had taken by its last report."""
        assert self._last
        # nanoGPT counts from 0 to max_iters, and calls that number its count of steps.
        if self._last.source == FrameworkReader.NANOGPT or self._last.step == self._last.total:
            return self._last.step
        # A job that logs step 0 and then resumes from a checkpoint does not count from 0.
        first = self._first_steps
        resumed = len(first) == 3 and first[1] > 3 * (first[2] - first[1]) > 0
        return self._last.step + (self._starts_at_zero and not resumed)


@dataclass(frozen=True)
class Speed:
    phases: Phases = field(default_factory=Phases)
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Training:
    def __init__(self, hints: Hints, redactor: Redactor) -> None:
        self.log = TrainLog(hints, redactor.text)
        self._hints = hints
        self._progress: dict[str, _Progress] = {}
        self._evaluations: list[float] = []
        # The readings, by key, since its last finite one: the first of them, and their number.
        self._not_finite: dict[str, tuple[Reading, int]] = {}
        self._keys: set[str] = set()
        self._first_loss: float | None = None
        self._input_waits_s: deque[float] = deque(maxlen=1000)

    def read(self, pieces: Iterable[tuple[bytes, float | None]]) -> Iterator[Observation]:
        """Read a whole log, passing on what is in it."""
        for data, time in pieces:
            yield from map(self._observe, self.log.feed(data, time))
        yield from map(self._observe, self.log.close())

    def _observe(self, seen: Observation) -> Observation:
        if isinstance(seen, Tick):
            if seen.source not in self._progress:
                self._forget_closed_bars()
                self._progress[seen.source] = _Progress(seen.source)
            self._progress[seen.source].add(seen)
        elif isinstance(seen, Evaluation) and seen.time is not None:
            self._evaluations.append(seen.time)
        elif isinstance(seen, Reading):
            self._keys.add(seen.key)
            key = original_key(seen.key)
            if seen.key in _LOSSES and self._first_loss is None:
                self._first_loss = seen.time
            if math.isfinite(seen.value):
                if _INPUT_WAIT.fullmatch(seen.key):
                    self._input_waits_s.append(seen.value / (1000 if "_ms" in seen.key else 1))
                self._not_finite.pop(key, None)
            else:
                first, count = self._not_finite.get(key, (seen, 0))
                self._not_finite[key] = first, count + 1
        return seen

    def _forget_closed_bars(self) -> None:
        if len(self._progress) >= _MAX_SOURCES:
            kept = self.log.trainer.open_bars.union(self.log.step_sources)
            self._progress = {
                name: progress
                for name, progress in self._progress.items()
                if name in kept or name.startswith(bars.LOOP_PREFIX)
            }

    @property
    def shows_a_step(self) -> bool:
        sources = (self._progress.get(name) for name in self.log.step_sources)
        has_steps = any(progress and progress.steps for progress in sources)
        has_values = any(key.startswith(("train/", "by_line/")) for key in self._keys)
        return has_steps or has_values or bool(self.log.reported.keys() - {"reported/steps"})

    def divergence(self) -> str | None:
        """The evidence, if the training ended without a finite loss or gradient."""
        for key, times in (
            *((loss, 1) for loss in _LOSSES),
            ("train/grad_norm", _OVERFLOWS_IN_A_ROW),
        ):
            first, count = self._not_finite.get(key, (None, 0))
            if (
                first
                and count >= times
                and not (key == "by_line/loss" and _LOSSES[0] in self._keys)
            ):
                where = "log line" if key == "by_line/loss" else "step"
                return f"{key.partition('/')[2]} is {first.value} from {where} {first.step} on"
        return None

    def _counts_steps(self, source: str) -> bool:
        """A bar of the right length that was over before the first loss counted something else."""
        progress = self._progress.get(source)
        if (
            progress
            and source.startswith(bars.SOURCE_PREFIX)
            and not self.log.trainer.bar_is_certain
        ):
            times = progress.reports.times
            return not (times and self._first_loss and times[-1] < self._first_loss - _SAME_TIME_S)
        return progress is not None

    def _phases(self, source: str, started: float) -> Phases:
        reports = self._progress[source].reports
        is_untitled = source.startswith(bars.LOOP_PREFIX) and not self.log.bars.is_titled
        if is_untitled and not phases.bars_agree(reports):
            return Phases(notes=[_SEVERAL_BARS])
        found = phases.of_reports(reports, self._evaluations, started)
        if source == LightningReader.SOURCE and self.log.lightning.uses_rich and not found.steady:
            return Phases(notes=[_RICH_BAR])
        return found

    def speed(self, started: float) -> Speed:
        sources = list(filter(self._counts_steps, self.log.step_sources))
        if not sources:
            if self.log.bars.is_ambiguous:
                return Speed(notes=[_SEVERAL_BARS])
            why = ["The log shows no training steps, so there is no step_time_s."]
            return Speed(notes=why if self._keys or self.log.reported else [])
        # The most trusted source that is dense enough, such as the bar behind a sparse pattern.
        splits = [self._phases(s, started) for s in sources if self._progress[s].reports.steps]
        split = next((s for s in splits if s.steady), splits[0] if splits else Phases())
        metrics = {**split.metrics, "steps": max(self._progress[s].steps for s in sources)}
        notes = list(split.notes)
        if split.steady and self._input_waits_s:
            # More than a step is a sum over several, of which the log does not say how many.
            share = median(self._input_waits_s) / metrics["step_time_s"]
            metrics |= {"input_wait_pct": 100 * share} if share <= 1 else {}
        if _SEVERAL_BARS in notes:
            del metrics["steps"]
        elif self.log.counters.has_no_total(sources[0]):
            del metrics["steps"]
            notes.append("The log's step count starts again in a way that leaves no clear total.")
        samples, source = self._samples_per_step()
        if samples is None:
            if split.steady:
                notes.append(f"No samples_per_s: {source}. Set samples_per_step.")
            return Speed(split, metrics, {}, notes)
        metrics["samples_per_step"] = samples
        if split.steady:
            metrics["samples_per_s"] = samples / metrics["step_time_s"]
        return Speed(split, metrics, {tag_names.SAMPLES_PER_STEP_FROM: source}, notes)

    def _samples_per_step(self) -> tuple[float | None, str]:
        """The number and where it comes from, or None and why."""
        if self._hints.samples_per_step:
            return self._hints.samples_per_step, "samples_per_step"
        if samples := self._from_closing_figures():
            return samples, "the Trainer's closing figures"
        if samples := self.log.frameworks.global_batch:
            return samples, "the log's global batch size"
        if self._hints.global_batch:
            return self._hints.global_batch, "bs x processes"
        return None, self._hints.no_global_batch

    def _from_closing_figures(self) -> float | None:
        reported, steps = self.log.reported, self.log.trainer.total_steps()
        speed = reported.get("reported/train_samples_per_second", 0)
        # Speeds have three decimals, so a slow job's steps per second can have two digits.
        if steps is None or not 0.05 <= speed < math.inf or steps.high > 1.01 * steps.low:
            return None
        samples = speed * reported["reported/train_runtime"] / ((steps.low + steps.high) / 2)
        rounding = samples * (0.0015 + 0.0005 / speed + (steps.high / steps.low - 1) / 2)
        if self._hints.global_batch:
            # At 4 digits, 4,096 may come out as 4,094: prefer a whole number of batches.
            batches = round(samples / self._hints.global_batch) * self._hints.global_batch
            if abs(batches - samples) <= rounding:
                return batches
        return round(samples) if abs(round(samples) - samples) <= rounding else samples
