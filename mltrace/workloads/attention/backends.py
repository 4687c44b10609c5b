"""Each back end turns a problem into a kernel call that is ready to be timed."""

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

# Its output is laid out as the problem's query is.
Kernel = Callable[[], torch.Tensor]

_SDPA = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_FLASHINFER = {"flashinfer": "auto", "flashinfer_fa2": "fa2"}
NAMES = (*_FLASHINFER, *_SDPA)
_WORKSPACE_BYTES = 512 << 20


class Backend(Protocol):
    label: str
    kv_layout: str

    def prepare(self, problem: Problem) -> Kernel: ...


class Sdpa:
    kv_layout = "contiguous"

    def __init__(self, name: str) -> None:
        self.label = f"SDPA_{name.upper()}"
        # For good: torch then fails where it would have fallen back to another.
        self._only = sdpa_kernel(_SDPA[name])
        self._only.__enter__()

    def prepare(self, problem: Problem) -> Kernel:
        call = problem.call
        inputs = (problem.query, problem.key, problem.value)
        query, key, value = (tensor.transpose(1, 2) for tensor in inputs)
        # is_causal would align the mask with the first key, and so hide the cache.
        chunked = call.tokens > 1 and call.cached > 0
        mask = causal_lower_right(call.tokens, call.length) if chunked else None
        causal, grouped = call.tokens > 1 and not chunked, call.q_heads != call.kv_heads
        return lambda: torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, enable_gqa=grouped
        ).transpose(1, 2)


def _offer_curand_headers() -> None:
    """Hopper's prefill kernel includes them. A slim toolkit lacks them, and torch brings them."""
    header = "curand_kernel.h"
    if not (Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include" / header).exists():
        found = (p for entry in sys.path for p in Path(entry).glob(f"nvidia/*/include/{header}"))
        if path := next(found, None):
            folders = filter(None, [os.environ.get("CPATH"), str(path.parent)])
            os.environ["CPATH"] = os.pathsep.join(folders)


class FlashInfer:
    kv_layout = "paged"

    def __init__(self, name: str, page_size: int, like: Call, dtype: torch.dtype) -> None:
        _offer_curand_headers()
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
        # Compile now, so that a failure to do so happens once and not for each shape.
        for phase, tokens in (("decode", 1), ("prefill", 32)):
            small = like._replace(phase=phase, sequences=1, tokens=tokens, cached=32)
            self.prepare(Problem(small, dtype, "cuda"))()

    def _paged(self, problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
        """The cache and its page table. Each sequence has pages of its own, scattered."""
        call, size = problem.call, self._page_size
        pages = call.sequences * -(-call.length // size)
        order = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).cuda()
        cache = problem.key.new_empty((pages, 2, size, call.kv_heads, call.head_dim))
        for side, tensor in enumerate((problem.key, problem.value)):
            whole = torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, -call.length % size))
            cache[order, side] = whole.view(pages, size, call.kv_heads, call.head_dim)
        return cache, order.int()

    def prepare(self, problem: Problem) -> Kernel:
        call, dtype = problem.call, problem.query.dtype
        cache, pages = self._paged(problem)
        starts = torch.arange(call.sequences + 1, dtype=torch.int32, device="cuda")
        in_last_page = torch.full_like(starts[1:], (call.length - 1) % self._page_size + 1)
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
        flat = output.flatten(0, 1)

        def kernel() -> torch.Tensor:
            wrapper.run(query, cache, out=flat)
            return output

        return kernel


def load(name: str, page_size: int, like: Call, dtype: torch.dtype) -> Backend:
    return Sdpa(name) if name in _SDPA else FlashInfer(name, page_size, like, dtype)
