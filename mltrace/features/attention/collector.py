"""The collector of an attention job: keep its tables, check their coverage, and draw them."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mltrace.analysis.part import Part, without
from mltrace.features.attention import coverage
from mltrace.features.attention import figures as attention
from mltrace.features.attention.coverage import Coverage
from mltrace.features.attention.table import AttentionRow, read_attention
from mltrace.finalize.collector import Collector
from mltrace.finalize.evidence import Evidence
from mltrace.formats.text import FormatError
from mltrace.record import tag_names
from mltrace.record.files import replacing, write_json, write_text
from mltrace.record.model import Attention
from mltrace.record.notes import doubt
from mltrace.record.rundir import ATTENTION_TABLES, RunDir
from mltrace.record.secrets.redact import Redactor

_STANDARD, _MIXED, _COMBINED = ATTENTION_TABLES
_SHARED_PAGES = (
    "In Frontier's standard decode all sequences share their KV pages, so large batches look too "
    "fast: 31 us instead of 70 at batch 128 on an H100. Its true-mixed rows and engine=builtin do "
    "not share pages."
)


def _read_table(run: RunDir, path: Path, redactor: Redactor) -> Iterator[AttentionRow]:
    """Keep the table as an artifact, and yield its rows. A missing table has none."""
    if path.is_file():
        text = path.read_text(errors="replace")
        # A last line without a line break was cut short by a kill.
        text = redactor.text(text[: text.rfind("\n") + 1])
        write_text(run.artifacts.attention / path.name, text)
        yield from read_attention(text.splitlines(keepends=True))


def _check_tables(
    asked: Attention, rows: list[AttentionRow], combined: list[AttentionRow]
) -> str | None:
    """Return a fault if there are no rows, or if the combined table does not repeat them."""
    if not rows:
        return "the tables hold no row"
    agrees = Counter(row.cell for row in combined) == Counter(row.cell for row in rows)
    # Tables that were imported without their grid may come without the combined one.
    if not agrees and (asked.grid or combined):
        return f"{_COMBINED} has {len(combined)} rows, not the others' {len(rows)}"
    return None


def _draw(run: RunDir, rows: list[AttentionRow], covered: Coverage) -> None:
    # matplotlib is slow to import, and most runs do not need it here.
    from mltrace.features.attention.charts import figures

    for name, figure in figures(rows, map(str, covered.lacking)).items():
        with replacing(run.artifacts.attention / f"{name}.png") as scratch:
            figure.savefig(scratch, format="png", dpi=110)


def _summarise(run: RunDir, asked: Attention, covered: Coverage, rows: list[AttentionRow]) -> Part:
    """Return the metrics, tags, notes and curves of the rows."""
    metrics, notes = attention.cross_check(rows)
    metrics |= attention.headline(rows, covered.lacking)
    shapes = len(covered.wanted) - len(covered.lacking)
    metrics[attention.SHAPE_COUNT] = shapes
    if asked.grid:
        metrics["attention/coverage_pct"] = 100 * shapes / len(covered.wanted)
    # Only the built-in engine writes this file.
    with suppress(OSError, ValueError):
        engine_figures = json.loads(run.attention_engine.read_bytes())
        metrics |= {f"attention/{key}": value for key, value in engine_figures.items()}
    for rule, count in Counter(covered.skipped.values()).items():
        notes.append(f"{count} shapes were skipped: {rule}.")
    tags = {}
    if asked.engine == "frontier":
        tags[tag_names.KV_PAGES] = "shared"
        notes.append(doubt(_SHARED_PAGES))
    elif asked.engine:
        tags[tag_names.KV_PAGES] = "distinct"
    warning = attention.impossible_rates(rows)
    if warning:
        notes.insert(0, warning)
        tags[tag_names.ROOFLINE] = "withheld"
        metrics = without(metrics, "attention/ceiling_")
    # The decode curve is drawn at the longest KV length.
    kv_lengths = [cell.decode[0].cached for cell in covered.wanted if cell.kind == "decode"]
    if kv_lengths:
        tags[tag_names.CURVE_KV_LENGTH] = str(max(kv_lengths))
    curves = list(attention.curves(rows, max(kv_lengths, default=None)))
    return Part(metrics, tags, notes, curves=curves)


def examine(run: RunDir, asked: Attention, redactor: Redactor) -> Part:
    """Read the tables that the engine wrote. The run is invalid unless they cover its grid."""
    tables: dict[str, list[AttentionRow]] = {name: [] for name in ATTENTION_TABLES}
    faults = []
    for name, table in tables.items():
        try:
            # The rows before a damaged one are kept.
            table.extend(_read_table(run, run.out / asked.folder / name, redactor))
        except FormatError as error:
            faults.append(f"{name} cannot be read: {error}")
    rows = tables[_STANDARD] + tables[_MIXED]
    covered = Coverage(asked.grid, rows)
    faults += filter(None, [covered.gap()])
    invalid = "; ".join(faults) or _check_tables(asked, rows, tables[_COMBINED])
    facts = {"complete": not invalid, "standard_path": _STANDARD, "true_mixed_path": _MIXED}
    facts |= coverage.counts(rows) | {"combined_rows": len(tables[_COMBINED])}
    write_json(run.artifacts.coverage, facts | covered.as_json())
    # Rows outside the grid would make two runs of one config differ.
    unexpected = set(covered.unexpected)
    rows = [row for row in rows if row.cell not in unexpected]
    _draw(run, rows, covered)
    return replace(_summarise(run, asked, covered, rows), invalid=invalid)


def collect(evidence: Evidence) -> Part:
    asked = evidence.run.header.hints.attention
    return examine(evidence.run, asked, evidence.redactor) if asked else Part()


COLLECTORS = [Collector("reading the attention tables", collect, kinds=("attention",))]
