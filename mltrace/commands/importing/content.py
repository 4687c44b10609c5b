"""What a file holds, however it was saved."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from mltrace.formats.text import FormatError, open_bytes, open_text
from mltrace.record import manifest

_PIECE_CHARS = 1 << 20


def pieces(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while piece := file.read(_PIECE_CHARS) + file.readline(_PIECE_CHARS):
            yield piece


def is_report(path: Path) -> bool:
    return path.name.removesuffix(".gz").endswith((".ncu-rep", ".ncu-repz"))


def digest(path: Path, first_chars: int | None = None) -> str:
    """The same whatever its compression, encoding and line ends."""
    whole = hashlib.sha256()
    try:
        if is_report(path):
            with open_bytes(path) as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        for piece in pieces(path):
            whole.update(piece.replace("\r\n", "\n").replace("\r", "\n")[:first_chars].encode())
            if first_chars:
                break
    except FormatError:
        return manifest.digest(path)  # Whoever reads it says that it is damaged.
    return whole.hexdigest()
