"""Write the results, row by row, as the three CSV files that Frontier writes.

Frontier is a simulator of LLM serving that has its own attention profiler. Its columns and units
are kept here, so that the same tools can read both. Our own columns come after Frontier's.

- attention.csv has the "standard" shapes, which are one prefill or one decode.
- attention_true_mixed.csv has the shapes with both in one batch.
- attention_combined.csv has the rows of both files.
"""

import csv
import os
from collections.abc import Mapping
from pathlib import Path

from .shapes import Call, Shape

TableRow = dict[str, object]

STATS = ("min", "max", "mean", "median", "std", "count")
# Frontier times all of these. We time the prefill and the decode, and leave the others empty.
_OPERATIONS = ("input_reshape", "kv_cache_save", "prefill", "decode", "output_reshape")
_TIMES = [f"time_stats.attn_{name}.{stat}" for name in _OPERATIONS for stat in STATS]
_DERIVED = ("gb_per_s", "tflop_per_s", "bandwidth_pct", "flops_pct", "error", "do_bench_median")
_OWN = ["status", *(f"attn_{phase}.{name}" for phase in ("prefill", "decode") for name in _DERIVED)]


def _standard_columns(call: Call) -> TableRow:
    """Return the columns that describe a shape with one call."""
    chunk = call.tokens if call.phase == "prefill" else 0
    return {
        "batch_size": call.sequences,
        "prefill_chunk_size": chunk,
        "kv_cache_size": call.cached,
        "is_prefill": bool(chunk),
        "is_mixed_batch": False,
        "mode": "even",
        "seq_lens": [call.tokens] * call.sequences,
        "total_tokens": call.tokens * call.sequences,
        "max_seq_len": call.tokens,
        "min_seq_len": call.tokens,
        "avg_seq_len": float(call.tokens),
        "equal_seq_len": int(call.tokens * call.sequences**0.5),
        "seq_len_variance": 0.0,
        "seq_len_std": 0.0,
        "seq_len_cv": 0.0,
        "is_chunked_prefill_sample": False,
        "chunk_start_token": 0,
        "chunk_end_token": chunk,
        "total_prefill_tokens": chunk,
    }


def _mixed_columns(prefill: Call, decode: Call) -> TableRow:
    """Return the columns that describe a mixed shape."""
    sequences = prefill.sequences + decode.sequences
    tokens = prefill.sequences * prefill.tokens
    return {
        "prefill_seq_lens": [prefill.tokens] * prefill.sequences,
        "prefill_kv_cache_sizes": [prefill.cached] * prefill.sequences,
        "decode_kv_cache_sizes": [decode.cached] * decode.sequences,
        "num_prefill_seqs": prefill.sequences,
        "num_decode_seqs": decode.sequences,
        "decode_batch_size": decode.sequences,
        "total_batch_size": sequences,
        "total_prefill_tokens": tokens,
        "total_decode_tokens": decode.sequences,
        "total_tokens": tokens + decode.sequences,
        "decode_avg_kv_cache_size": decode.cached,
        "batch_composition_ratio": prefill.sequences / sequences,
        "mode": "true_mixed",
        "is_true_mixed_batch": True,
        "is_mixed_batch": False,
        "is_prefill": True,
        "batch_size": sequences,
        "prefill_chunk_size": 0,
        "kv_cache_size": 0,
        "is_chunked_prefill_sample": False,
        "chunk_start_token": 0,
        "chunk_end_token": 0,
    }


class _Table:
    """One CSV file. The csv module writes to this object, which has no buffer."""

    def __init__(self, path: Path, columns: list[str]) -> None:
        # Each row is one system call, so a process that is killed leaves only whole rows.
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        self.rows = csv.DictWriter(self, columns, extrasaction="ignore", lineterminator="\n")
        self.rows.writeheader()

    def write(self, line: str) -> None:
        os.write(self._file, line.encode())


class Tables:
    def __init__(self, folder: Path, shared: Mapping[str, object]) -> None:
        """`shared` holds the columns that are the same in every row."""
        self._shared = shared
        # Describing a dummy call gives the names of the columns.
        dummy = Call("", 1, 1, 1, 1, 1, 1)
        standard, mixed = _standard_columns(dummy), _mixed_columns(dummy, dummy)
        first, last = [*_TIMES, "num_tensor_parallel_workers"], [*shared, *_OWN]
        self._standard = _Table(folder / "attention.csv", [*first, *standard, *last])
        self._mixed = _Table(folder / "attention_true_mixed.csv", [*first, *mixed, *last])
        both = standard | mixed
        self._combined = _Table(folder / "attention_combined.csv", [*first, *both, *last])

    def add(self, shape: Shape, measured: TableRow) -> None:
        """Write a shape's row to the file for its kind, and to the combined file."""
        is_mixed = len(shape.calls) > 1
        described = _mixed_columns(*shape.calls) if is_mixed else _standard_columns(*shape.calls)
        row = {"num_tensor_parallel_workers": shape.tp, "is_true_mixed_batch": False}
        for table in (self._mixed if is_mixed else self._standard, self._combined):
            table.rows.writerow({**row, **described, **self._shared, **measured})
