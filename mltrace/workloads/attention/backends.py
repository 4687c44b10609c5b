"""The attention implementations that can be timed: torch's SDPA back ends, and FlashInfer.

A back end does all its preparation in `prepare`, so that the function it returns only launches the
kernel.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from .problem import Problem
from .shapes import Call

# Runs the attention once. Its output has the same layout as the problem's query.
Kernel = Callable[[], torch.Tensor]

_SDPA = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
# Our names, with the values of FlashInfer's own `backend` argument.
_FLASHINFER = {"flashinfer": "auto", "flashinfer_fa2": "fa2"}
NAMES = (*_FLASHINFER, *_SDPA)
_WORKSPACE_BYTES = 512 << 20


class Backend(Protocol):
    # These two are written to the tables' columns attention_backend and kv_layout.
    label: str
    kv_layout: str

    def prepare(self, problem: Problem) -> Kernel: ...


class Sdpa:
    """One back end of torch's scaled_dot_product_attention."""

    kv_layout = "contiguous"

    def __init__(self, name: str) -> None:
        self.label = f"SDPA_{name.upper()}"
        # This context is never left. torch then fails on a shape that this back end does not
        # support, instead of falling back to another back end.
        self._restriction = sdpa_kernel(_SDPA[name])
        self._restriction.__enter__()

    def prepare(self, problem: Problem) -> Kernel:
        call = problem.call
        inputs = (problem.query, problem.key, problem.value)
        query, key, value = (tensor.transpose(1, 2) for tensor in inputs)
        # A chunked prefill adds several tokens to cached ones. It needs a mask of its own, because
        # is_causal would align the mask with the first key, and so hide the cached tokens.
        chunked = call.tokens > 1 and call.cached > 0
        mask = causal_lower_right(call.tokens, call.length) if chunked else None
        causal = call.tokens > 1 and not chunked
        grouped = call.q_heads != call.kv_heads
        return lambda: torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, enable_gqa=grouped
        ).transpose(1, 2)


def _find_curand_headers() -> None:
    """Add cuRAND's headers to CPATH if the CUDA toolkit lacks them.

    FlashInfer needs them to compile its prefill kernel for Hopper. A slim toolkit does not have
    them, but the NVIDIA packages that are installed with torch do.
    """
    header = "curand_kernel.h"
    if not (Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include" / header).exists():
        found = (p for entry in sys.path for p in Path(entry).glob(f"nvidia/*/include/{header}"))
        path = next(found, None)
        if path:
            folders = filter(None, [os.environ.get("CPATH"), str(path.parent)])
            os.environ["CPATH"] = os.pathsep.join(folders)


class FlashInfer:
    """FlashInfer's kernels for a paged KV cache, as inference servers use them."""

    kv_layout = "paged"

    def __init__(self, name: str, page_size: int, example: Call, dtype: torch.dtype) -> None:
        _find_curand_headers()
        import flashinfer

        self.label = name.upper()
        self._page_size = page_size
        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
        self._decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True
        )
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            workspace, "NHD", backend=_FLASHINFER[name]
        )
        # Compile both kernels now, so that a compiler error happens once and not for each shape.
        for phase, tokens in (("decode", 1), ("prefill", 32)):
            small = example._replace(phase=phase, sequences=1, tokens=tokens, cached=32)
            self.prepare(Problem(small, dtype, "cuda"))()

    def _paged_cache(self, problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
        """Copy the keys and values into a paged cache. Return the cache and its page table.

        Each sequence has pages of its own, and they are scattered over the cache, as in a server.
        """
        call, size = problem.call, self._page_size
        # The two minus signs make the division round up.
        pages = call.sequences * -(-call.length // size)
        order = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).cuda()
        cache = problem.key.new_empty((pages, 2, size, call.kv_heads, call.head_dim))
        for side, tensor in enumerate((problem.key, problem.value)):
            # Pad each sequence to a whole number of pages.
            padded = torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, -call.length % size))
            cache[order, side] = padded.view(pages, size, call.kv_heads, call.head_dim)
        return cache, order.int()

    def prepare(self, problem: Problem) -> Kernel:
        call, dtype = problem.call, problem.query.dtype
        cache, pages = self._paged_cache(problem)
        starts = torch.arange(call.sequences + 1, dtype=torch.int32, device="cuda")
        in_last_page = torch.full_like(starts[1:], (call.length - 1) % self._page_size + 1)
        # Where each sequence starts in `pages`, the pages, and the tokens in each last page.
        table = (starts * (len(pages) // call.sequences), pages, in_last_page)
        sizes = (call.q_heads, call.kv_heads, call.head_dim, self._page_size)
        types = {"q_data_type": dtype, "kv_data_type": dtype}
        if call.phase == "decode":
            wrapper = self._decode
            wrapper.plan(*table, *sizes, **types)
        else:
            wrapper = self._prefill
            wrapper.plan(starts * call.tokens, *table, *sizes, causal=True, **types)
        query, output = problem.query.flatten(0, 1), torch.empty_like(problem.query)
        flat_output = output.flatten(0, 1)

        def kernel() -> torch.Tensor:
            wrapper.run(query, cache, out=flat_output)
            return output

        return kernel


def load(name: str, page_size: int, example: Call, dtype: torch.dtype) -> Backend:
    """Return the named back end. `example` is any call that has the heads of those to be timed."""
    return Sdpa(name) if name in _SDPA else FlashInfer(name, page_size, example, dtype)
