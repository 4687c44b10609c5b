"""Add up what the calls of one outermost module are given."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from typing import Any, NamedTuple

from . import lines, torch_internals
from .models import Model, Padding

# A loop generates once its input has grown by one token in this many calls in a row.
_GROWTHS = 3
_MAX_SHAPES = 4096
_ids = itertools.count()


class Reading(NamedTuple):
    """What one call adds to its model's totals, which formats.observer.ModelWork explains."""

    counts: dict[str, int]
    paddings: tuple[Padding, ...] = ()


def _place(tensor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | str | None:
    """Return a tensor's position or keyword, or None if it is not itself an argument."""
    arguments: Any = itertools.chain(enumerate(args), kwargs.items())
    return next((place for place, value in arguments if value is tensor), None)


class Tally:
    """The calls of one model, either with gradients or without."""

    def __init__(self, torch: Any, model: Model, has_gradients: bool) -> None:
        self.id = str(next(_ids))
        self.model, self.has_gradients = model, has_gradients
        self.calls = 0
        self._torch = torch
        self._totals: Counter[str] = Counter()
        # The counts of the latest call, and how often they have come since they were added up.
        self._counts: dict[str, int] = {}
        self._repeats = 0
        # The latest main input's place, name and shape, and the longest second axis so far.
        self._place: Any = None
        self._name = ""
        self._shape: Any = ()
        self._longest = 0
        # The signs of a loop that generates, and the new tokens of each call at the latest shape.
        self._is_in_generate = False
        self._growths = self._width = self._new_tokens = self._calls_before = 0
        # Reading a call takes long, so the counts are kept for each shape and number of arguments.
        # With them go the place of the tensor that shows the padding, and how it shows that.
        self._known: dict[object, tuple[dict[str, int], Any, tuple[Any, bool]]] = {}

    @property
    def weight(self) -> int:
        """This is roughly proportional to the model's share of the computation."""
        return self.calls * max(self.model.parameters, 1)

    def add(self, counts: dict[str, int]) -> None:
        if counts is not self._counts:
            self._add_up()
            self._counts = counts
        self.calls += 1
        self._repeats += 1

    def _add_up(self) -> None:
        totals, repeats, self._repeats = self._totals, self._repeats, 0
        totals["calls"] += repeats
        if self._new_tokens:
            totals["decoding"] += repeats
            totals["new_tokens"] += repeats * self._new_tokens
        for name, count in self._counts.items():
            totals[name] += repeats * count

    def totals(self) -> Counter[str]:
        self._add_up()
        return self._totals.copy()

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the fields of the call's Reading, or None if its tensors are only stand-ins."""
        place, tensor_type = self._place, self._torch.Tensor
        main = args[place] if type(place) is int and place < len(args) else kwargs.get(place)
        if type(main) is tensor_type and not main.is_nested:  # type: ignore[union-attr]
            shape = main.shape  # type: ignore[union-attr]
            known = self._known.get((shape, len(args), len(kwargs)))
            if known:
                counts, place, how = known
                mask = args[place] if type(place) is int else kwargs.get(place)
                if place is None or type(mask) is tensor_type:
                    if shape != self._shape:
                        self._reshaped(shape, counts)
                    return counts, () if place is None else ((mask, *how),)
        return None if torch_internals.is_tracing(self._torch) else self._read_anew(args, kwargs)

    def _read_anew(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Reading:
        inputs = self.model.inputs(args, kwargs)
        name = self.model.main_input(inputs)
        if name is None or inputs[name].is_nested:
            return Reading({"opaque": 1})
        main, shape = inputs[name], inputs[name].shape
        counts = {"rows": shape[0], "columns": math.prod(shape[1:2]), "elements": shape.numel()}
        ids = list(self.model.ids(inputs, name)) if self.model.has_embedding else []
        caller = lines.caller_of_module()
        # A DTensor has the shape of all ranks' parts together. And if the job calls `forward`
        # itself, this is only a layer, which may get the frames of a clip.
        is_unclear = hasattr(main, "device_mesh") or (caller == "forward" and not ids)
        samples = None if is_unclear else self.model.samples(inputs, name)
        counts |= {"unclear": 1} if samples is None else {"samples": samples}
        paddings = tuple(padding for _, padding in ids)
        if ids:
            counts["positions"] = sum(tensor.numel() for tensor, _ in ids)
            counts["padded"] = sum(one.tensor.numel() for one in paddings if one.value is not None)
            self._is_in_generate |= self.model.can_generate and caller == "generate"
        self._place, self._name = _place(main, args, kwargs), name
        if shape != self._shape:
            self._reshaped(shape, counts)
        mask, *how = paddings[0] if paddings else (None, 0, False)
        place = _place(mask, args, kwargs) if paddings else None
        if len(ids) < 2 and (place is not None or not paddings) and len(self._known) < _MAX_SHAPES:
            self._known[shape, len(args), len(kwargs)] = counts, place, (how[0], bool(how[1]))
        return Reading(counts, paddings)

    def _reshaped(self, shape: Any, counts: dict[str, int]) -> None:
        before, self._shape, calls = self._shape, shape, self.calls - self._calls_before
        self._calls_before = self.calls
        if before and before[0] != shape[0] and self._name != "input_ids":
            self._totals["resized"] += 1
        if self.has_gradients or "positions" not in counts or len(shape) != 2:
            return
        self._add_up()
        # Without a cache, a loop that generates gives all the text so far, up to some length.
        growth = [now - earlier for now, earlier in zip(shape, before)]
        if calls == 1 and growth in ([0, 1], [1, 0]):
            self._growths, self._width = min(self._growths + 1, 2 * _GROWTHS), shape[growth[0]]
        else:
            self._growths = max(self._growths - _GROWTHS, 0)
        self._longest = max(self._longest, shape[1])
        if self._growths >= _GROWTHS:
            self._new_tokens = self._width
        else:
            has_cache = shape[1] == 1 < self._longest
            self._new_tokens = shape[0] if has_cache or self._is_in_generate else 0
