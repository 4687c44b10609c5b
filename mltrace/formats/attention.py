"""Attention CSVs: Frontier's, Vidur's and the built-in engine's. Their times are milliseconds."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mltrace.formats.delimited import read_rows
from mltrace.formats.text import FormatError

COLUMN = "num_tensor_parallel_workers"
_TRUTH = {"true": True, "1": True, "1.0": True, "yes": True}
_TRUTH |= {"false": False, "0": False, "0.0": False, "no": False}
_SETUP = ("attention_backend", "n_q_head", "n_kv_head", "block_size", "profiling_precision")
_DERIVED = ("gb_per_s", "tflop_per_s", "bandwidth_pct", "flops_pct", "do_bench_median")


class SequenceGroup(NamedTuple):
    """Sequences that each add `tokens` to `cached` ones."""

    sequences: int
    tokens: int
    cached: int


class Cell(NamedTuple):
    """A shape. `kind` is decode, prefill, mixed (both in one batch) or uneven (prefills only)."""

    kind: str
    tp: int
    prefill: tuple[SequenceGroup, ...] = ()
    decode: tuple[SequenceGroup, ...] = ()

    @property
    def phases(self) -> list[str]:
        return ["prefill"] * bool(self.prefill) + ["decode"] * bool(self.decode)

    def __str__(self) -> str:
        parts = [
            f"prefill {g.sequences}x{g.tokens}{f' kv={g.cached}' if g.cached else ''}"
            for g in self.prefill
        ]
        parts += [f"decode batch={g.sequences} kv={g.cached}" for g in self.decode]
        return f"tp={self.tp} {' + '.join(parts)}"


@dataclass(frozen=True)
class AttentionRow:
    cell: Cell
    # By phase, of those that the shape has and that have a time: "ms", and our engine's rates.
    timings: dict[str, dict[str, float]]
    # The engine's reason for giving no time.
    problem: str | None
    # Phases that the shape lacks but the row gives a time for: that of the timer itself.
    phantoms: list[str]
    # What was timed, beside the shape: the back end, the model and the precision.
    setup: tuple[str, ...]

    @property
    def latency_ms(self) -> float | None:
        """Of all its phases together; None unless all were measured."""
        complete = len(self.timings) == len(self.cell.phases)
        return sum(timing["ms"] for timing in self.timings.values()) if complete else None


class _Cells:
    def __init__(self, cells: Mapping[str, str]) -> None:
        self._cells = cells

    def _bad(self, key: str) -> ValueError:
        text = self._cells.get(key)
        return ValueError(f"no column {key}" if text is None else f"'{text[:40]}' as its {key}")

    def number(self, key: str) -> float | None:
        """These files never group digits, so a comma is a decimal one."""
        text = self._cells.get(key, "")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            if text.lower() not in ("", "-", "n/a", "na", "none", "null"):
                raise self._bad(key) from None
            return None
        return value if math.isfinite(value) else None

    def whole(self, key: str) -> int:
        value = self.number(key)
        grouped = re.fullmatch(r"\d{1,3}[.,]\d{3}", self._cells.get(key, ""))
        if value is None or value < 0 or value != int(value) or grouped:
            raise self._bad(key)
        return int(value)

    def wholes(self, key: str) -> list[int]:
        if not re.fullmatch(r"\[\s*\d+(\s*,\s*\d+)*\s*\]", self._cells.get(key, "")):
            raise self._bad(key)
        return list(map(int, re.findall(r"\d+", self._cells[key])))

    def flag(self, key: str, default: str = "") -> bool:
        truth = _TRUTH.get(self._cells.get(key, "").lower() or default)
        if truth is None:
            raise self._bad(key)
        return truth


def _groups(sequences: Iterable[tuple[int, int]]) -> tuple[SequenceGroup, ...]:
    return tuple(
        SequenceGroup(count, *sizes) for sizes, count in sorted(Counter(sequences).items())
    )


def _cell(cells: _Cells) -> Cell:
    tp = cells.whole(COLUMN)
    # Such rows also say is_prefill, and deny is_mixed_batch.
    if cells.flag("is_true_mixed_batch", "false"):
        prefills = zip(
            cells.wholes("prefill_seq_lens"), cells.wholes("prefill_kv_cache_sizes"), strict=True
        )
        decodes = ((1, cached) for cached in cells.wholes("decode_kv_cache_sizes"))
        return Cell("mixed", tp, _groups(prefills), _groups(decodes))
    batch, cached = cells.whole("batch_size"), cells.whole("kv_cache_size")
    if not cells.flag("is_prefill"):
        return Cell("decode", tp, decode=(SequenceGroup(batch, 1, cached),))
    if cells.flag("is_mixed_batch", "false"):
        return Cell("uneven", tp, _groups((tokens, cached) for tokens in cells.wholes("seq_lens")))
    return Cell("prefill", tp, (SequenceGroup(batch, cells.whole("prefill_chunk_size"), cached),))


def _row(texts: Mapping[str, str]) -> AttentionRow:
    cells = _Cells(texts)
    cell, timings = _cell(cells), {}
    for phase in ("prefill", "decode"):
        if (ms := cells.number(f"time_stats.attn_{phase}.median")) and ms > 0:
            derived = {name: cells.number(f"attn_{phase}.{name}") for name in _DERIVED}
            timings[phase] = {"ms": ms} | {k: v for k, v in derived.items() if v is not None}
    status = texts.get("status", "ok")
    return AttentionRow(
        cell,
        {phase: timing for phase, timing in timings.items() if phase in cell.phases},
        None if status.lower() in ("ok", "") else status,
        [phase for phase in timings if phase not in cell.phases],
        tuple(texts.get(key, "").lower().partition(",")[0].removesuffix(".0") for key in _SETUP),
    )


def read_attention(lines: Iterable[str]) -> Iterator[AttentionRow]:
    for number, texts in read_rows(lines, COLUMN):
        try:
            yield _row(texts)
        except ValueError as error:
            raise FormatError(f"row {number} has {error}; correct or delete it") from error
