"""Replace known values wherever they occur, in linear time however many values there are."""

from collections.abc import Callable, Iterable, Iterator

# Hiding every echo of a shorter value would shred the log. It is still hidden beside its name.
MIN_LENGTH = 6
# Up to this many values, a pass of `bytes.replace` for each is faster than one pass in Python.
_FEW = 200
_PIECE_BYTES = 48


class Echoes:
    def __init__(self, values: Iterable[bytes]) -> None:
        self._values = sorted(set(values), key=len, reverse=True)
        self.longest = len(self._values[0]) if self._values else 0
        # Many values are looked up piece by piece, which bounds the work at each byte of the data.
        self._pieces: set[bytes] = set()
        self._lengths_by_start: dict[bytes, set[int]] = {}
        if len(self._values) > _FEW:
            for value in self._values:
                self._index(value)

    def _index(self, value: bytes) -> None:
        last = max(len(value) - _PIECE_BYTES, 0)
        for offset in (*range(0, last, _PIECE_BYTES), last):
            piece = value[offset : offset + _PIECE_BYTES]
            self._pieces.add(piece)
            self._lengths_by_start.setdefault(piece[:MIN_LENGTH], set()).add(len(piece))

    def _spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Yield the stretches that pieces cover, joining those that touch."""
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
        """`mask` gives the replacement for a value of a given length."""
        if not self._pieces:
            for value in self._values:
                data = data.replace(value, mask(len(value)))
            return data
        parts, done = [], 0
        for start, end in self._spans(data):
            if end > start:
                parts += [data[done:start], mask(end - start)]
                done = end
        return b"".join([*parts, data[done:]])
