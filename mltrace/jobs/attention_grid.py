"""The attention job's grid keys, checked and made explicit."""

import math
from dataclasses import dataclass, replace
from typing import Any

from mltrace.errors import UsageError
from mltrace.jobs.common import require_positive, text_of
from mltrace.record.model import AttentionGrid

# mltrace lists every shape to check the coverage, and each row of a table lists its sequences.
_MAX_SHAPES = 100_000
_MAX_BATCH = 1_000_000


@dataclass
class MixedConfig:
    prefill_batches: Any
    prefill_lengths: Any
    prefill_kv_length: int
    decode_batches: Any
    decode_kv_lengths: Any
    max_batch: int


@dataclass
class GridConfig:
    max_seq_len: int | None
    prefill_lengths: Any
    decode_batches: Any
    decode_kv_lengths: Any
    mixed: MixedConfig


def _numbers(key: str, value: Any, least: int = 1) -> list[int]:
    items = value if isinstance(value, list) else [value]
    if not all(type(item) is int and item >= least for item in items):
        raise UsageError(
            f"{key}={text_of(value)} makes no sense. Give whole numbers from {least}, as [4,8]."
        )
    return sorted(set(items))


def _frontier_prefills(longest: int) -> list[int]:
    steps = (*range(32, 1024, 32), *range(1024, 4096, 64), *range(4096, 65537, 256))
    return [*(length for length in steps if length < longest), longest]


def _check_size(grid: AttentionGrid) -> None:
    mixed = (
        grid.mixed_prefill_batches,
        grid.mixed_prefill_lengths,
        grid.mixed_decode_batches,
        grid.mixed_decode_kv_lengths,
    )
    decodes = len(grid.decode_batches) * len(grid.decode_kv_lengths)
    shapes = len(grid.tp) * (decodes + len(grid.prefill_lengths) + math.prod(map(len, mixed)))
    if shapes > _MAX_SHAPES:
        raise UsageError(
            f"The grid has {shapes:,} shapes, and the limit is {_MAX_SHAPES:,}. "
            "Shorten the lists under grid.*."
        )
    for key, batch in {
        "grid.decode_batches": max(grid.decode_batches, default=0),
        "grid.mixed.prefill_batches": max(grid.mixed_prefill_batches, default=0),
        "grid.mixed.decode_batches": max(grid.mixed_decode_batches, default=0),
    }.items():
        if batch > _MAX_BATCH:
            raise UsageError(f"{key} has {batch:,}, and the limit is {_MAX_BATCH:,}. Lower it.")


def settle(config: GridConfig, tp: object) -> AttentionGrid:
    mixed, prefills = config.mixed, config.prefill_lengths
    require_positive(
        **{"grid.max_seq_len": config.max_seq_len, "grid.mixed.max_batch": mixed.max_batch}
    )
    grid = AttentionGrid(
        _numbers("tp", tp),
        0,
        _numbers("grid.prefill_lengths", [] if prefills is None else prefills),
        _numbers("grid.decode_batches", config.decode_batches),
        _numbers("grid.decode_kv_lengths", config.decode_kv_lengths, 0),
        _numbers("grid.mixed.prefill_batches", mixed.prefill_batches),
        _numbers("grid.mixed.prefill_lengths", mixed.prefill_lengths),
        _numbers("grid.mixed.prefill_kv_length", mixed.prefill_kv_length, 0)[0],
        _numbers("grid.mixed.decode_batches", mixed.decode_batches),
        _numbers("grid.mixed.decode_kv_lengths", mixed.decode_kv_lengths, 0),
        mixed.max_batch,
    )
    longest = config.max_seq_len or max(
        [
            *grid.prefill_lengths,
            *(cached + 1 for cached in (*grid.decode_kv_lengths, *grid.mixed_decode_kv_lengths)),
            *(tokens + grid.mixed_prefill_kv_length for tokens in grid.mixed_prefill_lengths),
        ],
        default=1,
    )
    lengths = _frontier_prefills(longest) if prefills is None else grid.prefill_lengths
    grid = replace(grid, max_seq_len=longest, prefill_lengths=lengths)
    _check_size(grid)
    return grid
