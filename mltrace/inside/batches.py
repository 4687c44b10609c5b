"""Find the arrays in a batch or among a call's arguments, and count a DataLoader's samples.

No tensor is read, and none of the job's code is run: a lazy batch may draw random numbers as it
makes its values.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from . import hooks

_MAX_DEPTH = 3
_MAX_ITEMS = 32
_PLAIN = (type(None), bool, int, float, str)


def items_of(holder: Any, name: str = "") -> Iterable[tuple[str, Any]]:
    """Return what a container holds already, whatever methods its class overrides.

    A dictionary's values have their keys, and a list's are named NAME.0, NAME.1 and so on.
    """
    if isinstance(holder, dict):
        return ((key, value) for key, value in dict.items(holder) if type(key) is str)
    if isinstance(holder, (list, tuple)):
        values = list.__iter__(holder) if isinstance(holder, list) else tuple.__iter__(holder)
        return ((f"{name}.{number}", value) for number, value in enumerate(values))
    if isinstance(holder, Mapping):
        # Such as a UserDict, which keeps its values in a dict.
        attributes = getattr(holder, "__dict__", {}).values()
        return items_of(next((value for value in attributes if isinstance(value, dict)), None))
    return ()


def named_arrays(items: Iterable[tuple[str, Any]], kind: type, depth: int = 0) -> dict[str, Any]:
    """Return the arrays of a kind among the items and within them, by their names."""
    found = {}
    for name, value in items:
        if isinstance(value, kind):
            found[name] = value
        elif depth < _MAX_DEPTH and type(value) not in _PLAIN:
            inner = islice(items_of(value, name), _MAX_ITEMS)
            found |= named_arrays(inner, kind, depth + 1)
    return found


def first_shape(batch: Any, kind: type) -> Any:
    """Return the shape of a batch's first tensor, or () if it has none."""
    first = batch[0] if type(batch) in (list, tuple) and batch else batch
    if not isinstance(first, kind):
        first = next(iter(named_arrays([("", batch)], kind).values()), None)
    return () if first is None or first.is_nested else first.shape


class BatchSizes:
    """Counts the samples in the batches of one pass over a DataLoader, by their indices."""

    def __init__(self, is_stream: bool) -> None:
        self.is_stream, self.count = is_stream, 0
        # The sizes of the batches that the sampler has drawn, and that have not arrived yet.
        self.drawn: deque[int] = deque()
        self._rows_are_samples = False

    def take(self, shape: Any) -> int | None:
        """Return the samples in the next batch, or None if the loader does not make batches."""
        self.count += 1
        size = self.drawn.popleft() if self.drawn else None
        if self.is_stream and shape and size:
            # A stream has no real indices, so only its shape shows that a last batch is short.
            self._rows_are_samples |= shape[0] == size
            return min(int(shape[0]), size) if self._rows_are_samples else size
        return size

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the observer out of a saved iterator."""
        return type(None), ()


def watch_indices(iterator_class: Any) -> None:
    """Note the size of each batch that a sampler draws. A Part's wrapper would cost far more."""
    next_index = iterator_class._next_index

    def _next_index(self: Any) -> Any:
        index = next_index(self)
        sizes = getattr(self, "_mltrace_sizes", None)
        # A batch sampler may also be given as the loader's `sampler`, which then yields lists.
        if sizes and (type(index) is list or (self._auto_collation and hasattr(index, "__len__"))):
            sizes.drawn.append(len(index))
        return index

    hooks.keep_from_dynamo(_next_index)
    iterator_class._next_index = _next_index
