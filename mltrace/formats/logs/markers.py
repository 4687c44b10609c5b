"""Skip the lines of a log that no reader can use, without looking at them one by one.

Most lines of a large log hold nothing of interest. Each reader therefore lists markers: strings of
which at least one is in every line that it can read. Searching a megabyte of bytes for the markers
is many times faster than splitting it into lines in Python.
"""

from collections.abc import Callable, Iterator

from mltrace.formats.logs.lines import decode

# With more than one marked line in this many bytes, it is faster to read all lines.
_DENSE_BYTES = 256
# The end of a piece is always read, because it may hold the log's last line.
_TAIL_BYTES = 2048
# While a reader wants every line, it is asked again after this many bytes.
_STRIDE_BYTES = 4096


class Skimmer:
    """Selects the parts of a piece of log that need to be read."""

    def __init__(self, markers: set[str]) -> None:
        # A search for "loss" also finds every line with "loss at iteration".
        needed = (one for one in markers if not any(other in one for other in markers - {one}))
        self._markers = [marker.encode() for marker in needed]

    def parts(self, data: bytes, wants_every_line: Callable[[], bool]) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each part to read. Only whole lines lie between the parts.

        The caller must read each part before it takes the next: what it reads, such as the start
        of a traceback, can change the answer of `wants_every_line`.
        """
        # The first line may continue the previous piece, so its marker may lie there.
        position = data.find(b"\n") + 1
        yield 0, position
        tail = data.rfind(b"\n", position, max(position, len(data) - _TAIL_BYTES)) + 1
        tail_lines = data[tail : data.rfind(b"\n")].splitlines() if tail else []
        if any(decode(line).strip() for line in tail_lines):
            for start, end in [*self._marked_lines(data, position, tail), (tail, tail)]:
                while position < start and wants_every_line():
                    stop = data.find(b"\n", min(position + _STRIDE_BYTES, start - 1)) + 1
                    yield position, stop
                    position = stop
                yield start, end
                position = end
        yield position, len(data)

    def _marked_lines(self, data: bytes, start: int, end: int) -> list[tuple[int, int]]:
        """Return the start and end of each line in `data[start:end]` that has a marker."""
        # A search for one byte is much faster than for a string, and it rules out many markers.
        absent = {byte for byte in set(b"".join(self._markers)) if byte not in data}
        lines: set[tuple[int, int]] = set()
        for marker in filter(absent.isdisjoint, self._markers):
            found = data.find(marker, start, end)
            while found >= 0:
                line_end = data.index(b"\n", found) + 1
                lines.add((data.rfind(b"\n", 0, found) + 1, line_end))
                if len(lines) * _DENSE_BYTES > end - start:
                    return [(start, end)]
                found = data.find(marker, line_end, end)
        return sorted(lines)
