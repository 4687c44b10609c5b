"""Find the names of the job's parameters, and the precision in which it computes."""

from __future__ import annotations

import gc
import re
from typing import Any

from .. import torch_internals
from .tensors import torch

# The bits of a number's significand. TF32 has those of fp16.
FP32, TF32, BF16 = 24, 11, 8
_BITS = {"torch.float16": TF32, "torch.bfloat16": BF16}
_WRAPPERS = re.compile(r"\b(_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.|^(module\.)+")


def bits_of(dtype: Any) -> int:
    return BF16 if "float8" in str(dtype) else _BITS.get(str(dtype), FP32)


def _roots() -> list[Any]:
    gc.unfreeze()
    modules = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), torch.nn.Module) and "_modules" in vars(each)
    ]
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]


def parameters() -> dict[Any, tuple[str, str, int]]:
    """Return for each parameter in the process its model's class, its name and its position."""
    found = {}
    for root in sorted(_roots(), key=lambda root: len(list(root.parameters()))):
        inner = root
        for wrapped in ("_orig_mod", "module", "_orig_mod"):
            inner = inner._modules.get(wrapped, inner)
        for position, (name, parameter) in enumerate(root.named_parameters()):
            plain = _WRAPPERS.sub("", _WRAPPERS.sub("", name))
            found[parameter] = type(inner).__name__, plain, position
    return found


def bits_in_graph(loss: Any) -> int:
    """Return the lowest precision among the tensors that a loss was computed from."""
    bits, seen, nodes = FP32, set(), [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            bits = min([bits, *map(bits_of, torch_internals.gradient_types(node))])
            nodes += [following for following, _ in node.next_functions]
    return bits


def bits_of_products(weights: list[Any]) -> int:
    """Return the lowest precision of the weights, and of what torch may multiply them in."""
    backends, on_gpu = torch.backends, [each for each in weights if each.is_cuda]
    if hasattr(backends.cuda.matmul, "fp32_precision"):
        matmul = backends.cuda.matmul if on_gpu else backends.mkldnn.matmul
        allowed = {"tf32": TF32, "bf16": BF16}.get(matmul.fp32_precision, FP32)
    else:
        allowed = TF32 if backends.cuda.matmul.allow_tf32 else FP32
    return min([allowed, *(bits_of(each.dtype) for each in weights)])


def uses_cudnn(module: Any) -> bool:
    """Return whether a module has layers that cuDNN computes in TF32, as it does by default."""
    return any(
        each.is_cuda and (each.dim() > 2 or "weight_hh" in name)
        for name, each in module.named_parameters()
    )
