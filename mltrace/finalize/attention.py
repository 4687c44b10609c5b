"""Finalize an attention profile: keep its tables, check their coverage, and draw them."""

import json
from collections import Counter
from contextlib import suppress

from mltrace.analysis.kernels import attention, coverage
from mltrace.analysis.kernels.coverage import Coverage
from mltrace.analysis.part import Part
from mltrace.formats.attention import AttentionRow, read_attention
from mltrace.formats.text import FormatError
from mltrace.record import tag_names
from mltrace.record.files import replacing, write_json, write_text
from mltrace.record.model import Attention
from mltrace.record.rundir import ATTENTION_TABLES, RunDir
from mltrace.record.secrets.redact import Redactor

_SHARED_PAGES = (
    "In Frontier's standard decode all sequences share their KV pages, so large batches look too "
    "fast: 31 us for 70 at batch 128 on an H100. Its true-mixed rows and engine=builtin do not."
)


def _read(
    run: RunDir, folder: str, redactor: Redactor
) -> tuple[list[list[AttentionRow]], list[str]]:
    """The rows of each table, and why any could not be read."""
    tables, faults = [], []
    for name in ATTENTION_TABLES:
        path, rows = run.out / folder / name, list[AttentionRow]()
        if path.is_file():
            text = path.read_text(errors="replace")
            # A last line without its end was cut short by a kill.
            text = redactor.text(text[: text.rfind("\n") + 1])
            write_text(run.artifacts.attention / name, text)
            try:
                rows.extend(read_attention(text.splitlines(keepends=True)))
            except FormatError as error:
                faults.append(f"{name} cannot be read: {error}")
        tables.append(rows)
    return tables, faults


def _draw(run: RunDir, rows: list[AttentionRow]) -> None:
    from mltrace.report.attention import figures

    for name, figure in figures(rows).items():
        with replacing(run.artifacts.attention / f"{name}.png") as scratch:
            figure.savefig(scratch, format="png", dpi=110)


def examine(run: RunDir, asked: Attention, redactor: Redactor) -> Part:
    (standard, mixed, combined), faults = _read(run, asked.folder, redactor)
    rows = standard + mixed
    covered = Coverage.of(asked.grid, rows)
    faults += filter(None, [covered.gap()])
    if not faults and not rows:
        faults.append("the tables hold no row")
    repeated = Counter(row.cell for row in combined) == Counter(row.cell for row in rows)
    if not faults and not repeated and (asked.grid or combined):
        faults.append(
            f"{ATTENTION_TABLES[2]} has {len(combined)} rows, not the others' {len(rows)}"
        )
    paths = {"standard_path": ATTENTION_TABLES[0], "true_mixed_path": ATTENTION_TABLES[1]}
    facts = {"complete": not faults, **paths, **coverage.counts(rows)}
    write_json(
        run.artifacts.coverage, facts | {"combined_rows": len(combined), **covered.as_json()}
    )

    # Rows beyond the grid would make two runs of one config differ.
    unexpected = set(covered.unexpected)
    rows = [row for row in rows if row.cell not in unexpected]
    metrics, notes = attention.cross_check(rows)
    metrics |= attention.headline(rows, covered.lacking)
    metrics["attention/shapes"] = len(covered.wanted) - len(covered.lacking)
    if asked.grid:
        metrics["attention/coverage_pct"] = 100 * metrics["attention/shapes"] / len(covered.wanted)
    with suppress(OSError, ValueError):
        engine = json.loads(run.attention_engine.read_bytes())
        metrics |= {f"attention/{key}": value for key, value in engine.items()}
    pages = "shared" if asked.engine == "frontier" else "distinct"
    tags = {tag_names.KV_PAGES: pages} if asked.engine else {}
    if warning := attention.impossible_rates(rows):
        notes.insert(0, warning)
        tags[tag_names.ROOFLINE] = "withheld"
        metrics = {k: v for k, v in metrics.items() if not k.startswith("attention/ceiling_")}
    for rule, count in Counter(covered.skipped.values()).items():
        notes.append(f"{count} shapes were skipped: {rule}.")
    if asked.engine == "frontier":
        notes.append(_SHARED_PAGES)
    decodes = (cell.decode[0].cached for cell in covered.wanted if cell.kind == "decode")
    if (kv_length := max(decodes, default=None)) is not None:
        tags[tag_names.CURVE_KV_LENGTH] = str(kv_length)
    _draw(run, rows)
    curves = list(attention.curves(rows, kv_length))
    return Part(metrics, tags, notes, "; ".join(faults) or None, curves)
