"""Read the work of a call of `generate`, or of a diffusers pipeline, from what it returns."""

from __future__ import annotations

from typing import Any

from .batches import items_of
from .hooks import Call
from .models import Padding
from .tally import Reading


def _setting(call: Call, name: str) -> Any:
    if name in call.kwargs:
        return call.kwargs[name]
    configs = (call.argument(2, "generation_config"), vars(call.args[0]).get("generation_config"))
    values = (getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def _prompt_length(call: Call) -> int:
    """Return how many tokens of each returned row were given, and not generated."""
    if call.args[0].config.is_encoder_decoder:
        given = call.kwargs.get("decoder_input_ids")
        return 1 if given is None else int(given.shape[-1])
    given = call.kwargs.get("input_ids", call.argument(1, "inputs"))
    return 0 if given is None else int(given.shape[-1])


def new_tokens(torch: Any, call: Call) -> Reading:
    """Count the rows of transformers' `generate`, and their new tokens up to each row's end."""
    result = call.result
    sequences = dict(items_of(result)).get("sequences", result)
    if not isinstance(sequences, torch.Tensor) or sequences.ndim != 2:
        return Reading({"opaque": 1})
    rows = len(sequences)
    prompts = rows // (_setting(call, "num_return_sequences") or 1)
    counts = {"rows": prompts, "samples": prompts}
    if rows > 1 and (_setting(call, "stop_strings") or call.argument(4, "stopping_criteria")):
        # A row may then end with any token, so its padding cannot be told.
        return Reading(counts)
    new = sequences[:, _prompt_length(call) :]
    counts |= {"positions": new.numel(), "generated": 1}
    end_ids = _setting(call, "eos_token_id")
    end_ids = list(end_ids) if isinstance(end_ids, (list, tuple)) else [end_ids]
    if rows == 1 or end_ids == [None]:
        return Reading(counts)
    if not all(type(one) is int for one in end_ids):
        return Reading({"rows": prompts, "samples": prompts})
    ends: Any = sum(new == one for one in end_ids)
    is_real = ends.cumsum(1) == ends
    return Reading(counts | {"padded": new.numel()}, (Padding(is_real, 0),))


def outputs(_: Any, call: Call) -> Reading:
    """Count the images, videos or sounds that a pipeline has made."""
    _, first = next(iter(items_of(call.result)), ("", None))
    # A pipeline may return latents without the axis of samples.
    if isinstance(first, list) or getattr(first, "ndim", 0) > 1:
        return Reading({"rows": len(first), "samples": len(first)})  # type: ignore[arg-type]
    return Reading({"opaque": 1})
