"""Make random inputs for one attention call, and check its output against a float32 reference."""

import torch

from .shapes import Call

# The largest accepted error of any one query's output, relative to that output's norm. Rounding
# alone causes about a third of this.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
_CHECKED_QUERIES = 128
# The reference is computed for a few sequences at a time, so that no tensor is larger than this.
_ELEMENTS_AT_ONCE = 1 << 27


class Problem:
    """The inputs of one call. Each tensor's shape is [sequences, tokens, heads, head_dim]."""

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
        """Return the largest relative error in a kernel's output, or NaN if it finds a NaN.

        Every sequence is checked, at up to _CHECKED_QUERIES evenly spread positions.
        """
        call, device = self.call, self.query.device
        count = min(call.tokens, _CHECKED_QUERIES)
        rows = torch.linspace(0, call.tokens - 1, count, device=device).round().long()
        future = torch.arange(call.length, device=device) > rows[:, None] + call.cached
        per_sequence = call.length * max(count * call.q_heads, call.kv_heads * call.head_dim)
        step = max(_ELEMENTS_AT_ONCE // per_sequence, 1)
        errors = []
        for start in range(0, call.sequences, step):
            part = slice(start, start + step)
            query = self.query[part, rows].float().unflatten(2, (call.kv_heads, -1))
            # b: sequence, q: query, k: key, h: KV head, g: query head in its group, d: head_dim.
            scores = torch.einsum("bqhgd,bkhd->bhgqk", query, self.key[part].float())
            weights = (scores * call.head_dim**-0.5).masked_fill(future, -torch.inf).softmax(-1)
            exact = torch.einsum("bhgqk,bkhd->bqhgd", weights, self.value[part].float()).flatten(2)
            deviation = output[part, rows].float().flatten(2) - exact
            errors.append((deviation.norm(dim=-1) / exact.norm(dim=-1)).max())
        return float(torch.stack(errors).max())
