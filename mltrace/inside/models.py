"""What the structure of an outermost module says about its inputs: their axes, ids and padding.

The calls within a compiled model cannot be seen, so this goes by its layers and by the names of its
arguments. It reads shapes and types, and no values.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from .batches import named_arrays

_IDS = "input_ids"
# The decoder's ids in an encoder-decoder model. "targets" and "labels" are usually only the loss's.
_DECODER_IDS = ("decoder_input_ids", "tgt", "trg", "tgt_ids", "trg_ids", "decoder_input")
_NO_INPUT = re.compile(r"labels?|targets?|.*mask|position_ids")
_PAD_ATTRIBUTES = ("pad_token_id", "pad_id", "pad_idx", "pad_index", "padding_idx")
_IGNORED_LABEL = -100
_CONVOLUTION = re.compile(r"(Lazy)?Conv(Transpose)?(\d)d")
# The classes that only wrap a model, each with its attribute for it. They are left out of names.
WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
}
_MAX_NAMELESS = 32


class Padding(NamedTuple):
    """The positions in which `tensor` equals `value` are padding."""

    tensor: Any
    # This is None if nothing declares any padding. Runs of one id are then counted, as its sign.
    value: int | None
    # The padding id also ends a text, and so is a real token unless it follows itself.
    ends_text: bool = False


def layers_of(module: Any) -> list[Any]:
    """Return the module and all within it, in order, without running any code of theirs."""
    found, waiting = {}, [module]
    if "_modules" not in vars(module):
        # A pipeline is no module, but holds some.
        waiting = [
            one for one in vars(module).values() if "_modules" in getattr(one, "__dict__", ())
        ]
    while waiting:
        layer = waiting.pop()
        if layer is not None and id(layer) not in found:
            found[id(layer)] = layer
            waiting += reversed(list(layer._modules.values()))
    return list(found.values())


def wrapped_by(module: Any) -> list[Any]:
    """Return a module, and then each module that it only wraps."""
    name = next(filter(None, (WRAPPERS.get(base.__name__) for base in type(module).__mro__)), "")
    inner = vars(module).get("_modules", {}).get(name) if name else None
    return [module] if inner is None else [module, *wrapped_by(inner)]


def _argument_names(layers: list[Any]) -> list[str]:
    """Return the names of forward's arguments, from the first layer that is no mere wrapper."""
    for layer in layers:
        forward = inspect.getattr_static(type(layer), "forward", None)
        if inspect.isfunction(forward):
            parameters = list(inspect.signature(forward).parameters.values())[1:]
            if names := [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]:
                return names
    return []


def _is_embedding(layer: Any) -> bool:
    # This goes by the name, as tensor-parallel libraries have classes of their own.
    return any("Embedding" in base.__name__ for base in type(layer).__mro__)


def _size(parameter: Any) -> int:
    # A lazy layer has no shape yet, and DeepSpeed's ZeRO-3 leaves an empty tensor.
    is_lazy = type(parameter).__name__ == "UninitializedParameter"
    return 1 if is_lazy else vars(parameter).get("ds_numel") or int(parameter.numel())


class Model:
    def __init__(self, torch: Any, module: Any) -> None:
        self._torch = torch
        layers = layers_of(module)
        weighted = [layer for layer in layers if len(layer._parameters)]
        parameters = [p for layer in weighted for p in layer._parameters.values() if p is not None]
        self.name = type(wrapped_by(layers[0])[-1]).__name__ if layers else ""
        self.is_frozen = not any(one.requires_grad for one in parameters)
        self.can_generate = hasattr(type(module), "generate")
        self.gpu = next((one.device for one in parameters if one.is_cuda), None)
        self.parameters = sum(map(_size, parameters))
        self._names = [*_argument_names(layers), *map(str, range(_MAX_NAMELESS))]
        embeddings = [layer for layer in layers if _is_embedding(layer)]
        self.has_embedding = bool(embeddings)
        self.is_embedding = self.has_embedding and len(layers) == 1
        # An RNN or an attention layer may want the sequence's axis first.
        orders = [vars(layer)["batch_first"] for layer in layers if "batch_first" in vars(layer)]
        self._axis = None if not all(orders) else 0
        if vars(module).get("batch_first") is False:
            self._axis = 1
        self._first_layer = type(weighted[0]).__name__ if weighted else ""
        self._channels = vars(weighted[0]).get("in_channels") if weighted else None
        config = next((vars(layer)["config"] for layer in layers if "config" in vars(layer)), None)
        settings = getattr(config, "__dict__", {})
        holders = [settings, *map(vars, [*embeddings[:1], module])]
        ids = (holder.get(name) for holder in holders for name in _PAD_ATTRIBUTES)
        self._pad_id = next((one for one in ids if type(one) is int), None)
        end_ids = settings.get("eos_token_id")
        self._pad_ends_text = self._pad_id in (end_ids if type(end_ids) is list else [end_ids])
        self._shifts_labels = bool(settings.get("is_encoder_decoder"))

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the tensors among a call's arguments, by their names."""
        in_order = {name: kwargs[name] for name in self._names if name in kwargs} | kwargs
        return named_arrays(chain(zip(self._names, args), in_order.items()), self._torch.Tensor)

    def main_input(self, inputs: dict[str, Any]) -> str | None:
        """Return the name of the input that holds the samples."""
        if _IDS in inputs:
            return _IDS
        return next((n for n in inputs if inputs[n].ndim and not _NO_INPUT.fullmatch(n)), None)

    def samples(self, inputs: dict[str, Any], name: str) -> int | None:
        """Return the number of samples in a call, or None if their axis is not clear."""
        main = inputs[name]
        shape = main.shape
        if name == _IDS and len(shape) > 1:
            return int(shape[0])
        others = (other for other in inputs.values() if other is not main)
        if self._axis is None or "." in name or any(self._links(one, shape) for one in others):
            return None
        convolution = _CONVOLUTION.fullmatch(self._first_layer)
        if convolution and len(shape) == int(convolution[3]) + 1 and shape[0] == self._channels:
            # One image, unless the model adds the axis of channels and the sizes are the same.
            return 1 if shape[0] == 1 or convolution[3] != "1" else None
        # A vector is a sample's features or a row of ids, or else a batch of scalars.
        return int(shape[self._axis]) if len(shape) > 1 + self._axis else None

    @staticmethod
    def _links(other: Any, shape: Any) -> bool:
        """Return whether an input links the rows, which then are a graph's nodes or a sequence."""
        is_square = tuple(other.shape) == (shape[0], shape[0]) != tuple(shape[:2])
        is_edges = other.ndim == 2 and other.shape[0] == 2 != shape[0]
        return bool(is_square or is_edges)

    def ids(self, inputs: dict[str, Any], name: str) -> Iterator[tuple[Any, Padding]]:
        """Yield each tensor of token ids, with what shows its padding."""
        if not self._is_ids(inputs[name]) or (inputs[name].ndim < 2 and name != _IDS):
            return
        yield inputs[name], self._padding(inputs, inputs[name], ("", "src_"))
        decoders = (inputs[one] for one in _DECODER_IDS if one in inputs and one != name)
        decoder = next(filter(self._is_ids, decoders), None)
        if decoder is not None:
            yield decoder, self._padding(inputs, decoder, ("decoder_", "tgt_"))
        elif self._shifts_labels and "labels" in inputs and inputs["labels"].ndim == 2:
            yield inputs["labels"], Padding(inputs["labels"], _IGNORED_LABEL)

    def _is_ids(self, tensor: Any) -> bool:
        return tensor.dtype in (self._torch.int64, self._torch.int32)

    def _padding(self, inputs: dict[str, Any], ids: Any, prefixes: tuple[str, ...]) -> Padding:
        def mask_named(*names: str) -> Any:
            masks = (inputs.get(prefix + name) for name in names for prefix in prefixes)
            return next((mask for mask in masks if mask is not None and mask.ndim == 2), None)

        mask = mask_named("attention_mask")
        # With a cache, the mask also covers the earlier tokens.
        if mask is not None and mask.shape[0] == ids.shape[0] and mask.shape[1] >= ids.shape[-1]:
            return Padding(mask if mask.shape == ids.shape else mask[:, -ids.shape[-1] :], 0)
        if self._pad_id is not None:
            return Padding(ids, self._pad_id, self._pad_ends_text)
        mask = mask_named("key_padding_mask", "padding_mask", "pad_mask")
        if mask is not None and mask.shape in (ids.shape, ids.shape[::-1]):
            return _of_either_sense(mask != 0)
        mask = mask_named("attn_mask", "mask")
        # A square mask may be the causal one.
        if mask is not None and mask.shape == ids.shape != ids.shape[::-1]:
            return _of_either_sense(mask == 0)
        return Padding(ids, None)


def _of_either_sense(is_padding: Any) -> Padding:
    """A mask's name only suggests what it marks. It marks the tokens if it marks a whole row."""
    return Padding(is_padding ^ is_padding.all(1).any(), 1)
