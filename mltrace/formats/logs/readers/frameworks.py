"""The reader for frameworks that print one line for a step: torchtitan, Megatron and nanoGPT.

The general reader would find the step and the loss in these lines too. This one also knows each
framework's placeholder values, its batch size and its last line, and it gives the same quantity
the same key in all three, such as `train/step_ms`.
"""

import math
import re
from collections.abc import Iterable

from mltrace.formats.logs.fields import (
    VALUE,
    by_metric_key,
    numbers_at,
    places_of_numbers,
    to_numbers,
)
from mltrace.formats.logs.line_shapes import Places, places_by_shape, searcher
from mltrace.formats.logs.lines import Line
from mltrace.formats.logs.observations import Evaluation, Observation, Tick, readings
from mltrace.formats.logs.readers.base import Context, Reader

# step: 10  loss: 9.25  memory: 41.50GiB(52.40%)  tps: 6,120  mfu: 41.20%
# An evaluation's line has `validate ` before this.
_TITAN = re.compile(r"\bstep: +(?P<step>\d{1,15}) +(?=loss: .* [tw]ps: )")
# memory: 41.50GiB
_TITAN_FIELD = re.compile(rf"(?<!\w)(\w+): +(?P<value>{VALUE})(?P<unit>GiB|%|s|)(?![\w.]|,\d)")
_TITAN_NAMES = {"loss", "grad_norm", "memory_gib", "tps", "wps", "tflops", "mfu_pct"}
_TITAN_UNITS = {"GiB": "_gib", "%": "_pct", "s": "_s", "": ""}
# Trainer is initialized with local batch size 2, global batch size 16
_TITAN_BATCH = re.compile(r"local batch size \d+, global batch size (\d{1,9})")
# From version 0.4 on, a step takes a number of tokens, packed into rows of the context length:
# Trainer is initialized with 65536 tokens per train step, ..., maximum context length 2048
_TITAN_TOKENS = re.compile(r"(\d{1,15}) tokens per train step, .*context length ([1-9]\d{0,9})")

# iteration  10/  50 | elapsed time per iteration (ms): 812.4 | lm loss: 1.025E+01 |
_MEGATRON = re.compile(r"iteration +(?P<step>\d{1,15})/ *\d+ \|")
# validation loss at iteration 20 | lm loss value: 8.75E+00 |
# The final evaluation "on test set" is not matched, because it would be taken for a validation.
_MEGATRON_EVAL = re.compile(
    r"validation(?:-(?P<set>\S{1,100}))? loss at iteration +(?P<step>\d{1,15})"
    r"(?: on validation set)?(?: \[(?P<label>[\w\-]+)\])? *\|"
)
# lm loss: 1.025E+01        Some forks add the mean:    elapsed time per iteration (ms): 812.4/640.1
# Each field ends with `|`, so a field that was cut short is left out.
_MEGATRON_FIELD = re.compile(
    rf"(?<![^|]) *([A-Za-z][^:|]{{0,80}}): +(?P<value>{VALUE})(?:/[\d.]+)? *\|"
)
_MEGATRON_NAMES = {
    "lm_loss": "loss",
    "lm_loss_value": "loss",
    "lm_loss_ppl": "perplexity",
    "elapsed_time_per_iteration_ms": "step_ms",
    "throughput_per_gpu_tflop_s_gpu": "tflops",
}

# iter 10: loss 3.1250, time 30.12ms, mfu 11.90%
_NANOGPT = re.compile(
    rf"(?<!\w)iter (?P<step>\d{{1,15}}): loss (?P<loss>{VALUE}), time (?P<step_ms>{VALUE})ms"
    rf"(?:, mfu (?P<mfu_pct>{VALUE})%)?"
)
# step 20: train loss 2.7500, val loss 2.8750
_NANOGPT_EVAL = re.compile(
    rf"(?<!\w)step (?P<step>\d{{1,15}}): train loss (?P<train_loss>{VALUE}), "
    rf"val loss (?P<loss>{VALUE})"
)
# The last lines of torchtitan and of Megatron.
_ENDS = ("Training completed", "[after training is done]")
_find_step_line = searcher(_TITAN, _MEGATRON, _MEGATRON_EVAL, _NANOGPT, _NANOGPT_EVAL)


@places_by_shape
def _titan_places(text: str) -> Places:
    fields = _TITAN_FIELD.finditer(text)
    return places_of_numbers((field[1] + _TITAN_UNITS[field["unit"]], field) for field in fields)


class FrameworkReader(Reader):
    MARKERS = (
        *("tps: ", "wps: ", "global batch size", "time per iteration", "loss at iteration"),
        *(": loss ", ": train loss ", "tokens per train step", *_ENDS),
    )
    SOURCE = "framework"
    # nanoGPT has its own source, because it counts differently: from 0 to max_iters inclusive.
    NANOGPT_SOURCE = "nanogpt"
    STEP_SOURCES = (SOURCE, NANOGPT_SOURCE)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._has_steps = self._batch_is_ramped = False
        self._megatron_places = places_by_shape(self._find_megatron_places)

    def read(self, line: Line) -> Iterable[Observation]:
        text = line.text
        if match := _find_step_line(text):
            return self._read_step_line(match, line)
        if match := _TITAN_BATCH.search(text):
            self._record_batch(int(match[1]))
        elif match := _TITAN_TOKENS.search(text):
            self._record_batch(int(match[1]) / int(match[2]))
        elif self._has_steps and any(end in text for end in _ENDS):
            self.end_training(line)
        return []

    def _read_step_line(self, match: re.Match[str], line: Line) -> list[Observation]:
        step, rest = int(match["step"]), line.text[match.end() :]
        # It stays None for an evaluation.
        source = None
        if match.re is _TITAN:
            values = self._titan_values(rest)
            source = None if line.text.endswith("validate ", 0, match.start()) else self.SOURCE
        elif match.re is _MEGATRON:
            values, source = self._megatron_values(rest), self.SOURCE
            self._record_batch(values.get("global_batch_size", 0))
        elif match.re is _MEGATRON_EVAL:
            values = self._megatron_values(rest)
            data_set = self.context.redact(match["set"] or match["label"] or "")
            if data_set:
                values = {f"{data_set}/{name}": value for name, value in values.items()}
        else:
            values = to_numbers(match.groupdict("").items())
            del values["step"]
            if not values.get("mfu_pct", 0) > 0:
                values.pop("mfu_pct", None)  # -100% stands for "not estimated yet".
            source = self.NANOGPT_SOURCE if match.re is _NANOGPT else None
        if source is None:
            return [
                Evaluation(line.time),
                *readings(by_metric_key("eval", values), step, line.time),
            ]
        self._has_steps = True
        self.context.attempts.progress(source, step, line.end)
        tick = Tick(source, step, line.time, has_values=True, may_restart=False)
        return [tick, *readings(by_metric_key("train", values), step, line.time)]

    def _titan_values(self, text: str) -> dict[str, float]:
        places = _titan_places(text)
        # Masking is slow, and only a name of the user's own can hold a secret.
        if not _TITAN_NAMES.issuperset(places):
            text = self.context.redact(text)
            places = _titan_places(text)
        values = numbers_at(places, text)
        # The stages of a pipeline that have no loss print -1.
        if values.get("loss") == -1:
            del values["loss"]
        return values

    def _find_megatron_places(self, text: str) -> Places:
        fields = []
        for field in _MEGATRON_FIELD.finditer(text):
            name = re.sub(r"\W+", "_", self.context.redact(field[1]).lower()).strip("_")
            fields.append((_MEGATRON_NAMES.get(name, name), field))
        return places_of_numbers(fields)

    def _megatron_values(self, text: str) -> dict[str, float]:
        values = numbers_at(self._megatron_places(text), text)
        seconds = values.pop("elapsed_time_per_iteration_s", None)
        if seconds:
            values["step_ms"] = 1000 * seconds
        # Megatron prints a loss only if it is above 0, which NaN is not.
        if values.get("number_of_nan_iterations") and not any(n.endswith("loss") for n in values):
            values["loss"] = math.nan
        return values

    def _record_batch(self, size: float) -> None:
        """Keep the global batch size, unless it changes during the training."""
        if 0 < size < math.inf:
            self._batch_is_ramped |= self.global_batch not in (None, size)
            self.global_batch = None if self._batch_is_ramped else size
