"""Random inputs for one call, and a check of its output against float32."""

import torch

from .shapes import Call

# Of the output's norm, for any one query. Rounding alone comes to about a third of this.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
_CHECKED_QUERIES = 128
_ELEMENTS_AT_ONCE = 1 << 27


class Problem:
    """All tensors are [sequences, tokens, heads, head_dim]."""

    def __init__(self, call: Call, dtype: torch.dtype, device: str) -> None:
        self.call = call
        generator = torch.Generator(device).manual_seed(0)

        def random(tokens: int, heads: int) -> torch.Tensor:
            shape = (call.sequences, tokens, heads, call.head_dim)
            return torch.randn(shape, dtype=dtype, device=device, generator=generator)

        self.key = random(call.length, call.kv_heads)
        self.value = random(call.length, call.kv_heads)
        self.query = random(call.tokens, call.q_heads)

    def error(self, output: torch.Tensor) -> float:
        """The worst relative error of evenly spread queries of every sequence. NaN stays NaN."""
        call, device = self.call, self.query.device
        count = min(call.tokens, _CHECKED_QUERIES)
        rows = torch.linspace(0, call.tokens - 1, count, device=device).round().long()
        unseen = torch.arange(call.length, device=device) > rows[:, None] + call.cached
        each = call.length * max(count * call.q_heads, call.kv_heads * call.head_dim)
        step, errors = max(_ELEMENTS_AT_ONCE // each, 1), []
        for start in range(0, call.sequences, step):
            part = slice(start, start + step)
            query = self.query[part, rows].float().unflatten(2, (call.kv_heads, -1))
            scores = torch.einsum("bqhgd,bkhd->bhgqk", query, self.key[part].float())
            weights = (scores * call.head_dim**-0.5).masked_fill(unseen, -torch.inf).softmax(-1)
            right = torch.einsum("bhgqk,bkhd->bqhgd", weights, self.value[part].float()).flatten(2)
            wrong_by = output[part, rows].float().flatten(2) - right
            errors.append((wrong_by.norm(dim=-1) / right.norm(dim=-1)).max())
        return float(torch.stack(errors).max())
