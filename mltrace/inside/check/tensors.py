"""Sketch tensors, and hold weights in place. The work is done in chunks, to need little memory.

A sketch is a random projection, so the distance of two sketches estimates that of their tensors.
It depends only on a tensor's values in their logical order, not on its device, layout or chunks.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import zlib
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

torch: Any = sys.modules["torch"]

_SKETCH_LENGTH = 64
# These are primes, so that the columns of no matrix get the same buckets or the same signs.
_BUCKETS, _PERIOD_OF_SIGNS = 1021, 131_071
# A chunk has a value for this many bytes of the job's GPU memory. Larger ones would need more
# memory, and smaller ones would take longer, as each costs some forty launches in a step.
_BYTES_FOR_A_VALUE, _MIN_CHUNK, _MAX_CHUNK, _CPU_CHUNK = 1024, 1 << 15, 1 << 22, 1 << 17
_MAX_ROWS = 2048
# A longer row of integers is an image. Of an image, only a sample of the values is hashed.
_MAX_TOKENS, _MAX_VALUES = 16384, 2039
# Each step sees the initial weights moved by this share of their size, or by this much if they are
# zero. Otherwise a stale copy of them would go unnoticed, as would the layers before a zero layer.
_SHIFT_SHARE, _SHIFT_OF_ZEROS = 0.05, 0.005


@functools.cache
def _chunk_size() -> int:
    """Decide this once, so that a pass always rounds a sketch's sums in the same way."""
    if not torch.cuda.is_initialized():
        return _CPU_CHUNK
    most = max(torch.cuda.max_memory_allocated() // _BYTES_FOR_A_VALUE, _MIN_CHUNK)
    return min(1 << int(most).bit_length() - 1, _MAX_CHUNK)


@functools.cache
def _table(device: Any) -> Any:
    generator, shape = torch.Generator().manual_seed(0), (_PERIOD_OF_SIGNS,)
    bits = torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu")
    return (2 * bits - 1).repeat(_chunk_size() // _PERIOD_OF_SIGNS + 2).to(device)


@functools.cache
def _projection() -> Any:
    generator = torch.Generator().manual_seed(1)
    shape = _BUCKETS, _SKETCH_LENGTH
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def _signs(chunk: Any, offset: int, *key: object) -> Any:
    """Return random signs for a chunk, which are the same in every process for the same key."""
    start = (zlib.crc32(repr(key).encode()) + offset) % _PERIOD_OF_SIGNS
    return _table(chunk.device)[start : start + chunk.numel()].view(chunk.shape)


def _chunks(tensor: Any) -> Iterator[Any]:
    """Yield views that cover a tensor in its logical order."""
    if tensor.numel() <= _chunk_size():
        yield tensor
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for part in tensor.split(max(_chunk_size() * len(tensor) // tensor.numel(), 1)):
            yield from _chunks(part)


def _with_offsets(chunks: Iterator[Any]) -> Iterator[tuple[Any, int]]:
    offset = 0
    for chunk in chunks:
        yield chunk, offset
        offset += chunk.numel()


def whole(tensor: Any) -> Any:
    """Return a tensor's values as a plain, real tensor. A sharded one is gathered."""
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.data
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def has_gradient(parameter: Any) -> bool:
    gradient = parameter.grad
    return gradient is not None and any(chunk.any() for chunk in _chunks(whole(gradient)))


def largest(tensor: Any) -> float:
    chunks = _chunks(whole(tensor))
    return max((float(chunk.abs().max()) for chunk in chunks if chunk.numel()), default=0.0)


def _sketch(chunks: Iterator[Any]) -> list[float]:
    buckets = squares = 0
    for chunk, offset in _with_offsets(chunks):
        signed = (chunk.float() * _signs(chunk, offset)).reshape(-1)
        margins = offset % _BUCKETS, -(offset + len(signed)) % _BUCKETS
        padded = torch.nn.functional.pad(signed, margins)
        buckets = buckets + padded.view(-1, _BUCKETS).sum(0).double()
        squares = squares + signed.square().sum().double()
    return [float(squares) ** 0.5, *(torch.as_tensor(buckets).cpu() @ _projection()).tolist()]


def sketch(tensor: Any) -> list[float]:
    """Return a tensor's norm, followed by its sketch."""
    return _sketch(_chunks(whole(tensor)))


def output_sketch(output: Any, mask: Any) -> list[float]:
    """Sketch a model's output, without its padding and the values that mask a logit."""
    output = whole(output)
    if torch.is_tensor(mask) and mask.dim() == 2 and mask.shape == output.shape[:2]:
        kept = (mask != 0).view(*mask.shape, *[1] * (output.dim() - 2)).expand(output.shape)
    else:
        kept = output.new_ones((), dtype=torch.bool).expand(output.shape)
    lowest = torch.finfo(output.dtype).min if output.is_floating_point() else -float("inf")
    # Types of eight bits have no comparisons.
    parts = (part.float() if part.element_size() == 1 else part for part in _chunks(output))
    pairs = zip(parts, _chunks(kept))
    return _sketch(part.masked_fill(~keeps | (part <= lowest), 0) for part, keeps in pairs)


def tensors_in(value: Any) -> Iterator[Any]:
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)
    elif callable(getattr(type(value), "values", None)) and hasattr(type(value), "keys"):
        yield from tensors_in(list(value.values()))
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in([getattr(value, name) for name in value.__dataclass_fields__])


def batch_in(*parts: Any) -> tuple[Any, Any]:
    """Return the tensor that stands for a batch, or None, and the batch's attention mask."""
    named = {k: v for part in parts if isinstance(part, Mapping) for k, v in part.items()}
    preferred = [named.get(name) for name in ("input_ids", "pixel_values", "inputs_embeds")]
    found = (
        t
        for t in tensors_in([preferred, parts])
        if t.layout == torch.strided and t.dim() and t.numel() and not t.is_nested
    )
    return next(found, None), named.get("attention_mask")


def mark(outputs: list[Any]) -> None:
    """Remember that a model computed these tensors. They are no data, if another receives them."""
    for output in outputs:
        with suppress(RuntimeError):
            output.untyped_storage()._mltrace_is_output = True


def is_marked(tensor: Any) -> bool:
    return hasattr(tensor.untyped_storage(), "_mltrace_is_output")


def row_hashes(batch: Any, mask: Any) -> list[int]:
    """Return a hash for each row, which neither padding nor a cast to bf16 changes."""
    rows = whole(batch)[:_MAX_ROWS]
    if not rows.is_floating_point() and torch.is_tensor(mask) and mask.shape == batch.shape:
        rows = rows * (mask[:_MAX_ROWS] != 0)
    rows = (
        rows.reshape(len(rows), -1) if rows.is_contiguous() else rows.cpu().reshape(len(rows), -1)
    )
    if not rows.is_floating_point() and rows.shape[1] <= _MAX_TOKENS:
        return [zlib.crc32(array("q", filter(None, row))) for row in rows.cpu().long().tolist()]
    sample = rows[:, :: rows.shape[1] // _MAX_VALUES + 1].cpu().bfloat16().contiguous()
    return [zlib.crc32(ctypes.string_at(row.data_ptr(), 2 * len(row))) for row in sample]


def _overwrite(parameter: Any, values: Iterator[Any]) -> None:
    target = whole(parameter)
    for chunk, value in zip(_chunks(target), values):
        chunk.copy_(value)
    if hasattr(parameter, "full_tensor"):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        parameter.data.copy_(distribute(target, parameter.device_mesh, parameter.placements))


def _disturbed(chunk: Any, offset: int, error: float, step: int = 0) -> Any:
    return chunk * (1 + error * _signs(chunk, offset, "error", step).float()) if error else chunk


def disturb(parameter: Any, error: float) -> None:
    """Give each weight a relative error of this size."""
    chunks = _with_offsets(_chunks(whole(parameter)))
    _overwrite(parameter, (_disturbed(chunk.float(), offset, error) for chunk, offset in chunks))


class Weights:
    """A parameter's initial values, kept on the host.

    After each update it is set to a point near them that is the same in every arm. So the steps can
    be compared one by one, and rounding errors do not grow from step to step.
    """

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        self._initial = whole(parameter).to("cpu", copy=True)
        self._exact = torch.promote_types(self._initial.dtype, torch.float32)
        self.initial_sketch = sketch(parameter)
        size = self.initial_sketch[0] / max(self._initial.numel(), 1) ** 0.5
        self._shift = _SHIFT_SHARE * size or _SHIFT_OF_ZEROS
        self._step, self._error = 0, 0.0

    def _held(self) -> Iterator[Any]:
        for chunk, offset in _with_offsets(_chunks(self._initial)):
            values = chunk.to(self.parameter.device).to(self._exact)
            if self._step:
                values = values + self._shift * _signs(values, offset, self._step).float()
            yield _disturbed(values, offset, self._error, self._step).to(chunk.dtype)

    def hold(self, step: int, error: float) -> None:
        """Set the weights for the step after this one, each with a relative error."""
        self._step, self._error = step, error
        _overwrite(self.parameter, self._held())

    def update_sketch(self, gradient: Any) -> list[float]:
        """Sketch the change since `hold`, with each element weighted by its gradient's size.

        Adam turns a gradient that is only rounding noise into a full step. This leaves those out.
        """
        pairs = zip(_chunks(whole(self.parameter)), self._held())
        changes = (now.to(self._exact) - before for now, before in pairs)
        parts = [] if gradient is None else list(_chunks(whole(gradient)))
        norm = float(sum(chunk.float().square().sum().double() for chunk in parts)) ** 0.5
        if not norm:
            return _sketch(change / self._initial.numel() ** 0.5 for change in changes)
        weights = (chunk.float().abs() / norm for chunk in parts)
        return _sketch(change * weight for change, weight in zip(changes, weights))
