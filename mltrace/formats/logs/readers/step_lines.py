"""Read any line that holds a step and a loss, whatever its punctuation.

step 10 | loss 0.86                     Epoch [1/2], Step [10/50], Loss: 0.86
{"iter": 10, "train/loss": 0.86}        Epoch(train) [1][ 10/50]  lr: 0.01  loss: 0.86
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mltrace.formats.logs import fields
from mltrace.formats.logs.attempts import Attempts
from mltrace.formats.logs.observations import (
    LOSS,
    VALUE,
    Evaluation,
    Line,
    Observation,
    Reading,
    Tick,
    to_number,
    to_step,
)

_NUMBER = re.compile(
    rf"(?<![\w.+\-/@])(?<!\d[:,])(?P<value>{VALUE})"
    rf"(?:(?: ?/ *| of )(?P<total>\d[\d,]{{0,18}}\d|\d))?{fields.UNIT}"
    r"(?![\w/]|[.:,\-]\d)"
)
_OPENING = " \t:=[(\"'#"
# Counters without a name before them. A lone `[640/60000]` is left out: it often counts samples.
_UNNAMED_COUNTERS = (
    (
        re.compile(r"(?i:(epoch\S{0,8}):? *)\[(\d+)(?:/\d+)?\] *\[ *(\d+ */ *\d+)\]"),
        r"\1 \2 step \3",
    ),
    (re.compile(r"^Train: (\d+) \[ *(\d+/\d+)"), r"epoch \1 step \2"),
    (re.compile(r"(?<![\d.])(\d{1,15}/ *\d{1,15}) (?:batches|steps|iters)\b"), r"step \1"),
    (re.compile(r"(?i)\b(loss) (?:at|after) (\w{2,9}) (\d{1,15})\b"), r"\2 \3 \1"),
)
_MAX_LAYOUTS = 20


class Field(NamedTuple):
    name: str
    value: float
    # The 50 of `10/50`.
    total: int | None
    unit: str | None


def read_fields(text: str) -> dict[str, Field]:
    """Return each number that follows a name. Of two with one name, the first is kept."""
    found: dict[str, Field] = {}
    start = 0
    for number in _NUMBER.finditer(text):
        before = text[start : number.start()].removesuffix("tensor(")
        name = fields.name_before(before.rstrip(_OPENING))
        value, start = to_number(number["value"]), number.end()
        if name and value is not None:
            total = to_step(to_number(number["total"] or ""))
            found.setdefault(name, Field(name, value, total, number["unit"]))
    return found


def as_series(
    found: list[Field], all_evaluation: bool, redact: Callable[[str], str]
) -> dict[str, float]:
    """Return the values by their metric keys."""
    values: dict[str, float] = {}
    # The plainest name comes first, so that `loss` is the loss where `avg loss` stands beside it.
    for field in sorted(found, key=lambda one: len(fields.without_phase(one.name))):
        phase = "eval" if all_evaluation or fields.is_of_evaluation(field.name) else "train"
        name = fields.series_name(redact(fields.without_phase(field.name)), field.unit)
        if fields.is_the_loss(field.name) and not field.unit and f"{phase}/loss" not in values:
            name = "loss"
        if field.total is None and name != "rank":
            values.setdefault(f"{phase}/{name}", field.value)
    return values


class StepLineReader:
    MARKERS = ("loss", "Loss", "LOSS")

    def __init__(self, redact: Callable[[str], str], attempts: Attempts) -> None:
        self._redact = redact
        self._attempts = attempts
        # A script may print several kinds of line, each with a counter of its own.
        self._layouts: Counter[str] = Counter()
        # The source of the ticks that count steps: the kind of line that is printed most often.
        self.source: str | None = None
        self._counter: Field | None = None
        self._scores: dict[str, float] = {}
        self._in_evaluation_loop = False

    def read(self, line: Line) -> Iterator[Observation]:
        text = line.text
        for pattern, named in _UNNAMED_COUNTERS:
            text = pattern.sub(named, text, count=1)
        found = read_fields(text)
        counters = fields.step_names(found)
        losses = [name for name in found if fields.is_a_loss(name)]
        step = to_step(found[counters[0]].value) if counters else None
        if step is None or not losses:
            return
        counter = found[counters[0]]
        evaluation = fields.mentions_evaluation(text) or fields.is_of_evaluation(counter.name)
        others = [field for name, field in found.items() if name not in counters]
        values = as_series(others, evaluation, self._redact)
        if evaluation or all(map(fields.is_of_evaluation, losses)):
            yield from self._evaluation(counter, values, line)
            return
        epochs = (f.value for name, f in found.items() if "epoch" in fields.words_of(name)[-2:])
        layout = f"lines of {counter.name} and {losses[0]}"
        if layout in self._layouts or len(self._layouts) < _MAX_LAYOUTS:
            epoch = to_step(next(epochs, None))
            tick = Tick(layout, step, line.last_byte, True, counter.total, epoch)
            yield from self._training(tick, counter, values, line)

    def _training(
        self, tick: Tick, counter: Field, values: dict[str, float], line: Line
    ) -> Iterator[Observation]:
        self._layouts[tick.source] += 1
        if self._layouts[tick.source] >= self._layouts[self.source or ""]:
            self.source, self._counter, self._in_evaluation_loop = tick.source, counter, False
            may_wrap = not fields.is_global_step(counter.name)
            self._attempts.progress(tick.source, tick.step, line.end, may_wrap)
        else:
            values.pop(LOSS, None)
        scores = {key: value for key, value in values.items() if key.startswith("eval/")}
        if scores and scores != self._scores:
            self._scores = scores
            yield Evaluation(line.last_byte)
        else:
            # Some scripts repeat the last evaluation's scores on every line.
            values = {key: value for key, value in values.items() if key not in scores}
        yield tick
        for key, value in values.items():
            yield Reading(key, value, tick.step, line.last_byte)

    def _evaluation(
        self, counter: Field, values: dict[str, float], line: Line
    ) -> Iterator[Observation]:
        """A line may score a whole evaluation at a training step, or only one of its batches."""
        yield Evaluation(line.last_byte)
        if self._counter is None:
            is_training_step = counter.value == 0 and "step" in counter.name.lower()
        else:
            same_total = counter.total in (None, self._counter.total)
            is_training_step = same_total and counter.value >= self._counter.value
        self._in_evaluation_loop |= not is_training_step
        if not self._in_evaluation_loop:
            for key, value in values.items():
                if key.startswith("eval/"):
                    yield Reading(key, value, int(counter.value), line.last_byte)
