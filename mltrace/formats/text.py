"""Open a text file as people really save it: gzipped, as UTF-16, or with a byte order mark."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

MAX_ROW_CHARS = 4 << 20


class FormatError(Exception):
    """A file is not what it seemed. The message names the cause and, if any, the next step."""


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, zeros in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if len(zeros) > 4 and zeros.count(0) > 0.9 * len(zeros):
            return encoding
    return "utf-8-sig"


@contextmanager
def open_bytes(path: Path) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    """Unpacked, if it is gzipped."""
    with path.open("rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise FormatError(f"its compression is damaged ({error}); copy it again") from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Line ends are left as they are."""
    with open_bytes(path) as data:
        yield io.TextIOWrapper(data, _encoding(data.peek(256)[:256]), "replace", newline="")


def table_lines(file: TextIO) -> Iterator[str]:
    """The lines with their ends. A file without any must not be taken into memory whole."""
    while line := file.readline(MAX_ROW_CHARS):
        if len(line) == MAX_ROW_CHARS:
            raise FormatError(f"it has a line of over {MAX_ROW_CHARS >> 20} MiB; delete that line")
        yield line
