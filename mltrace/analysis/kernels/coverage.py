"""Which cells of the configured grid an attention profile has measured."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from mltrace.formats.attention import AttentionRow, Cell, SequenceGroup
from mltrace.record.model import AttentionGrid


def _cells(grid: AttentionGrid, tp: int) -> Iterator[Cell]:
    for batch, cached in product(grid.decode_batches, grid.decode_kv_lengths):
        yield Cell("decode", tp, decode=(SequenceGroup(batch, 1, cached),))
    for tokens in grid.prefill_lengths:
        yield Cell("prefill", tp, (SequenceGroup(1, tokens, 0),))
    for prefills, tokens, decodes, cached in product(
        grid.mixed_prefill_batches,
        grid.mixed_prefill_lengths,
        grid.mixed_decode_batches,
        grid.mixed_decode_kv_lengths,
    ):
        prefill = SequenceGroup(prefills, tokens, grid.mixed_prefill_kv_length)
        yield Cell("mixed", tp, (prefill,), (SequenceGroup(decodes, 1, cached),))


def expected(grid: AttentionGrid) -> tuple[list[Cell], dict[Cell, str]]:
    """The cells to be measured; and those skipped, each with its rule."""
    wanted, skipped = [], {}
    for cell in (cell for tp in grid.tp for cell in _cells(grid, tp)):
        groups = cell.prefill + cell.decode
        if any(group.tokens + group.cached > grid.max_seq_len for group in groups):
            skipped[cell] = f"longer than grid.max_seq_len={grid.max_seq_len}"
        elif cell.kind == "mixed" and sum(g.sequences for g in groups) > grid.mixed_max_batch:
            skipped[cell] = f"more sequences than grid.mixed.max_batch={grid.mixed_max_batch}"
        else:
            wanted.append(cell)
    return wanted, skipped


def counts(rows: Sequence[AttentionRow]) -> dict[str, object]:
    decode, mixed = ([r for r in rows if r.cell.kind == kind] for kind in ("decode", "mixed"))

    def by_tp(some: list[AttentionRow]) -> dict[str, int]:
        return {str(tp): n for tp, n in sorted(Counter(row.cell.tp for row in some).items())}

    return {
        "standard_rows": len(rows) - len(mixed),
        "decode_rows": len(decode),
        "decode_rows_by_tp": by_tp(decode),
        "decode_batch_sizes": sorted({row.cell.decode[0].sequences for row in decode}),
        "decode_kv_cache_sizes": sorted({row.cell.decode[0].cached for row in decode}),
        "decode_median_non_null": sum("decode" in row.timings for row in decode),
        "true_mixed_rows": len(mixed),
        "true_mixed_rows_by_tp": by_tp(mixed),
        "true_mixed_decode_median_non_null": sum("decode" in row.timings for row in mixed),
        "true_mixed_prefill_median_non_null": sum("prefill" in row.timings for row in mixed),
    }


@dataclass(frozen=True)
class Coverage:
    wanted: list[Cell]
    skipped: dict[Cell, str]
    missing: list[Cell]
    duplicate: list[Cell]
    # With the reason.
    unmeasured: dict[Cell, str]
    unexpected: list[Cell]

    @classmethod
    def of(cls, grid: AttentionGrid | None, rows: Sequence[AttentionRow]) -> "Coverage":
        """Without a grid, the shapes that have a row are those wanted."""
        wanted, skipped = expected(grid) if grid else (list({row.cell: 0 for row in rows}), {})
        seen, known = Counter(row.cell for row in rows), set(wanted)
        return cls(
            wanted,
            skipped,
            [cell for cell in wanted if cell not in seen],
            [cell for cell in wanted if grid and seen[cell] > 1],
            {
                row.cell: row.problem or "its row has no time"
                for row in rows
                if row.latency_ms is None and row.cell in known
            },
            [cell for cell in seen if cell not in known],
        )

    @property
    def lacking(self) -> set[Cell]:
        return {*self.missing, *self.unmeasured}

    def gap(self) -> str | None:
        """One line. Frontier itself plans some prefills twice, so that is no fault."""
        faults = {
            "missing": list(map(str, self.missing)),
            "unmeasured": [f"{cell}: {reason}" for cell, reason in self.unmeasured.items()],
            "duplicate": [str(cell) for cell in self.duplicate if cell.kind != "prefill"],
        }
        found = [
            f"{len(cells)} {how} ({cells[0]}{', ...' * (len(cells) > 1)})"
            for how, cells in faults.items()
            if cells
        ]
        return f"of {len(self.wanted)} shapes, {'; '.join(found)}" if found else None

    def as_json(self) -> dict[str, object]:
        return {
            "expected_rows": len(self.wanted),
            "missing": list(map(str, self.missing)),
            "duplicate": list(map(str, self.duplicate)),
            "unmeasured": {str(cell): reason for cell, reason in self.unmeasured.items()},
            "unexpected": list(map(str, self.unexpected)),
            "skipped": {str(cell): rule for cell, rule in self.skipped.items()},
        }
