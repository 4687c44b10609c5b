"""The grid, and the work in each of its shapes."""

import argparse
import itertools
from collections.abc import Iterator
from typing import NamedTuple


class Call(NamedTuple):
    """One kernel call on one shard: each sequence adds `tokens` to `cached` ones, causally."""

    phase: str
    sequences: int
    tokens: int
    cached: int
    q_heads: int
    kv_heads: int
    head_dim: int

    @property
    def length(self) -> int:
        return self.cached + self.tokens

    @property
    def flops(self) -> int:
        """Two products, for each pair of a query and a key that it may see."""
        pairs = self.tokens * self.cached + self.tokens * (self.tokens + 1) // 2
        return 4 * self.sequences * pairs * self.q_heads * self.head_dim

    @property
    def elements(self) -> int:
        """Queries, keys and values read once, and the output written once."""
        heads = self.tokens * self.q_heads + self.length * self.kv_heads
        return 2 * self.sequences * heads * self.head_dim


class Shape(NamedTuple):
    """A row of the tables. A true-mixed one has a prefill call and then a decode call."""

    tp: int
    calls: tuple[Call, ...]

    def __str__(self) -> str:
        calls = (f"{c.phase} {c.sequences}x{c.tokens} after {c.cached}" for c in self.calls)
        return f"tp={self.tp} {', '.join(calls)}"


def _of_shard(args: argparse.Namespace, tp: int) -> Iterator[tuple[Call, ...]]:
    heads = (args.q_heads // tp, max(args.kv_heads // tp, 1), args.head_dim)
    for batch, cached in itertools.product(args.decode_batches, args.decode_kv_lengths):
        yield (Call("decode", batch, 1, cached, *heads),)
    for tokens in args.prefill_lengths:
        yield (Call("prefill", 1, tokens, 0, *heads),)
    for prefills, tokens, decodes, cached in itertools.product(
        args.mixed_prefill_batches,
        args.mixed_prefill_lengths,
        args.mixed_decode_batches,
        args.mixed_decode_kv_lengths,
    ):
        if prefills + decodes <= args.mixed_max_batch:
            yield (
                Call("prefill", prefills, tokens, args.mixed_prefill_kv_length, *heads),
                Call("decode", decodes, 1, cached, *heads),
            )


def grid(args: argparse.Namespace) -> list[Shape]:
    return [
        Shape(tp, calls)
        for tp in args.tp
        for calls in _of_shard(args, tp)
        if all(call.length <= args.max_seq_len for call in calls)
    ]
