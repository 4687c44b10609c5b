"""The general reader for any line that holds a step and a loss, whatever its punctuation.

    step 10 | loss 0.86                     Epoch [1/2], Step [10/50], Loss: 0.86
    {"iter": 10, "train/loss": 0.86}        Epoch(train) [1][ 10/50]  lr: 0.01  loss: 0.86

`fields.py` finds the named numbers. This module decides whether the line reports a training step
or an evaluation. A script may print several layouts of line, each with a counter of its own. The
layout that is printed most often is taken to count the steps.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from mltrace.formats.logs import fields
from mltrace.formats.logs.fields import to_step
from mltrace.formats.logs.line_shapes import by_shape
from mltrace.formats.logs.lines import Line
from mltrace.formats.logs.observations import LOSS, Evaluation, Observation, Tick, readings
from mltrace.formats.logs.readers.base import Context

# Counters that have no name before them are rewritten so that they have one.
# A lone `[640/60000]` is not among them, because it often counts samples.
_REWRITES = {
    # Epoch: [1][ 10/50]
    re.compile(r"(?i:(epoch\S{0,8}):? *)\[(\d+)(?:/\d+)?\] *\[ *(\d+ */ *\d+)\]"): r"\1 \2 step \3",
    # Train: 1 [  10/50 ( 20%)]
    re.compile(r"^Train: (\d+) \[ *(\d+/\d+)"): r"epoch \1 step \2",
    # | epoch 1 | 10/ 50 batches |
    re.compile(r"(?<![\d.])(\d{1,15}/ *\d{1,15}) (?:batches|steps|iters)\b"): r"step \1",
    # Loss at step 10: 0.86
    re.compile(r"(?i)\b(loss) (?:at|after) (\w{2,9}) (\d{1,15})\b"): r"\2 \3 \1",
}
_MAX_LAYOUTS = 20


class _Layout(NamedTuple):
    """What the names of a line's numbers mean."""

    title: str
    counter: str
    epoch: str | None
    has_only_evaluation_losses: bool
    counts_evaluation: bool


@lru_cache(maxsize=256)
def _layout_of(names: tuple[str, ...]) -> _Layout | None:
    """Return the layout of a line with these names, or None if it lacks a step or a loss."""
    counters = fields.step_names(names)
    losses = list(filter(fields.names_loss, names))
    if not (counters and losses):
        return None
    return _Layout(
        title=f"lines of {counters[0]} and {losses[0]}",
        counter=counters[0],
        epoch=next((name for name in names if "epoch" in fields.words_of(name)[-2:]), None),
        has_only_evaluation_losses=all(map(fields.names_evaluation, losses)),
        counts_evaluation=fields.names_evaluation(counters[0]),
    )


@by_shape
def _rewrites_for(text: str) -> list[re.Pattern[str]]:
    """Return the patterns of `_REWRITES` that change the text."""
    needed = []
    for pattern, replacement in _REWRITES.items():
        text, count = pattern.subn(replacement, text, count=1)
        if count:
            needed.append(pattern)
    return needed


class StepLineReader:
    MARKERS = ("loss", "Loss", "LOSS")

    def __init__(self, context: Context) -> None:
        # The source of the ticks that count steps: the layout that is printed most often.
        self.source: str | None = None
        self._context = context
        self._lines_by_layout: Counter[str] = Counter()
        # The step and the total in the latest line of that layout.
        self._training_count: tuple[int, int | None] | None = None
        self._last_scores: dict[str, float] = {}
        self._in_evaluation_loop = False

    def read(self, line: Line) -> Iterator[Observation]:
        """Read the line, or only what follows its progress bars if it has any."""
        text = line.text[line.frames[-1].end :] if line.frames else line.text
        if not any(map(text.__contains__, self.MARKERS)):
            return
        for pattern in _rewrites_for(text):
            text = pattern.sub(_REWRITES[pattern], text, count=1)
        numbers = fields.named_numbers(text)
        layout = _layout_of(tuple(numbers.values))
        step = to_step(numbers.values[layout.counter]) if layout else None
        if layout is None or step is None:
            return
        total = numbers.totals.get(layout.counter)
        is_evaluation = layout.counts_evaluation or fields.mentions_evaluation(text)
        values = fields.metric_values(numbers, self._context.redact, is_evaluation)
        scores = {key: value for key, value in values.items() if key.startswith("eval/")}
        if is_evaluation or layout.has_only_evaluation_losses:
            yield Evaluation(line.time)
            self._in_evaluation_loop |= not self._is_training_step(layout, step, total)
            if not self._in_evaluation_loop:
                yield from readings(scores, step, line.time)
            return

        if layout.title not in self._lines_by_layout and len(self._lines_by_layout) >= _MAX_LAYOUTS:
            return
        self._count_layout(layout, step, total, line)
        if layout.title != self.source:
            values.pop(LOSS, None)
        if scores and scores != self._last_scores:
            self._last_scores = scores
            yield Evaluation(line.time)
        elif scores:
            # Some scripts repeat the last evaluation's scores on every line.
            values = {key: value for key, value in values.items() if key not in scores}
        epoch = to_step(numbers.values[layout.epoch]) if layout.epoch else None
        yield Tick(layout.title, step, line.time, has_values=True, total=total, epoch=epoch)
        yield from readings(values, step, line.time)

    def _count_layout(self, layout: _Layout, step: int, total: int | None, line: Line) -> None:
        """Count a training line. If its layout is the most frequent, let it count the steps."""
        self._lines_by_layout[layout.title] += 1
        if self._lines_by_layout[layout.title] >= self._lines_by_layout[self.source or ""]:
            self.source = layout.title
            self._training_count = step, total
            self._in_evaluation_loop = False
            may_restart = not fields.is_global_step(layout.counter)
            self._context.attempts.progress(layout.title, step, line.end, may_restart)

    def _is_training_step(self, layout: _Layout, step: int, total: int | None) -> bool:
        """Return whether an evaluation's line gives the training's step, not a batch of its own."""
        if self._training_count is None:
            return step == 0 and "step" in layout.counter.lower()
        training_step, training_total = self._training_count
        return total in (None, training_total) and step >= training_step
