"""`mltrace inspect`: summarise one file, whose format is told from its content."""

import json
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mltrace.analysis import attention, coverage, kernels, serving
from mltrace.analysis.outcome import judge_log
from mltrace.analysis.training import Training
from mltrace.errors import UsageError
from mltrace.formats.attention import COLUMN, Row, read_attention
from mltrace.formats.delimited import find_header
from mltrace.formats.ncu import report, table
from mltrace.formats.ncu.launch import Launch
from mltrace.formats.observations import Reading
from mltrace.formats.serving import is_summary, read_records
from mltrace.formats.text import FormatError, open_text
from mltrace.probes import ncu
from mltrace.record.model import Hints
from mltrace.record.redact import Redactor
from mltrace.report.console import say, show
from mltrace.report.kernels import shape_table
from mltrace.report.layout import columns

_PIECE = 1 << 20


@dataclass(frozen=True)
class Summary:
    format: str
    rows: int
    metrics: dict[str, float]
    # Further keys of the JSON, and what a person is shown in their place.
    extra: dict[str, Any] = field(default_factory=dict)
    text: str = ""
    notes: list[str] = field(default_factory=list)


def _of_launches(name: str, launches: list[Launch]) -> Summary:
    shapes = kernels.shapes(launches)
    if not shapes:
        raise FormatError("it holds no kernel launch; check ncu's kernel filter")
    metrics = kernels.headline(shapes[0].typical)
    listed = [
        {"name": one.name, "grid": one.grid, "duration_ns": kernels.duration_ns(one)}
        for one in launches
    ]
    bound = kernels.bound(metrics)
    text = f"{shape_table(shapes)}\n\nThe first of these{f' is bound by {bound}' if bound else ':'}"
    return Summary(name, len(launches), metrics, {"kernels": listed}, text)


def _read_report(path: Path) -> list[Launch]:
    # ncu notices every truncation, but it cannot read the reports of a later version.
    program, failure = ncu.find(), None
    try:
        if program:
            return table.read_table(ncu.export(program, path, "raw").splitlines(keepends=True))
    except FormatError as error:
        failure = error
    try:
        return report.read_report(path)
    except ImportError:
        needs = FormatError("reading a report needs ncu on PATH, or `pip install ncu-report`")
        raise failure or needs from None


def _of_results(text: str) -> Summary:
    records, cut_short = read_records(text)
    part = serving.summarise({"": records})
    if not part.metrics.keys() - {"client/requests", "client/failed"}:
        raise FormatError("its records hold no numbers")
    notes = part.notes + ["The last record is cut short, and was left out."] * cut_short
    each = [serving.summarise({"": [record]}).metrics for record in records if is_summary(record)]
    return Summary("serving-results", len(records), part.metrics, {"benchmarks": each}, notes=notes)


def _of_attention(rows: list[Row], width: int) -> Summary:
    if not attention.latencies_us(rows):
        raise FormatError("it has no row with a time_stats.attn_decode or attn_prefill median")
    if len({row.setup for row in rows}) > 1:
        raise FormatError("it mixes back ends, models or precisions; give each a file of its own")
    notes = []
    if phantoms := sum(bool(row.phantoms) for row in rows):
        notes.append(f"{phantoms} rows time a phase that they do not have; that is left out.")
    if unmeasured := sum(row.latency_ms is None for row in rows):
        notes.append(f"{unmeasured} rows have no time, so their phase and TP size get no figure.")
    kinds = Counter(row.cell.kind for row in rows)
    text = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    extra = {"columns": width, **coverage.counts(rows)}
    return Summary("attention-csv", len(rows), attention.headline(rows), extra, text, notes)


def _of_log(path: Path) -> Summary:
    training = Training(Hints(), Redactor())
    last: dict[str, float] = {}
    steps = set()
    with open_text(path) as file:
        pieces = ((text.encode(), None) for text in iter(lambda: file.read(_PIECE), ""))
        for seen in training.read(pieces):
            if isinstance(seen, Reading) and not seen.key.startswith("by_line/"):
                last[seen.key] = seen.value
                steps.update([seen.step] * (seen.key == "train/loss"))
    outcome, cause = judge_log(training)
    if not (last or training.log.reported or outcome):
        raise FormatError(
            "it is no ncu report, attention CSV, serving result or known training log"
        )
    metrics = last | training.speed(0).metrics | training.log.reported
    verdict = f"outcome: {outcome or 'unknown'}{f' ({cause})' if cause else ''}"
    extra = {"outcome": outcome, "cause": cause}
    return Summary("train-log", len(steps), metrics, extra, verdict, training.log.trainer.notes)


def summarise(path: Path) -> Summary:
    with path.open("rb") as binary:
        if binary.read(4) == report.MAGIC or path.suffix in (".ncu-rep", ".ncu-repz"):
            return _of_launches("ncu-report", _read_report(path))
    with open_text(path) as file:
        head = file.read(_PIECE)
        if head.lstrip()[:1] in ("{", "[") and head.lstrip("[{ \t\r\n").startswith('"'):
            return _of_results(head + file.read())
        if header := find_header(iter(head.splitlines()), COLUMN):
            file.seek(0)
            return _of_attention(list(read_attention(file)), len(header.keys))
        # The program's own output can come before ncu's table.
        file.seek(0)
        if any(map(table.has_header, iter(lambda: file.readline(_PIECE), ""))):
            file.seek(0)
            return _of_launches("ncu-csv", table.read_table(file))
    return _of_log(path)


def inspect(path: Path, as_json: bool, names: str | None, interval_s: float | None) -> int:
    try:
        summary = summarise(path)
    except FormatError as error:
        raise UsageError(f"Cannot read {path}: {str(error).rstrip('.')}.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Name a file.") from error
    metrics = {key: value for key, value in summary.metrics.items() if math.isfinite(value)}
    for note in summary.notes:
        say(note)
    if as_json:
        facts = {"format": summary.format, "rows": summary.rows, "metrics": metrics}
        show(json.dumps(facts | summary.extra, indent=1))
    else:
        rows = ([key, f"{value:,.10g}"] for key, value in metrics.items())
        parts = (f"{summary.format}, {summary.rows} rows", summary.text)
        show("\n\n".join(filter(None, (*parts, columns(["metric", "value"], rows, left=1)))))
    return 0
