"""Hugging Face Trainer 4 and 5: dicts that lack a step, and tqdm frames that have one."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter

from mltrace.formats.logs import fields
from mltrace.formats.logs.attempts import Attempts
from mltrace.formats.logs.observations import (
    Evaluation,
    Line,
    Observation,
    Reading,
    Tick,
    to_number,
    to_step,
)
from mltrace.formats.logs.readers import trainer_steps
from mltrace.formats.logs.readers.bars import SOURCE_PREFIX, Frame
from mltrace.formats.logs.readers.trainer_steps import Range, printed_range
from mltrace.record.catalogue import key_part

_DICT = re.compile(r"\{'[^{}]*\}|^\{\"[^{}]*\}(?=\s*$)")
_ITEM = re.compile(
    r"""(['"])(?P<key>[^'"]+)\1: ?(?P<quote>['"]?)(?P<value>[^'",}]+)(?P=quote)(?=[,}])"""
)
# Before writing a dict, tqdm blanks its bar. Afterwards it draws the bar at the true step.
_BLANKED = re.compile(r" {10}(?:\x1b\[A)*$")
MAX_UNPLACED = 100_000
_MAX_BARS = 1000


@dataclass
class _Log:
    values: dict[str, float]
    quoted: bool
    time: float | None

    @property
    def is_training(self) -> bool:
        return "loss" in self.values

    @property
    def epoch(self) -> Range | None:
        epoch = self.values.get("epoch", math.nan)
        return printed_range(epoch, self.quoted, 2) if 0 <= epoch < 1e9 else None


@dataclass
class _Bar:
    source: str
    n: int
    has_logs: bool = False
    # The offset of its latest frame's end.
    drawn: int = 0


class TrainerReader:
    MARKERS = ("%|", "{'", 'loss"', " " * 10)
    SOURCE = "trainer"

    def __init__(self, steps: int | None, log_steps: int | None, attempts: Attempts) -> None:
        self._attempts = attempts
        self.reported: dict[str, float] = {}
        self.notes: list[str] = []
        self.overflowed = False
        # How many dicts of a Trainer's the log has shown, and how many of them had a training loss.
        self.logs = self.training_logs = 0
        self._steps = steps
        self._log_steps = log_steps
        self._bars: dict[int, _Bar] = {}
        self._bars_seen = 0
        self._training_bar: _Bar | None = None
        self._likely_bar: _Bar | None = None
        self._blanked = False
        self._pending: _Log | None = None
        self._unplaced: list[_Log] = []
        self._unplaced_count: dict[str, int] = {}
        self._anchor: tuple[Range, Range] | None = None
        self._closing: _Log | None = None

    @property
    def bar_source(self) -> str | None:
        """The training's bar: the one that logs appear on, or that the closing figures fit."""
        bar = self._training_bar or self._likely_bar
        return bar.source if bar else None

    @property
    def open_bars(self) -> set[str]:
        """The sources of the bars that may yet turn out to count training steps."""
        return {bar.source for bar in self._bars.values()}

    @property
    def bar_is_certain(self) -> bool:
        return self._training_bar is not None

    def read(self, line: Line, frames: Sequence[Frame]) -> Iterator[Observation]:
        """`frames` are those of the line."""
        text = line.text
        found: list[tuple[int, Frame | str]] = [(frame.start, frame) for frame in frames]
        found += [(match.start(), match[0]) for match in _DICT.finditer(text)]
        for start, item in sorted(found, key=itemgetter(0)):
            if isinstance(item, str):
                self._blanked |= bool(_BLANKED.search(text[:start][-40:]))
                yield from self._dict(item, line)
            elif item.total is not None and not (item.nested or item.is_chore):
                yield from self._frame(item.n, item.total, line)
        if not found and _BLANKED.search(text[-40:]):
            self._blanked = True

    def _frame(self, n: int, total: int, line: Line) -> Iterator[Observation]:
        bar = self._bars.get(total)
        if bar and n < bar.n and bar.has_logs:
            self._attempts.bar_began_again(bar.drawn)
        if bar is None or n < bar.n:
            if len(self._bars) >= _MAX_BARS:
                del self._bars[next(t for t, b in self._bars.items() if b != self._training_bar)]
            self._bars_seen += 1
            bar = self._bars[total] = _Bar(f"{SOURCE_PREFIX} {self._bars_seen}", n)
        bar.n, bar.drawn = n, line.end
        bar.has_logs |= self._pending is not None
        log, self._pending, self._blanked = self._pending, None, False
        if log and self._training_bar is None:
            self._training_bar = bar
        if log and bar is self._training_bar:
            if log.epoch:
                self._anchor = (Range(n, n), log.epoch)
            if log is not self._closing:
                yield from _readings(log, n)
        elif log:
            self._note("The log holds more than one training; only the first was read.")
        if self._training_bar in (None, bar):
            yield Tick(bar.source, n, line.first_byte, printed=False)

    def _dict(self, text: str, line: Line) -> Iterator[Observation]:
        time = line.last_byte
        items = {item["key"]: item for item in _ITEM.finditer(text)}
        numbers = {key: to_number(item["value"]) for key, item in items.items()}
        values = {key: value for key, value in numbers.items() if value is not None}
        evaluation = any(key.startswith("eval_") for key in values)
        closing = "train_loss" in values and "train_runtime" in values
        if not (evaluation or closing or "loss" in values):
            return
        log = _Log(values, any(items[key]["quote"] for key in values), time)
        self.logs += 1
        self.training_logs += log.is_training
        step, total = None, None
        if counters := fields.step_names(items):
            # ms-swift writes the step as '10/400'.
            printed, _, of = items[counters[0]]["value"].partition("/")
            step, total = to_step(to_number(printed)), to_step(to_number(of))
        # The Trainer averages only the finite losses, so it prints 0 when none of them was.
        if values.get("loss") == 0 and math.isnan(values.get("grad_norm", 0)):
            values["loss"] = math.nan
        if evaluation:
            yield Evaluation(time)
        if closing:
            self._attempts.finished(line.end)
        elif log.is_training and (count := step or values.get("epoch")) is not None:
            may_wrap = bool(step and "epoch" in values) and not fields.is_global_step(counters[0])
            self._attempts.progress(self.SOURCE, count, line.end, may_wrap)
        if closing and self._closing is None:
            self._closing = log
            self.reported = {f"reported/{key_part(key)}": value for key, value in values.items()}
        elif closing:
            return
        yield from self._give_up_pending()
        blanked, self._blanked = self._blanked, False
        for name in counters:
            values.pop(name, None)
        if step is not None and not closing:
            yield from _readings(log, step)
            if log.is_training:
                yield Tick(
                    self.SOURCE, step, time, True, total, to_step(values.get("epoch", 0) // 1)
                )
        elif blanked and self._bars:
            self._pending = log
        else:
            yield from self._postpone(log)

    def _give_up_pending(self) -> Iterator[Observation]:
        log, self._pending = self._pending, None
        if log:
            yield from self._postpone(log)

    def _postpone(self, log: _Log) -> Iterator[Observation]:
        """MLflow cannot take a point back, so until the step is known show the loss by line."""
        if log is self._closing:
            return
        if self._closing is None and len(self._unplaced) < MAX_UNPLACED:
            self._unplaced.append(log)
        elif self._closing is None:
            self.overflowed = True
            self._note(f"Only the first {MAX_UNPLACED:,} Trainer logs without a bar get a step.")
        for key in ("loss", "eval_loss"):
            if key in log.values:
                count = self._unplaced_count[key] = self._unplaced_count.get(key, 0) + 1
                yield Reading(f"by_line/{key}", log.values[key], count, log.time)

    def close(self) -> Iterator[Observation]:
        yield from self._give_up_pending()
        training = [log for log in self._unplaced if log.is_training]
        epochs = [epoch for log in training if (epoch := log.epoch)]
        anchors = [anchor for anchor in (self._anchor, self._closing_anchor(epochs)) if anchor]
        per_epoch = trainer_steps.steps_per_epoch(anchors)
        steps: dict[int, int] = {}
        if self._training_bar is None and len(epochs) == len(training):
            regular = trainer_steps.regular_steps(epochs, per_epoch, self._log_steps)
            if regular:
                steps = {id(log): step for log, step in zip(training, regular, strict=True)}
                if per_epoch is None:
                    self._note(f"The log shows no steps; they follow log_steps={self._log_steps}.")
                anchors += [(Range(s, s), e) for s, e in zip(regular, epochs, strict=True)]
                per_epoch = trainer_steps.steps_per_epoch(anchors)
        for log in self._unplaced:
            step = steps.get(id(log))
            if step is None and per_epoch and log.epoch:
                step = trainer_steps.step_at(log.epoch, per_epoch)
            if step is None:
                self._note("Some Trainer logs could not be given a step; see the by_line/ series.")
            else:
                yield from _readings(log, step)
                if log.is_training:
                    yield Tick(self.SOURCE, step, log.time)

    def total_steps(self) -> Range | None:
        """How many steps the closing speeds refer to."""
        if self._closing is None:
            return None
        runtime = self._closing.values["train_runtime"]
        speed = self._closing.values.get("train_steps_per_second", math.nan)
        if not (0 < runtime < 1e9 and 0 < speed < 1e9):
            return None
        seconds = printed_range(runtime, self._closing.quoted, 4)
        speeds = printed_range(speed, self._closing.quoted, 3)
        # Version 5 rounds to three decimals first, as 4 does.
        steps = Range(seconds.low * (speeds.low - 5e-4), seconds.high * (speeds.high + 5e-4))
        for known in (*self._bars, self._steps):
            if known and steps.low <= known <= steps.high:
                return Range(known, known)
        whole = steps.integers()
        return Range(whole[0], whole[-1]) if whole else None

    def _closing_anchor(self, epochs: list[Range]) -> tuple[Range, Range] | None:
        """The last step and its epoch."""
        steps = self.total_steps()
        if steps is None or self._closing is None or self._closing.epoch is None:
            return None
        if bar := self._bars.get(int(steps.low)):
            # After an early stop, version 4 reckons its speeds from the steps that were planned.
            self._likely_bar = bar
            steps = Range(bar.n, bar.n)
        elif steps.low != self._steps and not trainer_steps.starts_at_zero(epochs):
            return self._resumed_anchor(self._closing.epoch, epochs)
        # With accumulation, version 4 can plan one step less for each epoch than an epoch takes.
        whole_epochs = 0 if self._closing.quoted else int(self._closing.epoch.high)
        return Range(steps.low, steps.high + whole_epochs), self._closing.epoch

    def _resumed_anchor(self, last: Range, epochs: list[Range]) -> tuple[Range, Range] | None:
        """The speeds count only the steps since resuming. The config will do, if all logs agree."""
        if not (self._steps and self._log_steps):
            return None
        anchor = Range(self._steps, self._steps), last
        per_epoch = trainer_steps.steps_per_epoch([anchor])
        steps = [per_epoch and trainer_steps.step_at(epoch, per_epoch) for epoch in epochs]
        gaps = {
            b - a if isinstance(a, int) and isinstance(b, int) else 0 for a, b in pairwise(steps)
        }
        return anchor if gaps == {self._log_steps} else None

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def _readings(log: _Log, step: int) -> Iterator[Reading]:
    for key, value in log.values.items():
        if key.startswith("eval_"):
            yield Reading(f"eval/{key_part(key.removeprefix('eval_'))}", value, step, log.time)
        elif log.is_training:
            yield Reading(f"train/{key_part(key.removeprefix('train_'))}", value, step, log.time)
