"""What a log says of a training: its progress, its speed and whether it diverged."""

import math
import re
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median

from mltrace.analysis import phases
from mltrace.analysis.phases import Phases
from mltrace.formats.frameworks import FrameworkReader
from mltrace.formats.observations import Evaluation, Observation, Reading, Tick
from mltrace.formats.trainlog import TrainLog
from mltrace.record.model import Hints
from mltrace.record.redact import Redactor

# Under fp16 a step whose gradients overflow is skipped, and a few in a row are normal.
_OVERFLOWS_IN_A_ROW = 3
# Each progress bar is one, and a log can hold millions.
_MAX_SOURCES = 5000
_LOSSES = ("train/loss", "by_line/loss")
_INPUT_WAIT = re.compile(r"profile/(data|dataload(er|ing)?|data_(load(ing)?|time|wait))_(ms|s)")


@dataclass
class _Progress:
    """One source's ticks, with rising steps and rising times."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    times: "array[float]" = field(default_factory=lambda: array("d"))
    last_step: int = -1
    restarted: bool = False
    # 1 for a log that numbers its first step 0.
    shift: int = 0
    # The last step, where the program's own count of its steps is that number.
    numbered: int = 0

    def add(self, tick: Tick) -> None:
        if self.last_step < 0 and tick.step == 0 and tick.with_values:
            self.shift = 1
        self.numbered = (
            max(self.numbered, tick.step) if tick.source == FrameworkReader.NANOGPT else 0
        )
        step = tick.step + self.shift
        if step <= self.last_step:
            self.restarted |= 2 * step + 2 < self.last_step
            return
        self.last_step = step
        if tick.time is None:
            return
        if self.times and tick.time <= self.times[-1]:
            # Of the ticks that arrived together, only the last was written at that time.
            self.steps[-1] = step
        else:
            self.steps.append(step)
            self.times.append(tick.time)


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
                self._progress[seen.source] = _Progress()
            self._progress[seen.source].add(seen)
        elif isinstance(seen, Evaluation) and seen.time is not None:
            self._evaluations.append(seen.time)
        elif isinstance(seen, Reading):
            self._keys.add(seen.key)
            if seen.key in _LOSSES and self._first_loss is None:
                self._first_loss = seen.time
            if math.isfinite(seen.value):
                if _INPUT_WAIT.fullmatch(seen.key):
                    self._input_waits_s.append(seen.value / (1000 if "_ms" in seen.key else 1))
                self._not_finite.pop(seen.key, None)
            else:
                first, count = self._not_finite.get(seen.key, (seen, 0))
                self._not_finite[seen.key] = first, count + 1
        return seen

    def _forget_closed_bars(self) -> None:
        if len(self._progress) >= _MAX_SOURCES:
            kept = self.log.trainer.open_bars.union(self.log.step_sources)
            self._progress = {name: p for name, p in self._progress.items() if name in kept}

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
        progress, trainer = self._progress.get(source), self.log.trainer
        if progress and source == trainer.bar_source and not trainer.bar_is_certain:
            return not (
                progress.times and self._first_loss and progress.times[-1] < self._first_loss
            )
        return progress is not None

    def speed(self, started: float) -> Speed:
        sources = [
            self._progress[name] for name in self.log.step_sources if self._counts_steps(name)
        ]
        if not sources:
            why = ["The log shows no training steps, so there is no step_time_s."]
            return Speed(notes=why if self._keys or self.log.reported else [])
        # The most trusted source that is dense enough, such as the bar behind a sparse pattern.
        splits = [
            phases.split(source.steps, source.times, self._evaluations, started)
            for source in sources
            if source.steps
        ]
        split = next((s for s in splits if s.steady), splits[0] if splits else Phases())
        metrics = {**split.metrics, "steps": max(s.numbered or s.last_step for s in sources)}
        notes = list(split.notes)
        if split.steady and self._input_waits_s:
            # More than a step is a sum over several, of which the log does not say how many.
            share = median(self._input_waits_s) / metrics["step_time_s"]
            metrics |= {"input_wait_pct": 100 * share} if share <= 1 else {}
        if sources[0].restarted:
            del metrics["steps"]
            notes.append("The log's step count starts again; only rising steps were read.")
        samples, source = self._samples_per_step()
        if samples is None:
            if split.steady:
                notes.append(f"No samples_per_s: {source}. Set samples_per_step.")
            return Speed(split, metrics, {}, notes)
        metrics["samples_per_step"] = samples
        if split.steady:
            metrics["samples_per_s"] = samples / metrics["step_time_s"]
        return Speed(split, metrics, {"mltrace.samples_per_step_from": source}, notes)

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
