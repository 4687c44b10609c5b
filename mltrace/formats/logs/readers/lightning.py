"""PyTorch Lightning, whose metrics are only in its progress bar: tqdm's or rich's.

A step is a batch, counted through the epochs. The bar is drawn several times for each, first with
the values of the step before, so values are taken from a step's last frame.
"""

import re
from collections.abc import Callable, Iterator

from mltrace.formats.logs.attempts import Attempts
from mltrace.formats.logs.lines import MAX_LINE_BYTES
from mltrace.formats.logs.observations import (
    LOSS,
    MAX_STEP,
    VALUE,
    Evaluation,
    Line,
    Observation,
    Reading,
    Tick,
    to_number,
)
from mltrace.record.catalogue import key_part

_COUNT = r"[^|\[]{0,20}?(?:\|[^|]{0,1000}\| *)?(?P<n>\d{1,9})(?:/(?P<total>\d{1,9})|/\?|it) \["
_TQDM = re.compile(rf"Epoch (?P<epoch>\d{{1,6}}):{_COUNT}(?P<values>[^\]]*)\]")
_RICH = re.compile(
    r"Epoch (?P<epoch>\d{1,6})(?:/-?\d+)? +[━╸╺ ]{0,300}(?P<n>\d{1,9})/(?:(?P<total>\d{1,9})|--) +"
    r"[\d:]+ • [\d:\-]+ +\S+it/s(?P<values>.*)"
)
_VALIDATION = re.compile(rf"Validat(?:ion|ing)(?: DataLoader \d+)?:{_COUNT}")
# A hand-written loop can call its bar `Epoch 1` too, and count its epochs and batches otherwise.
_SIGN = re.compile(r"Training: +(?:\| +\| 0/\?|-?\dit) \[|v_num[=:]")
# tqdm puts commas between its values, so a name may hold spaces. rich puts only spaces.
_PAIR = re.compile(
    rf"(?:(?<=, )([^,=]{{1,200}})=|(?<!\S)([^\s,=:]{{1,200}}): +)({VALUE})(?=,? |\s*$)"
)
_PART = re.compile(r"(?:(?P<eval>val|valid|validation|eval)|train|training)[_/]")
# rich wraps the values in their own column.
_WRAPPED = " " * 20
_END = "`Trainer.fit` stopped"


def _series(name: str) -> str:
    """`train_loss_step` is train/loss, and `val/acc` is eval/acc."""
    if name == "reduced_train_loss":  # NeMo's name.
        return LOSS
    part = _PART.match(name)
    rest = name[part.end() if part else 0 :].removesuffix("_step")
    return f"{'eval' if part and part['eval'] else 'train'}/{key_part(rest)}"


class LightningReader:
    MARKERS = ("Epoch ", "Training: ", _END)
    SOURCE = "lightning"

    def __init__(self, redact: Callable[[str], str], attempts: Attempts) -> None:
        self.notes: list[str] = []
        self._attempts = attempts
        # Once it is, the reader wants every line.
        self.recognised = False
        self.ended = False
        # rich draws its bar only on a terminal, and leaves one last frame in a log.
        self.uses_rich = False
        self._redact = redact
        self._epoch: int | None = None
        self._batches_before = self._batch = self._total = 0
        self._values = ""
        self._time: float | None = None
        self._given: dict[str, str] = {}
        self._wraps = self._validating = self._validated = self._restarted = False

    def read(self, line: Line) -> Iterator[Observation]:
        text = line.text
        if _END in text:
            self.ended = True
            self._attempts.finished(line.end)
        if self._wraps and text.startswith(_WRAPPED):
            self._values = f"{self._values} {text.strip()}"[:MAX_LINE_BYTES]
            return
        rich = _RICH.search(text) if "•" in text else None
        self._wraps = bool(rich)
        self.uses_rich |= bool(rich)
        self.recognised = self.recognised or bool(rich or _SIGN.search(text))
        if not self.recognised:
            return
        if (frame := rich or _TQDM.search(text)) and (batch := int(frame["n"])):
            count = int(frame["epoch"]) * int(frame["total"] or 0) + batch
            self._attempts.progress(self.SOURCE, count, line.end, may_wrap=not frame["total"])
        if self._restarted:
            return
        if frame:
            yield from self._frame(frame, line)
        elif self._epoch is not None and (frame := _VALIDATION.search(text)):
            self._validating, self._validated = frame["total"] not in (None, frame["n"]), True
            yield Evaluation(line.last_byte)

    def _frame(self, frame: re.Match[str], line: Line) -> Iterator[Observation]:
        epoch, batch, total = int(frame["epoch"]), int(frame["n"]), int(frame["total"] or 0)
        if self._epoch is None:
            self._epoch, self._batches_before = epoch, epoch * total
        elif (epoch, batch) < (self._epoch, self._batch):
            # Between two epochs the bar is emptied before it is renamed.
            if batch:
                self._restarted, self._wraps = True, False
                self._note("The log holds more than one training; only the first was read.")
            return
        elif (epoch, batch) > (self._epoch, self._batch):
            yield from self.close()
            if self._validating and epoch == self._epoch:
                self._note("This Lightning's bar counts validation batches among its steps.")
            self._batches_before += (epoch - self._epoch) * (self._total or self._batch)
        self._epoch, self._batch, self._total = epoch, batch, total
        self._values, self._time = frame["values"], line.last_byte
        yield Tick(self.SOURCE, self._step, line.first_byte, segment=epoch, printed=False)

    @property
    def _step(self) -> int:
        return min(self._batches_before + self._batch, MAX_STEP)

    def close(self) -> Iterator[Observation]:
        """The step's values. The bar goes on showing old ones, which are no new measurements."""
        shown: dict[str, str] = {}
        for in_tqdm, in_rich, text in _PAIR.findall(self._redact(self._values)):
            name = in_tqdm or in_rich
            key = _series(name)
            # Version 1 shows a running `loss` of its own, before the program's `train_loss`.
            shown[f"train/{key_part(name)}" if key in shown else key] = text
        shown.pop("train/v_num", None)
        for key, text in shown.items():
            fresh = self._given.get(key) != text or (self._validated and key.startswith("eval/"))
            if fresh and (value := to_number(text)) is not None:
                yield Reading(key, value, self._step, self._time)
        self._given, self._validated = shown or self._given, False

    def _note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)
