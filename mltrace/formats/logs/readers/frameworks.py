"""Trainers that print a line for a step: torchtitan, Megatron and nanoGPT."""

import math
import re
from collections.abc import Callable, Iterator

from mltrace.formats.logs.attempts import Attempts
from mltrace.formats.logs.observations import (
    VALUE,
    Evaluation,
    Line,
    Observation,
    Reading,
    Tick,
    to_number,
)
from mltrace.record.catalogue import key_part

_TITAN = re.compile(r"(?<!\w)(validate )?step: +(\d{1,15}) +(?=loss: .* [tw]ps: )")
_TITAN_PAIR = re.compile(rf"(?<!\w)(\w+): +({VALUE})(GiB|%|s)?(?![\w.]|,\d)")
_TITAN_UNITS = {"GiB": "_gib", "%": "_pct", "s": "_s"}
_TITAN_BATCH = re.compile(r"local batch size \d+, global batch size (\d{1,9})")
# From version 0.4 on, a step takes a number of tokens, packed into rows of the context length.
_TITAN_TOKENS = re.compile(r"(\d{1,15}) tokens per train step, .*context length ([1-9]\d{0,9})")
_MEGATRON = re.compile(r"iteration +(\d{1,15})/ *\d+ \|")
# The closing evaluation of the test set is left out: it would pass for the validation's.
_MEGATRON_EVAL = re.compile(
    r"validation(?:-(?P<set>\S{1,100}))? loss at iteration +(?P<step>\d{1,15})"
    r"(?: on validation set)?(?: \[(?P<label>[\w\-]+)\])? *\|"
)
# Some forks follow a value with `/` and its mean.
_MEGATRON_FIELD = re.compile(rf" *([A-Za-z][^:]{{0,80}}): +({VALUE})(?:/[\d.]+)? *")
_MEGATRON_NAMES = {
    "lm_loss": "loss",
    "lm_loss_value": "loss",
    "lm_loss_ppl": "perplexity",
    "elapsed_time_per_iteration_ms": "step_ms",
    "throughput_per_gpu_tflop_s_gpu": "tflops",
}
_NANO = re.compile(
    rf"(?<!\w)iter (\d{{1,15}}): loss ({VALUE}), time ({VALUE})ms(?:, mfu ({VALUE})%)?"
)
_NANO_EVAL = re.compile(rf"(?<!\w)step (\d{{1,15}}): train loss ({VALUE}), val loss ({VALUE})")
_ENDS = ("Training completed", "[after training is done]")

Values = dict[str, float | None]


def _titan_values(text: str) -> Values:
    values = {
        name + _TITAN_UNITS.get(unit, ""): to_number(value)
        for name, value, unit in _TITAN_PAIR.findall(text)
    }
    # What the pipeline stages print that have no loss.
    if values.get("loss") == -1:
        del values["loss"]
    return values


def _megatron_values(text: str, redact: Callable[[str], str]) -> Values:
    values: Values = {}
    # Each field ends in a bar, so one that was cut short is not among these.
    for field in filter(None, map(_MEGATRON_FIELD.fullmatch, text.split("|")[:-1])):
        name = re.sub(r"\W+", "_", redact(field[1]).lower()).strip("_")
        values[_MEGATRON_NAMES.get(name, name)] = to_number(field[2])
    if seconds := values.pop("elapsed_time_per_iteration_s", None):
        values["step_ms"] = 1000 * seconds
    # Megatron leaves a loss out unless it is above 0, which NaN is not.
    if values.get("number_of_nan_iterations") and not any(k.endswith("loss") for k in values):
        values["loss"] = math.nan
    return values


class FrameworkReader:
    MARKERS = (
        *("tps: ", "wps: ", "global batch size", "time per iteration", "loss at iteration"),
        *(": loss ", ": train loss ", "tokens per train step", *_ENDS),
    )
    SOURCE = "framework"
    # Its iterations are numbered from 0 to max_iters, which it calls their count.
    NANOGPT = "nanogpt"

    def __init__(self, redact: Callable[[str], str], attempts: Attempts) -> None:
        self.ended = False
        self._attempts = attempts
        self._redact = redact
        self._has_steps = False
        self._batch_range = math.inf, 0.0

    @property
    def global_batch(self) -> float | None:
        """None also if it was ramped up."""
        low, high = self._batch_range
        return low if low == high else None

    def read(self, line: Line) -> Iterator[Observation]:
        text = line.text
        if found := _TITAN.search(text):
            values = _titan_values(self._redact(text[found.end() :]))
            yield from self._report(not found[1], int(found[2]), values, line)
        elif found := _MEGATRON.search(text):
            values = _megatron_values(text[found.end() :], self._redact)
            self._saw_batch(values.get("global_batch_size"))
            yield from self._report(True, int(found[1]), values, line)
        elif found := _MEGATRON_EVAL.search(text):
            values = _megatron_values(text[found.end() :], self._redact)
            data_set = found["set"] or found["label"]
            part = f"{self._redact(data_set)}/" if data_set else ""
            values = {part + name: value for name, value in values.items()}
            yield from self._report(False, int(found["step"]), values, line)
        elif found := _NANO.search(text):
            loss, ms, mfu = (to_number(number or "") for number in found.groups()[1:])
            # -100% stands for "not estimated yet".
            values = {"loss": loss, "step_ms": ms, "mfu_pct": mfu if mfu and mfu > 0 else None}
            yield from self._report(True, int(found[1]), values, line, self.NANOGPT)
        elif found := _NANO_EVAL.search(text):
            values = {"train_loss": to_number(found[2]), "loss": to_number(found[3])}
            yield from self._report(False, int(found[1]), values, line)
        elif found := _TITAN_BATCH.search(text):
            self._saw_batch(int(found[1]))
        elif found := _TITAN_TOKENS.search(text):
            self._saw_batch(int(found[1]) / int(found[2]))
        elif self._has_steps and any(end in text for end in _ENDS):
            self.ended = True
            self._attempts.finished(line.end)

    def _saw_batch(self, size: float | None) -> None:
        if size and 0 < size < math.inf:
            self._batch_range = min(self._batch_range[0], size), max(self._batch_range[1], size)

    def _report(
        self, training: bool, step: int, values: Values, line: Line, source: str = SOURCE
    ) -> Iterator[Observation]:
        if training:
            self._has_steps = True
            self._attempts.progress(source, step, line.end)
            yield Tick(source, step, line.last_byte, with_values=True)
        else:
            yield Evaluation(line.last_byte)
        for name, value in values.items():
            if value is not None:
                key = f"{'train' if training else 'eval'}/{key_part(name)}"
                yield Reading(key, value, step, line.last_byte)
