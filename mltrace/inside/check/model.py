"""Find the names of the job's parameters, and the precision in which it computes."""

from __future__ import annotations

import gc
import re
from typing import Any

from .. import torch_internals
from ..models import WRAPPERS, wrapped_by
from .tensors import torch

# The bits of a number's significand. TF32 has those of fp16.
FP32, TF32, BF16 = 24, 11, 8
_BITS = {"torch.float16": TF32, "torch.bfloat16": BF16}
# The relative error of one rounding. A long sum in fp32 is off by more than its last bit.
ERRORS = {None: 0.0, FP32: 2.0**-21, TF32: 2.0**-TF32, BF16: 2.0**-BF16}
# "module" is a common name, and so is taken for a wrapper's only at the start.
_WRAPPED = "|".join(set(WRAPPERS.values()) - {"module"})
_WRAPPER_IN_NAME = re.compile(rf"^((module|{_WRAPPED})\.)+|\b({_WRAPPED})\.")


def bits_of(dtype: Any) -> int:
    return BF16 if "float8" in str(dtype) else _BITS.get(str(dtype), FP32)


def instances(kind: Any) -> list[Any]:
    gc.unfreeze()
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def modules() -> list[Any]:
    return [each for each in instances(torch.nn.Module) if "_modules" in vars(each)]


def parameters() -> dict[Any, tuple[str, str, int]]:
    """Return for each parameter in the process its model's class, its name and its position."""
    every = modules()
    children = {id(child) for module in every for child in module.children()}
    roots = (module for module in every if id(module) not in children)
    found = {}
    for root in sorted(roots, key=lambda root: len(list(root.parameters()))):
        owner = type(wrapped_by(root)[-1]).__name__
        for position, (name, parameter) in enumerate(root.named_parameters()):
            found[parameter] = owner, _WRAPPER_IN_NAME.sub("", name), position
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
