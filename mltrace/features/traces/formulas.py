"""The FLOPs and the memory traffic of an operator, from the shapes of its inputs.

As in torch's FlopCounterMode, a multiply-add is two FLOPs, and only matmuls, convolutions and
attention count.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

# The name and the bytes of each type, by its name in a trace.
_TYPES = {
    "double": ("fp64", 8),
    "float": ("fp32", 4),
    "c10::Half": ("fp16", 2),
    "c10::BFloat16": ("bf16", 2),
    "c10::Float8_e4m3fn": ("fp8", 1),
    "c10::Float8_e5m2": ("fp8", 1),
    "signed char": ("int8", 1),
}
# The fastest kernels need rows that are a multiple of this many bytes.
_ALIGNMENT_BYTES = 16
# A smaller dimension, such as an image's three channels, cannot sensibly be padded.
_MIN_PADDED = 32


class Cost(NamedTuple):
    """The work of one call."""

    label: str
    dtype: str
    flops: int
    # The size of its inputs and its outputs. No kernel can move less.
    moved_bytes: int
    is_causal: bool = False
    # A dimension that is badly aligned, or 0.
    unaligned: int = 0


class _Inputs(NamedTuple):
    dims: list[list[int]]
    types: list[str]
    # Older versions of torch record neither of these. The values are those of lists and scalars.
    strides: list[list[int]]
    values: list[str]

    def value(self, position: int) -> Any:
        return json.loads(self.values[position].lower())

    def cost(self, first: int, label: str, flops: int, elements: int, rows: Iterable[int]) -> Cost:
        """`first` is the input that gives the type, and `rows` the contiguous dimensions."""
        dtype, size = _TYPES[self.types[first]]
        unaligned = [n for n in rows if n >= _MIN_PADDED and n * size % _ALIGNMENT_BYTES]
        return Cost(label, dtype, flops, elements * size, unaligned=max(unaligned, default=0))


def _text(dims: Iterable[int]) -> str:
    return "x".join(map(str, dims))


def _matmul(inputs: _Inputs, first: int) -> Cost:
    left, right = inputs.dims[first : first + 2]
    *batch, m, k = [1, *left] if len(left) == 1 else left
    n = right[-1] if len(right) > 1 else 1
    rows = [k, n]
    if inputs.strides:
        # A sparse tensor has no strides, and its shape says nothing of the work.
        rows = [n, *(max(strides[-2:]) for strides in inputs.strides[first : first + 2])]
    elements = prod(left) + prod(right) + prod(batch) * m * n
    label = f"matmul {_text(left)} by {_text(right)}"
    flops = 2 * prod(batch) * m * k * n
    return inputs.cost(first, label, flops, elements, {m, k, n}.intersection(rows))


def _convolution_cost(inputs: _Inputs, first: int, output: Sequence[int], kind: str) -> Cost:
    """`first` is the position of the image, which the weight, the bias and the stride follow."""
    image, weight = inputs.dims[first : first + 2]
    is_transposed = inputs.value(first + 6)
    flops = 2 * image[0] * prod((image if is_transposed else output)[2:]) * prod(weight)
    label = f"{kind} {_text(image)} by {_text(weight)} to {_text(output[2:])}"
    elements = prod(image) + prod(weight) + prod(output)
    return inputs.cost(first, label, flops, elements, (image[1], output[1]))


def _convolution(inputs: _Inputs) -> Cost:
    image, weight = inputs.dims[:2]
    # A list of one number holds for every axis.
    settings = (inputs.value(position) * len(image) for position in (3, 4, 5, 7))
    is_transposed, groups = inputs.value(6), inputs.value(8)
    output = [image[0], weight[1] * groups if is_transposed else weight[0]]
    for size, kernel, stride, padding, dilation, extra in zip(
        image[2:], weight[2:], *settings, strict=False
    ):
        reach = dilation * (kernel - 1) + 1 - 2 * padding
        grown, shrunk = (size - 1) * stride + reach + extra, (size - reach) // stride + 1
        output.append(grown if is_transposed else shrunk)
    return _convolution_cost(inputs, 0, output, "convolution")


def _convolution_backward(inputs: _Inputs) -> Cost:
    """The gradients of the image and of the weight each cost as much as the forward pass."""
    cost = _convolution_cost(inputs, 1, inputs.dims[0], "convolution backward")
    gradients = sum(inputs.value(10)[:2])
    return cost._replace(flops=gradients * cost.flops, moved_bytes=gradients * cost.moved_bytes)


def _attention(inputs: _Inputs, is_backward: bool) -> Cost:
    query, key, value = inputs.dims[is_backward : is_backward + 3]
    batch, heads, queries, width = query
    # The backward pass computes the scores again, and then four gradients.
    widths = 3 * width + 2 * value[3] if is_backward else width + value[3]
    elements = (2 * prod(query) + prod(key) + prod(value)) * (2 if is_backward else 1)
    # In every variant, is_causal is the first flag after the dropout, which is the first fraction.
    dropout = next((n for n, text in enumerate(inputs.values) if "." in text), len(inputs.values))
    flags = [text for text in inputs.values[dropout:] if text in ("True", "False")]
    is_causal = flags[:1] == ["True"] and queries == key[2]
    kind = f"{'causal ' * is_causal}attention{' backward' * is_backward}"
    label = f"{kind} {_text(query)} by {key[2]} keys"
    flops = 2 * batch * heads * queries * key[2] * widths
    return inputs.cost(0, label, flops, elements, [width])._replace(is_causal=is_causal)


_FORMULAS: dict[str, Callable[[_Inputs], Cost]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "_int_mm", "_scaled_mm"), partial(_matmul, first=0)),
    **dict.fromkeys(
        ("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_", "addbmm", "addmv"),
        partial(_matmul, first=1),
    ),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    "convolution_backward": _convolution_backward,
    **{
        f"_scaled_dot_product_{kind}{suffix}": partial(_attention, is_backward=bool(suffix))
        for suffix in ("", "_backward")
        for kind in (
            "flash_attention",
            "flash_attention_for_cpu",
            "efficient_attention",
            "cudnn_attention",
            "fused_attention_overrideable",
        )
    },
}
OPERATORS = {f"aten::{name}": formula for name, formula in _FORMULAS.items()}


def cost_of(operator: str, args: dict[str, Any]) -> Cost | None:
    """Return the cost of a call of one of OPERATORS, or None if its event does not tell it."""
    keys = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
    try:
        cost = OPERATORS[operator](_Inputs(*(args.get(key, []) for key in keys)))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None
    return cost if 0 <= cost.flops < 2**63 and 0 <= cost.moved_bytes < 2**63 else None
