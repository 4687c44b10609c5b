"""`mltrace inspect`: summarise one file, whose format is told from its content."""

import json
import math
from pathlib import Path

from mltrace.commands.inspection import logs, monitor_files, tables
from mltrace.commands.inspection.summary import Summary
from mltrace.errors import UsageError
from mltrace.formats.detect import TRACES, Format, detect
from mltrace.formats.text import FormatError
from mltrace.report.console import say, show
from mltrace.report.layout import columns

_READERS = {
    Format.NCU_REPORT: tables.of_ncu_report,
    Format.NCU_CSV: tables.of_ncu_table,
    Format.ATTENTION_CSV: tables.of_attention,
    Format.SERVING_RESULTS: tables.of_results,
    Format.LOG: logs.of_log,
}


def summarise(path: Path, names: str | None = None, interval_s: float | None = None) -> Summary:
    """`names` and `interval_s` are --columns and --interval, which only GPU traces have use for."""
    found = detect(path, names)
    if found in TRACES:
        return monitor_files.of_trace(path, found, names, interval_s)
    return _READERS[found](path)


def inspect(path: Path, as_json: bool, names: str | None, interval_s: float | None) -> int:
    try:
        summary = summarise(path, names, interval_s)
    except FormatError as error:
        raise UsageError(f"Cannot read {path}: {str(error).rstrip('.')}.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}. Name a file.") from error
    metrics = {key: value for key, value in summary.metrics.items() if math.isfinite(value)}
    for note in summary.notes:
        say(note)
    if as_json:
        facts = {"format": summary.format, "rows": summary.rows, "metrics": metrics}
        show(json.dumps(facts | summary.extra | {"notes": summary.notes}, indent=1))
    else:
        rows = ([key, f"{value:,.10g}"] for key, value in metrics.items())
        parts = (f"{summary.format}, {summary.rows} rows", summary.text)
        show("\n\n".join(filter(None, (*parts, columns(["metric", "value"], rows, left=1)))))
    return 0
