"""The summary of a log: a training's, a server's or a serving benchmark's."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mltrace.analysis import serving
from mltrace.analysis.outcome import judge_log, notes_on_log
from mltrace.analysis.training.progress import Training
from mltrace.commands.inspection.summary import Summary
from mltrace.formats.logs import attempts
from mltrace.formats.logs.observations import Reading, original_key
from mltrace.formats.logs.readers.server import PREFIX
from mltrace.formats.serving import TABLE_TITLE, read_benchmark_table
from mltrace.formats.text import FormatError, open_text
from mltrace.record.model import Hints
from mltrace.record.secrets.redact import Redactor

_PIECE_CHARS = 1 << 20
_TABLE_CHARS = 20_000
_PEAKS = ("gen_throughput", "running_requests", "queued_requests", "token_usage")
_BY_LINE = {"by_line/loss": "train/loss", "by_line/eval_loss": "eval/loss"}


@dataclass
class _Series:
    last: dict[str, float] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, reading: Reading) -> None:
        key = original_key(reading.key)
        self.last[key] = reading.value
        self.peaks[key] = max(self.peaks.get(key, -math.inf), reading.value)
        self.counts[key] += 1


class _Pieces:
    """A log's pieces, noting on the way the text of its last benchmark table."""

    def __init__(self, path: Path) -> None:
        self.table, self.tables = "", 0
        self._path = path

    def __iter__(self) -> Iterator[bytes]:
        self.table, self.tables = "", 0
        with open_text(self._path) as file:
            while text := file.read(_PIECE_CHARS) + file.readline(_TABLE_CHARS):
                if (at := text.rfind(TABLE_TITLE)) >= 0:
                    self.table = text[at : at + _TABLE_CHARS]
                    self.tables += text.count(TABLE_TITLE)
                elif self.table:
                    self.table += text[: _TABLE_CHARS - len(self.table)]
                # Text copied from a web page has no-break spaces.
                yield text.replace("\xa0", " ").encode()


def _last_values(series: _Series, overflowed: bool) -> dict[str, float]:
    """A loss whose step stayed unknown is the last one all the same."""
    last = {key: value for key, value in series.last.items() if key not in _BY_LINE}
    if overflowed:
        last = {key: v for key, v in last.items() if not key.startswith(("train/", "eval/"))}
    for unplaced, key in _BY_LINE.items():
        if series.counts[unplaced] > series.counts[key]:
            last[key] = series.last[unplaced]
    return last


def _of_server(series: _Series, lines: Counter[str]) -> dict[str, float]:
    peaks = {name: series.peaks.get(PREFIX + name) for name in _PEAKS}
    metrics = {f"{PREFIX}peak_{name}": peak for name, peak in peaks.items() if peak is not None}
    kinds = [kind for kind in ("Decode", "Prefill") if lines[kind]]
    return metrics | {f"{PREFIX}{kind.lower()}_lines": lines[kind] for kind in kinds}


def _read(pieces: Iterable[bytes]) -> tuple[Training, _Series]:
    training, series = Training(Hints(), Redactor()), _Series()
    for seen in training.read((piece, None) for piece in pieces):
        if isinstance(seen, Reading):
            series.add(seen)
    return training, series


def of_log(path: Path) -> Summary:
    training, series = _read(pieces := _Pieces(path))
    if start := training.log.attempts.start:
        training, series = _read(attempts.skipping(pieces, start))
    log, (outcome, cause) = training.log, judge_log(training)
    table = read_benchmark_table(pieces.table.splitlines())
    speed = training.speed(0)
    metrics = _last_values(series, log.trainer.overflowed) | speed.metrics | log.reported
    metrics |= _of_server(series, log.server.lines)
    notes = [attempts.SEVERAL] * bool(start) + log.remarks + notes_on_log(training)
    notes += [attempts.FAILED_LATE] * log.attempts.failed_after_finishing
    if table:
        metrics |= serving.summarise({"": [table]}).metrics
        notes += [serving.several_results(pieces.tables)] * (pieces.tables > 1)
    if not (metrics or outcome):
        raise FormatError(
            "it is no GPU trace, ncu report, attention CSV, serving result or known log; if it is "
            "a GPU trace, name its columns with --columns"
        )
    if speed.metrics and "steps" not in speed.metrics:
        notes += speed.notes[-1:]
    losses = max(series.counts["train/loss"], series.counts["by_line/loss"])
    if (table or log.server.lines) and not losses:
        name, rows = "server-log", log.server.lines.total()
    else:
        name, rows = "train-log", losses
    verdict = f"outcome: {outcome or 'unknown'}{f' ({cause})' if cause else ''}"
    return Summary(name, rows, metrics, {"outcome": outcome, "cause": cause}, verdict, notes)
