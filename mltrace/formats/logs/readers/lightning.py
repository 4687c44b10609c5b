"""The reader for PyTorch Lightning, which prints its metrics only in its progress bar.

    Epoch 1:  50%|#####     | 2/4 [00:01<00:01, 2.00it/s, v_num=0, train_loss=0.86]

A step is a batch, counted through the epochs: this frame is at step 6. The bar is drawn several
times for each batch, at first with the values of the batch before. So the values of a step are
taken from its last frame, which is known only when the next step's first frame arrives.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from mltrace.formats.logs.fields import MAX_STEP, VALUE, metric_key, to_numbers
from mltrace.formats.logs.line_shapes import by_shape, place_of
from mltrace.formats.logs.lines import MAX_LINE_BYTES, Line
from mltrace.formats.logs.observations import LOSS, Evaluation, Observation, Tick, readings
from mltrace.formats.logs.readers.base import SEVERAL_TRAININGS, Context, Reader

#  50%|#####     | 2/4 [        |          | 2/? [        2it [
_COUNT = r"[^|\[]{0,20}?(?:\|[^|]{0,1000}\| *)?(?P<done>\d{1,9})(?:/(?P<total>\d{1,9})|/\?|it) \["
# Epoch 1:  50%|#####     | 2/4 [00:01<00:01, 2.00it/s, v_num=0, train_loss=0.86]
_TQDM_FRAME = re.compile(rf"Epoch (?P<epoch>\d{{1,6}}):{_COUNT}(?P<values>[^\]]*)\]")
# Epoch 1/1  ━━━━━━━━━━ 4/4 0:00:02 • 0:00:00 2.00it/s v_num: 0.000 train_loss: 0.86
_RICH_FRAME = re.compile(
    r"Epoch (?P<epoch>\d{1,6})(?:/-?\d+)? +[━╸╺ ]{0,300}(?P<done>\d{1,9})"
    r"/(?:(?P<total>\d{1,9})|--) +[\d:]+ • [\d:\-]+ +\S+it/s(?P<values>.*)"
)
# Validation DataLoader 0:  50%|#####     | 1/2 [00:00<00:00, 9.00it/s]
_VALIDATION_FRAME = re.compile(rf"Validat(?:ion|ing)(?: DataLoader \d+)?:{_COUNT}")
# A hand-written loop can also call its bar `Epoch 1`, and count its epochs and batches differently.
# Only Lightning prints these:    Training: |          | 0/? [00:00<?, ?it/s]        v_num=0
_ONLY_LIGHTNING = re.compile(r"Training: +(?:\| +\| 0/\?|-?\dit) \[|v_num[=:]")
# tqdm puts commas between its values, so a name may hold spaces:    , grad norm=1.5, loss=0.86
# rich puts only spaces:    v_num: 0.000 train_loss: 0.86
_NAMED_VALUE = re.compile(
    rf"(?:(?<=, )([^,=]{{1,200}})=|(?<!\S)([^\s,=:]{{1,200}}): +)({VALUE})(?=,? |\s*$)"
)
# The start of a name:    train_loss    val/acc
_PHASE = re.compile(r"(?:(?P<eval>val|valid|validation|eval)|train|training)[_/]")
# rich wraps the values within their own column, so the lines that continue them are indented.
_WRAP_INDENT = " " * 20
_END = "`Trainer.fit` stopped"


@lru_cache(maxsize=1024)
def _key_for(name: str) -> str:
    """Return the metric key: `train_loss_step` gives train/loss, and `val/acc` gives eval/acc."""
    if name == "reduced_train_loss":  # NeMo's name for the loss.
        return LOSS
    phase = _PHASE.match(name)
    rest = name[phase.end() if phase else 0 :].removesuffix("_step")
    return metric_key("eval" if phase and phase["eval"] else "train", rest)


@by_shape
def _value_places(text: str) -> list[tuple[slice, slice]]:
    """Return the places of each value's name and of the value."""
    matches = _NAMED_VALUE.finditer(text)
    return [(place_of(match, 1 if match[1] else 2), place_of(match, 3)) for match in matches]


class LightningReader(Reader):
    MARKERS = ("Epoch ", "Training: ", _END)
    SOURCE = "lightning"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # The log has shown something that only Lightning prints.
        self.recognised = False
        # rich draws its bar only on a terminal, and leaves just the last frame in a log.
        self.uses_rich = False
        # The latest frame: its position, the text of its values, and its time.
        self._epoch: int | None = None
        self._batch = self._total = self._batches_in_earlier_epochs = 0
        self._values_text = ""
        self._time: float | None = None
        self._previous_values: dict[str, str] = {}
        self._values_may_continue = self._in_second_training = False
        # A validation's bar is unfinished; a validation has run during this step.
        self._is_validating = self._has_validated = False

    def read(self, line: Line) -> Iterator[Observation]:
        text = line.text
        if _END in text:
            self.end_training(line)
        if self._values_may_continue and text.startswith(_WRAP_INDENT):
            self._values_text = f"{self._values_text} {text.strip()}"[:MAX_LINE_BYTES]
            return
        rich_frame = _RICH_FRAME.search(text) if "•" in text else None
        self._values_may_continue = bool(rich_frame)
        self.uses_rich |= bool(rich_frame)
        if not (self.recognised or rich_frame or _ONLY_LIGHTNING.search(text)):
            return
        self.recognised = self.wants_every_line = True
        frame = rich_frame or _TQDM_FRAME.search(text)
        if frame:
            yield from self._read_frame(frame, line)
        elif self._epoch is not None and not self._in_second_training:
            validation = _VALIDATION_FRAME.search(text)
            if validation:
                self._is_validating = validation["total"] not in (None, validation["done"])
                self._has_validated = True
                yield Evaluation(line.time)

    def _read_frame(self, frame: re.Match[str], line: Line) -> Iterator[Observation]:
        epoch, batch, total = int(frame["epoch"]), int(frame["done"]), int(frame["total"] or 0)
        if batch:
            count = epoch * total + batch
            self.context.attempts.progress(self.SOURCE, count, line.end, not frame["total"])
        if self._in_second_training:
            return
        if self._epoch is None:
            self._batches_in_earlier_epochs = epoch * total
        elif (epoch, batch) < (self._epoch, self._batch):
            # A frame at batch 0 means nothing: the bar is emptied before it gets its next title.
            if batch:
                self._in_second_training = True
                self._values_may_continue = False
                self.add_note(SEVERAL_TRAININGS)
            return
        elif (epoch, batch) > (self._epoch, self._batch):
            yield from self.close()
            if self._is_validating and epoch == self._epoch:
                self.add_note("This Lightning's bar counts validation batches among its steps.")
            self._batches_in_earlier_epochs += (epoch - self._epoch) * (self._total or self._batch)
        self._epoch, self._batch, self._total = epoch, batch, total
        self._values_text = frame["values"]
        self._time = line.time
        yield Tick(self.SOURCE, self._step, line.start_time, is_running_step=True, segment=epoch)

    @property
    def _step(self) -> int:
        return min(self._batches_in_earlier_epochs + self._batch, MAX_STEP)

    def close(self) -> Iterator[Observation]:
        """Yield the values of the current step, now that no more of its frames will follow."""
        shown: dict[str, str] = {}
        values_text = self.context.redact(self._values_text)
        for name_place, value_place in _value_places(values_text):
            name, text = values_text[name_place], values_text[value_place]
            key = _key_for(name)
            # Version 1 shows a running `loss` of its own, before the program's `train_loss`.
            shown[metric_key("train", name) if key in shown else key] = text
        shown.pop("train/v_num", None)
        values = {}
        for key, value in to_numbers(shown.items()).items():
            # The bar goes on showing old values, which are not new measurements.
            is_new_score = self._has_validated and key.startswith("eval/")
            if is_new_score or self._previous_values.get(key) != shown[key]:
                values[key] = value
        yield from readings(values, self._step, self._time)
        self._previous_values = shown or self._previous_values
        self._has_validated = False
