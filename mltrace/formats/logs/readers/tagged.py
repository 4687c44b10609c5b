"""Lines that announce themselves: `[train]`, `[profile]`, the profiling report, closing figures."""

import re
from collections.abc import Callable, Iterator

from mltrace.formats.logs import fields
from mltrace.formats.logs.attempts import Attempts
from mltrace.formats.logs.observations import (
    NO_STEP,
    NUMBER,
    VALUE,
    Evaluation,
    Line,
    Observation,
    ProfileLine,
    Reading,
    Tick,
    to_number,
    to_step,
)

# Any word of a line can end up in a metric's name, which is uploaded.
Redact = Callable[[str], str]

_PAIR = re.compile(rf"(?:=|: ) *(?P<value>{VALUE}){fields.UNIT}(?![\w.:/%\-]*\w|,\d)")
_LABEL = re.compile(r"\s*([A-Za-z][\w ]*?) *: +(?=[A-Za-z])")
_STEP = re.compile(
    r"(?<![\w/])(?<![a-z] )(?:global_)?step(?: *[=:] *| +)"
    r"(\d{1,3}(?:,\d{3}){1,4}|\d{1,15})(?:/([\d,]+))?"
    r"\b(?!\.\d| ?m?s\b)",
    re.IGNORECASE,
)
_EPOCH = re.compile(r"(?<![\w/])epoch[ =:]+(\d{1,9})(?![\w.])", re.IGNORECASE)
_TAG = re.compile(r"\[(train|eval|profile)\]")
_REPORT = "[PROFILING REPORT]"
_REPORT_LINES = 20
_FIGURES = {
    "reported/avg_sec_per_step": re.compile(rf"Avg sec/step: +({NUMBER})"),
    # Not "Warmup Steps: 5".
    "reported/steps": re.compile(r"(?<![A-Za-z] )(?<!\w)Steps: +(\d[\d,]*\d|\d)(?![\d%])"),
    "reported/elapsed_s": re.compile(rf"Elapsed: +({NUMBER}) ?s"),
}


def read_pairs(
    text: str, need_unit: bool = False, redact: Redact = str
) -> Iterator[tuple[str, float]]:
    """Each `name=value` or `name: value`, named with its unit: `fwd: 12 ms` is `fwd_ms`.

    After a label, as in `data: mean=3ms p95=9ms`, names begin with the label.
    """
    label = _LABEL.match(text)
    first = _PAIR.search(text)
    if label and first and first.start() < label.end():
        label = None  # As in `loss: nan`.
    start = label.end() if label else 0
    for pair in _PAIR.finditer(text, start):
        name = fields.name_before(text[start : pair.start()])
        value, start = to_number(pair["value"]), pair.end()
        if not name or value is None:
            continue
        key = fields.series_name(redact(f"{label[1]} {name}" if label else name), pair["unit"])
        if not need_unit or pair["unit"] or fields.ends_in_unit(key):
            yield key, value


class TaggedReader:
    MARKERS = ("[train]", "[eval]", "[profile]", _REPORT, "sec/step:", "Steps:", "Elapsed:")

    def __init__(self, redact: Redact, attempts: Attempts) -> None:
        self._attempts = attempts
        self._redact = redact
        self.reported: dict[str, float] = {}
        self._report_lines = 0
        self._report: dict[str, float] = {}

    @property
    def in_report(self) -> bool:
        return self._report_lines > 0

    def read(self, line: Line) -> Iterator[Observation]:
        text = line.text
        for key, figure in _FIGURES.items():
            if (match := figure.search(text)) and (value := to_number(match[1])) is not None:
                self.reported[key] = value
                self._attempts.trails(line.end)
        if tag := _TAG.search(text):
            if tag[1] == "profile":
                yield ProfileLine(self._redact(text[tag.start() :]))
            for seen in _series(tag[1], text[tag.end() :], line.last_byte, self._redact):
                if isinstance(seen, Tick) and seen.source == "train":
                    self._attempts.progress(seen.source, seen.step, line.end, may_wrap=True)
                yield seen
        elif _REPORT in text:
            self._report_lines, self._report = _REPORT_LINES, {}
            yield ProfileLine(self._redact(text[text.index(_REPORT) :]))
            self._read_report(text.partition(_REPORT)[2])
        elif self.in_report and text.strip() and "%|" not in text:
            if "{'" in text or "Traceback" in text:
                self._report_lines = 0
            else:
                self._report_lines -= 1
                self._attempts.trails(line.end)
                yield ProfileLine(self._redact(text))
                self._read_report(text)

    def _read_report(self, text: str) -> None:
        if any(figure.search(text) for figure in _FIGURES.values()):
            return
        for name, value in read_pairs(text, need_unit=True, redact=self._redact):
            key = f"reported/profile/{name}"
            if self._report.setdefault(key, value) == value:
                self.reported[key] = value
            else:
                # One name under two headings: either value would be a guess.
                self._report[key] = float("nan")
                self.reported.pop(key, None)


def _series(tag: str, text: str, time: float | None, redact: Redact) -> Iterator[Observation]:
    match = _STEP.search(text) or re.search(r"(?<![\w/])step=(\d{1,15})(?:/(\d+))?(?![\w.])", text)
    step = to_step(to_number(match[1])) if match else None
    if match:
        text = text[: match.start()] + text[match.end() :]
    elif tag != "profile":
        return
    pairs = [pair for pair in read_pairs(text, redact=redact) if pair[0] != "rank"]
    if tag == "eval":
        yield Evaluation(time)
    elif step is not None:
        total = to_step(to_number(match[2] or "")) if match else None
        epoch = _EPOCH.search(text)
        yield Tick(tag, step, time, bool(pairs), total, int(epoch[1]) if epoch else None)
    for key, value in pairs:
        yield Reading(f"{tag}/{key}", value, NO_STEP if step is None else step, time)
