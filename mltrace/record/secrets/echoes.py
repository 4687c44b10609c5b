"""Replace known secret values wherever a job has printed ("echoed") them.

This takes linear time, however many values there are.
"""

from collections.abc import Callable, Iterable, Iterator

# A shorter value occurs by chance so often that masking it everywhere would ruin the log. It is
# still masked where it follows its name.
MIN_LENGTH = 6
# Up to this many values, a pass of `bytes.replace` for each is faster than one pass in Python.
_FEW = 200
_PIECE_BYTES = 48


class Echoes:
    """A set of values, prepared for finding them in data."""

    def __init__(self, values: Iterable[bytes]) -> None:
        self._values = sorted(set(values), key=len, reverse=True)
        self.longest = len(self._values[0]) if self._values else 0
        # If there are many values, they are cut into short pieces, and the pieces are looked up.
        # That limits the work at each byte of the data.
        self._pieces: set[bytes] = set()
        # The lengths of the pieces that begin with the given MIN_LENGTH bytes.
        self._lengths_by_start: dict[bytes, set[int]] = {}
        if len(self._values) > _FEW:
            for value in self._values:
                self._index(value)

    def _index(self, value: bytes) -> None:
        """Cut a value into pieces of equal length. The last may overlap the one before it."""
        last = max(len(value) - _PIECE_BYTES, 0)
        for offset in (*range(0, last, _PIECE_BYTES), last):
            piece = value[offset : offset + _PIECE_BYTES]
            self._pieces.add(piece)
            self._lengths_by_start.setdefault(piece[:MIN_LENGTH], set()).add(len(piece))

    def _spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each range that pieces cover. The first may be empty."""
        start = end = 0
        for at in range(len(data)):
            for length in self._lengths_by_start.get(data[at : at + MIN_LENGTH], ()):
                if data[at : at + length] in self._pieces:
                    if at > end:
                        yield start, end
                        start = at
                    end = max(end, min(at + length, len(data)))
        yield start, end

    def replaced(self, data: bytes, mask: Callable[[int], bytes]) -> bytes:
        """Return the data with each value replaced by `mask(length of the value)`."""
        if not self._pieces:
            for value in self._values:
                data = data.replace(value, mask(len(value)))
            return data
        parts = []
        done = 0
        for start, end in self._spans(data):
            if end > start:
                parts += [data[done:start], mask(end - start)]
                done = end
        return b"".join([*parts, data[done:]])
