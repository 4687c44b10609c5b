"""Cut a byte stream into lines, however it is split on arrival, in bounded memory."""

import re
from collections.abc import Iterator
from pathlib import Path

from mltrace.formats.logs.observations import Line

# Only the start of a longer line is read. The log itself keeps all of it.
MAX_LINE_BYTES = 16384
# Colours and cursor movements, except "up", by which tqdm's nested bars are known.
_ESCAPE = re.compile(r"\x1b\[(?!A)[0-9;?]*[A-Za-z]")


def _line(data: bytes, first: float | None, last: float | None, end: int = 0) -> Line:
    text = data[:MAX_LINE_BYTES].decode(errors="replace")
    return Line(_ESCAPE.sub("", text) if "\x1b" in text else text, first, last, end)


def has_text(data: bytes) -> bool:
    """Whether any of these whole lines shows something."""
    return any(_line(line, None, None).text.strip() for line in reversed(data.splitlines()))


class LineSplitter:
    def __init__(self) -> None:
        # Whoever leaves bytes out adds their number.
        self.offset = 0
        self._open = b""
        self._first: float | None = None
        self._last: float | None = None

    def feed(self, data: bytes, time: float | None) -> Iterator[Line]:
        """The non-empty lines that `data` completes."""
        head, *lines = data.replace(b"\r", b"\n").split(b"\n")
        self._extend(head, time)
        if lines:
            yield from self.close()
            rest = lines.pop()
            for line in lines:
                self.offset += len(line) + 1
                if line:
                    yield _line(line, time, time, self.offset)
            self.offset += 1
            self._extend(rest, time)

    def close(self) -> Iterator[Line]:
        data, self._open = self._open, b""
        if data:
            yield _line(data, self._first, self._last, self.offset)

    def _extend(self, data: bytes, time: float | None) -> None:
        self.offset += len(data)
        if data:
            if not self._open:
                self._first = time
            self._last = time
            self._open += data[: MAX_LINE_BYTES - len(self._open)]


def file_lines(path: Path, last_bytes: int | None = None) -> Iterator[str]:
    """The non-empty lines of a log, or the whole ones among its last bytes."""
    splitter = LineSplitter()
    with path.open("rb") as file:
        if last_bytes and file.seek(max(0, path.stat().st_size - last_bytes)):
            file.readline()
        while piece := file.read(1 << 20):
            yield from (line.text for line in splitter.feed(piece, None))
    yield from (line.text for line in splitter.close())
