"""Summaries of the files that are held in memory whole: ncu's, attention CSVs, serving results."""

import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

from mltrace.analysis import serving
from mltrace.analysis.kernels import attention, coverage
from mltrace.analysis.kernels import ncu as kernels
from mltrace.commands.inspection.summary import Summary
from mltrace.formats.attention import COLUMN, read_attention
from mltrace.formats.delimited import find_header
from mltrace.formats.detect import Format
from mltrace.formats.ncu import compressed, report, table
from mltrace.formats.ncu.launch import Launch
from mltrace.formats.serving import is_summary, read_records
from mltrace.formats.text import FormatError, open_text, table_lines
from mltrace.probes import ncu
from mltrace.report.kernels import shape_table

# Each keeps its reader under 1 GiB.
MAX_NCU_ROWS = 250_000
MAX_NCU_CELLS = 2_000_000
MAX_ATTENTION_ROWS = 200_000
MAX_JSON_CHARS = 64 << 20
MAX_JSON_OBJECTS = 1_000_000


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


def of_ncu_report(path: Path) -> Summary:
    if not compressed.is_compressed(path):
        return _of_launches(Format.NCU_REPORT, _read_report(path))
    with tempfile.TemporaryDirectory(prefix="mltrace-") as scratch:
        plain = Path(scratch, "report.ncu-rep")
        compressed.unpack(path, plain)
        return _of_launches(Format.NCU_REPORT, _read_report(plain))


def of_ncu_table(path: Path) -> Summary:
    with open_text(path) as file:
        launches = table.read_table(table_lines(file), MAX_NCU_ROWS, MAX_NCU_CELLS)
    return _of_launches(Format.NCU_CSV, launches)


def of_results(path: Path) -> Summary:
    with open_text(path) as file:
        text = file.read(MAX_JSON_CHARS + 1)
    if len(text) > MAX_JSON_CHARS or text.count("{") > MAX_JSON_OBJECTS:
        limits = f"{MAX_JSON_CHARS >> 20} MiB or {MAX_JSON_OBJECTS:,} objects"
        raise FormatError(f"it has over {limits} of JSON; split it")
    records, cut_short = read_records(text)
    part = serving.summarise({"": records})
    if not part.metrics.keys() - {"client/requests", "client/failed"}:
        raise FormatError("its records hold no numbers")
    notes = part.notes + ["The last record is cut short, and was left out."] * cut_short
    if part.invalid:
        notes.append(f"The results are not valid: {part.invalid}.")
    each = [serving.summarise({"": [record]}).metrics for record in records if is_summary(record)]
    return Summary(
        Format.SERVING_RESULTS, len(records), part.metrics, {"benchmarks": each}, notes=notes
    )


def of_attention(path: Path) -> Summary:
    with open_text(path) as file:
        header = find_header(table_lines(file), COLUMN)
        file.seek(0)
        rows = list(islice(read_attention(table_lines(file)), MAX_ATTENTION_ROWS + 1))
    if len(rows) > MAX_ATTENTION_ROWS:
        raise FormatError(f"it has over {MAX_ATTENTION_ROWS:,} rows; split it")
    if not attention.latencies_us(rows):
        raise FormatError("it has no row with a time_stats.attn_decode or attn_prefill median")
    if len({row.setup for row in rows}) > 1:
        raise FormatError("it mixes back ends, models or precisions; give each a file of its own")
    notes = []
    if phantoms := sum(bool(row.phantoms) for row in rows):
        notes.append(f"{phantoms} rows time a phase that they do not have; that is left out.")
    if unmeasured := sum(row.latency_ms is None for row in rows):
        notes.append(f"{unmeasured} rows have no time, so their phase and TP size get no figure.")
    notes += filter(None, [attention.impossible_rates(rows)])
    kinds = Counter(row.cell.kind for row in rows)
    text = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    extra = {"columns": header and len(header.keys), **coverage.counts(rows)}
    return Summary(Format.ATTENTION_CSV, len(rows), attention.headline(rows), extra, text, notes)
