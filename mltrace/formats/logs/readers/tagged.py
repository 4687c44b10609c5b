"""The reader for lines that a script marks with a tag, and for its closing figures.

[train] step=10 loss=0.86                   gives train/loss
[eval] step=10 acc=0.5                      gives eval/acc
[profile] step=10 data=12ms fwd=45ms        gives profile/data_ms and profile/fwd_ms
[PROFILING REPORT]                          begins a block of lines such as `forward: 12.5 ms`
Steps: 1,200 | Elapsed: 192.0s              gives reported/steps and reported/elapsed_s
"""

import math
import re
from collections.abc import Iterator

from mltrace.formats.logs import fields
from mltrace.formats.logs.fields import NUMBER, VALUE, Redact, to_number, to_step
from mltrace.formats.logs.line_shapes import by_shape, place_of, searcher
from mltrace.formats.logs.lines import Line
from mltrace.formats.logs.observations import (
    NO_STEP,
    Evaluation,
    Observation,
    ProfileLine,
    Readings,
    Tick,
    first_values,
    readings,
)
from mltrace.formats.logs.readers.base import Context, Reader

# [train] step=10 loss=0.86
_TAG = re.compile(r"\[(train|eval|profile)\]")
# The value of a pair:    =0.86    : 45 ms        but not a time or a version:    =12:30:01
_PAIR_VALUE = re.compile(rf"(?:=|: ) *(?P<value>{VALUE}){fields.UNIT}(?![\w.:/%\-]*\w|,\d)")
# The `data: ` of    data: mean=3ms p95=9ms
_LABEL = re.compile(r"\s*([A-Za-z][\w ]*?) *: +(?=[A-Za-z])")
# step=1,000    Step 20/100    global_step: 10        but not:    step=0.5s    optimizer step: 3
_STEP = re.compile(
    r"(?<![\w/])(?<![a-z] )(?:global_)?step(?: *[=:] *| +)"
    r"(\d{1,3}(?:,\d{3}){1,4}|\d{1,15})(?:/([\d,]+))?\b(?!\.\d| ?m?s\b)",
    re.IGNORECASE,
)
# After a word, only this exact form is the step:    phase=warmup step=10
_STEP_AFTER_WORD = re.compile(r"(?<![\w/])step=(\d{1,15})(?:/(\d+))?(?![\w.])")
# epoch=2        but not a fraction:    epoch=0.25
_EPOCH = re.compile(r"(?<![\w/])epoch[ =:]+(\d{1,9})(?![\w.])", re.IGNORECASE)
_CLOSING_FIGURES = {
    # Avg sec/step: 0.16
    "reported/avg_sec_per_step": re.compile(rf"Avg sec/step: +({NUMBER})"),
    # Steps: 1,200        but not:    Warmup Steps: 5
    "reported/steps": re.compile(r"(?<![A-Za-z] )(?<!\w)Steps: +(\d[\d,]*\d|\d)(?![\d%])"),
    # Elapsed: 192.0s
    "reported/elapsed_s": re.compile(rf"Elapsed: +({NUMBER}) ?s"),
}
_REPORT = "[PROFILING REPORT]"
# Nothing marks the report's end, so at most this many lines are taken as part of it.
_REPORT_LINES = 20

_find_step = searcher(_STEP, _STEP_AFTER_WORD)
_find_epoch = searcher(_EPOCH)
_find_closing_figure = searcher(*_CLOSING_FIGURES.values())


def read_pairs(
    text: str, need_unit: bool = False, redact: Redact = str
) -> Iterator[tuple[str, float]]:
    """Yield each `name=value` or `name: value`, named with its unit: `fwd: 12 ms` is `fwd_ms`.

    After a label, as in `data: mean=3ms p95=9ms`, each name begins with the label.
    """
    label, pairs = _pair_places(text)
    for before, value, unit in pairs:
        name = fields.name_at_end(text[before])
        key = fields.name_with_unit(redact(f"{text[label]} {name}" if label else name), unit)
        if not need_unit or unit or fields.ends_in_unit(key):
            yield key, float(text[value].replace(",", ""))


@by_shape
def _pair_places(text: str) -> tuple[slice | None, list[tuple[slice, slice, str | None]]]:
    """Return the label's place, and for each pair the places of name and value, and the unit."""
    label = _LABEL.match(text)
    if label and _PAIR_VALUE.match(text, text.index(":")):
        label = None  # The word after the colon is a value, as in `loss: nan`.
    start = label.end() if label else 0
    pairs = []
    for pair in _PAIR_VALUE.finditer(text, start):
        before, start = slice(start, pair.start()), pair.end()
        if fields.name_at_end(text[before]) and to_number(pair["value"]) is not None:
            pairs.append((before, place_of(pair, "value"), pair["unit"]))
    return place_of(label, 1) if label else None, pairs


class TaggedReader(Reader):
    MARKERS = ("[train]", "[eval]", "[profile]", _REPORT, "sec/step:", "Steps:", "Elapsed:")
    # The source of a tick is its line's tag. Profile lines are used only if nothing else counts.
    STEP_SOURCES = ("train",)
    PROFILE_SOURCE = "profile"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._report_lines_left = 0
        self._report_values: dict[str, float] = {}

    def read(self, line: Line) -> Iterator[Observation]:
        text = line.text
        if _find_closing_figure(text):
            self._read_closing_figures(line)
        tag = _TAG.search(text)
        if tag:
            if tag[1] == "profile":
                yield ProfileLine(self.context.redact(text[tag.start() :]))
            yield from self._read_tagged(tag[1], text[tag.end() :], line)
        elif _REPORT in text:
            self._report_lines_left = _REPORT_LINES
            self._report_values = {}
            yield ProfileLine(self.context.redact(text[text.index(_REPORT) :]))
            self._read_report_line(text.partition(_REPORT)[2])
        elif self._report_lines_left and text.strip() and "%|" not in text:
            if "{'" in text or "Traceback" in text:
                self._report_lines_left = 0
            else:
                self._report_lines_left -= 1
                self.context.attempts.extend_ending(line.end)
                yield ProfileLine(self.context.redact(text))
                self._read_report_line(text)
        self.wants_every_line = self._report_lines_left > 0

    def _read_closing_figures(self, line: Line) -> None:
        for key, pattern in _CLOSING_FIGURES.items():
            match = pattern.search(line.text)
            value = to_number(match[1]) if match else None
            if value is not None:
                self.reported[key] = value
                self.context.attempts.extend_ending(line.end)

    def _read_tagged(self, tag: str, text: str, line: Line) -> Iterator[Observation]:
        """Read the text after a tag. Only a profile line may lack a step."""
        step = total = None
        match = _find_step(text)
        if match:
            step, total = to_step(match[1]), to_step(match[2])
            text = text[: match.start()] + text[match.end() :]
        elif tag != "profile":
            return
        pairs = [pair for pair in read_pairs(text, redact=self.context.redact) if pair[0] != "rank"]
        if tag == "eval":
            yield Evaluation(line.time)
        elif step is not None:
            if tag == "train":
                self.context.attempts.progress(tag, step, line.end, may_restart=True)
            epoch = _find_epoch(text)
            yield Tick(tag, step, line.time, bool(pairs), total, int(epoch[1]) if epoch else None)
        values = [(f"{tag}/{name}", value) for name, value in pairs]
        if step is None:
            yield from (Readings({key: value}, NO_STEP, line.time) for key, value in values)
        else:
            yield from readings(first_values(values), step, line.time)

    def _read_report_line(self, text: str) -> None:
        if _find_closing_figure(text):
            return
        for name, value in read_pairs(text, need_unit=True, redact=self.context.redact):
            key = f"reported/profile/{name}"
            if self._report_values.setdefault(key, value) == value:
                self.reported[key] = value
            else:
                # One name has two values, under two headings. Either would be a guess, so drop it.
                # NaN equals nothing, so no later value brings it back.
                self._report_values[key] = math.nan
                self.reported.pop(key, None)
