"""Find the few lines of a large piece of log that hold any of some strings."""

from collections.abc import Iterator

# By how common they are in logs. Any other byte is taken for rarer.
_COMMON = b" etaoinrsldc0123456789:.mupfhg"
# With a marker in every so many bytes, reading all lines is faster than picking them.
_DENSE_BYTES = 128


class Markers:
    def __init__(self, *markers: str) -> None:
        # Looking for one byte is many times faster than for a string, and may rule the string out.
        self._by_rarest: dict[int, list[bytes]] = {}
        for marker in map(str.encode, markers):
            rarest = max(marker, key=(_COMMON + marker).index)
            self._by_rarest.setdefault(rarest, []).append(marker)

    def _line_starts(self, data: bytes, start: int, end: int) -> Iterator[int]:
        for rarest, markers in self._by_rarest.items():
            for marker in markers if data.find(rarest, start, end) >= 0 else ():
                at = start
                while (at := data.find(marker, at, end)) >= 0:
                    yield data.rfind(b"\n", 0, at) + 1
                    at = data.index(b"\n", at)

    def lines(self, data: bytes, start: int, end: int) -> list[tuple[int, int]]:
        """Where each such line starts and ends, in order. `data[start:end]` is whole lines."""
        starts: set[int] = set()
        for at in self._line_starts(data, start, end):
            starts.add(at)
            if len(starts) * _DENSE_BYTES > end - start:
                return [(start, end)]
        return [(at, data.index(b"\n", at) + 1) for at in sorted(starts)]
