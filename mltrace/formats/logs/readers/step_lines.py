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

from mltrace.formats.logs import fields
from mltrace.formats.logs.fields import NamedNumber, to_step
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


class StepLineReader:
    MARKERS = ("loss", "Loss", "LOSS")

    def __init__(self, context: Context) -> None:
        # The source of the ticks that count steps: the layout that is printed most often.
        self.source: str | None = None
        self._context = context
        self._lines_by_layout: Counter[str] = Counter()
        # The counter in the latest line of that layout.
        self._training_counter: NamedNumber | None = None
        self._last_scores: dict[str, float] = {}
        self._in_evaluation_loop = False

    def read(self, line: Line) -> Iterator[Observation]:
        """Read the line, or only what follows its progress bars if it has any."""
        text = line.text[line.frames[-1].end :] if line.frames else line.text
        if not any(marker in text for marker in self.MARKERS):
            return
        for pattern, replacement in _REWRITES.items():
            text = pattern.sub(replacement, text, count=1)
        numbers = fields.named_numbers(text)
        counters = [numbers[name] for name in fields.step_names(numbers)]
        losses = [name for name in numbers if fields.names_loss(name)]
        step = to_step(counters[0].value) if counters else None
        if step is None or not losses:
            return
        counter = counters[0]
        is_evaluation = fields.mentions_evaluation(text) or fields.names_evaluation(counter.name)
        values = fields.metric_values(numbers, self._context.redact, is_evaluation)
        scores = {key: value for key, value in values.items() if key.startswith("eval/")}
        if is_evaluation or all(map(fields.names_evaluation, losses)):
            yield Evaluation(line.time)
            self._in_evaluation_loop |= not self._is_training_step(counter)
            if not self._in_evaluation_loop:
                yield from readings(scores, step, line.time)
            return

        layout = f"lines of {counter.name} and {losses[0]}"
        if layout not in self._lines_by_layout and len(self._lines_by_layout) >= _MAX_LAYOUTS:
            return
        self._count_layout(layout, counter, line)
        if layout != self.source:
            values.pop(LOSS, None)
        if scores and scores != self._last_scores:
            self._last_scores = scores
            yield Evaluation(line.time)
        else:
            # Some scripts repeat the last evaluation's scores on every line.
            values = {key: value for key, value in values.items() if key not in scores}
        epochs = [name for name in numbers if "epoch" in fields.words_of(name)[-2:]]
        epoch = to_step(numbers[epochs[0]].value) if epochs else None
        yield Tick(layout, step, line.time, has_values=True, total=counter.total, epoch=epoch)
        yield from readings(values, step, line.time)

    def _count_layout(self, layout: str, counter: NamedNumber, line: Line) -> None:
        """Count a training line. If its layout is the most frequent, let it count the steps."""
        self._lines_by_layout[layout] += 1
        if self._lines_by_layout[layout] >= self._lines_by_layout[self.source or ""]:
            self.source = layout
            self._training_counter = counter
            self._in_evaluation_loop = False
            may_restart = not fields.is_global_step(counter.name)
            self._context.attempts.progress(layout, counter.value, line.end, may_restart)

    def _is_training_step(self, counter: NamedNumber) -> bool:
        """Return whether an evaluation's line gives the training's step, not a batch of its own."""
        training = self._training_counter
        if training is None:
            return counter.value == 0 and "step" in counter.name.lower()
        return counter.total in (None, training.total) and counter.value >= training.value
