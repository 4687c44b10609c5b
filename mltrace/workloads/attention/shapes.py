"""Expand the grid's axes into shapes, and count the work in each kernel call."""

import argparse
import itertools
from collections.abc import Iterator
from typing import NamedTuple


class Call(NamedTuple):
    """One causal attention call on one tensor-parallel shard.

    Each of its sequences has `cached` tokens in the KV cache, and adds `tokens` new ones.
    """

    # "prefill" or "decode".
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
        """Return the number of floating-point operations.

        Each pair of a query and a key that it may see takes part in two products, one for the score
        and one for the output. Each product costs a multiplication and an addition per element.
        """
        pairs = self.tokens * self.cached + self.tokens * (self.tokens + 1) // 2
        return 4 * self.sequences * pairs * self.q_heads * self.head_dim

    @property
    def elements(self) -> int:
        """Return the number of elements moved, if each input and the output is moved once."""
        vectors = self.tokens * self.q_heads + self.length * self.kv_heads
        return 2 * self.sequences * vectors * self.head_dim


class Shape(NamedTuple):
    """One row of the tables. A mixed shape has two calls: a prefill and then a decode."""

    # The tensor-parallel size, which divides the heads.
    tp: int
    calls: tuple[Call, ...]

    def __str__(self) -> str:
        calls = (f"{c.phase} {c.sequences}x{c.tokens} after {c.cached}" for c in self.calls)
        return f"tp={self.tp} {', '.join(calls)}"


def _calls_of_shapes(args: argparse.Namespace, tp: int) -> Iterator[tuple[Call, ...]]:
    """Yield the calls of each shape for one TP size: the decodes, the prefills, then the mixed."""
    # If there are fewer KV heads than shards, each shard has a copy of one.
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
    """Return the shapes to measure, without those that are longer than --max_seq_len."""
    return [
        Shape(tp, calls)
        for tp in args.tp
        for calls in _calls_of_shapes(args, tp)
        if all(call.length <= args.max_seq_len for call in calls)
    ]
