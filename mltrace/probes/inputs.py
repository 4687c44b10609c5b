"""The files and folders that a command names, with fingerprints that cost little."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path

from mltrace.record import manifest

_WHOLE_UP_TO_BYTES = 32 << 20
_END_BYTES = 1 << 20
_MAX_ENTRIES = 1000
_MAX_INPUTS = 50
_OUTPUT = re.compile(
    r"(^|[-_.])(out|outputs?|outdir|save|logs?|logging|logdir|cache|export)\b", re.I
)


def names_an_output(key: str) -> bool:
    """By a flag's or a variable's name alone."""
    return bool(_OUTPUT.search(key.replace("_", "-")))


def _fingerprint(path: Path) -> str:
    if path.is_dir():
        with os.scandir(path) as listing:
            entries = list(islice(listing, _MAX_ENTRIES + 1))
        if len(entries) > _MAX_ENTRIES:
            return "a large folder"
        sizes = sorted((e.name, e.stat().st_size if e.is_file() else 0) for e in entries)
        return f"names and sizes {hashlib.sha256(repr(sizes).encode()).hexdigest()}"
    if (size := path.stat().st_size) <= _WHOLE_UP_TO_BYTES:
        return f"sha256 {manifest.digest(path)}"
    # To read all of it would take the disk from the job.
    with path.open("rb") as file:
        ends = file.read(_END_BYTES) + os.pread(file.fileno(), _END_BYTES, size - _END_BYTES)
    return f"{size} bytes, ends {hashlib.sha256(ends).hexdigest()}"


def named(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each value of a command line, with the flag or key that it belongs to."""
    for before, word in pairwise(["", *words]):
        key, assigned, value = word.partition("=")
        if assigned and "/" not in key:
            yield key, value
        elif not word.startswith("-"):
            yield before if before.startswith("-") else "", word


def fingerprints(words: Sequence[str], cwd: Path, began: float) -> dict[str, str]:
    """By the word that names each. Not programs, nor what the job has written since it began."""
    found: dict[str, str] = {}
    for key, word in named(words):
        with suppress(OSError, ValueError):
            path = (cwd / word).resolve()
            is_data = path.is_file() and not (os.access(path, os.X_OK) and "/bin/" in str(path))
            is_data |= path.is_dir() and not cwd.resolve().is_relative_to(path)
            fixed = is_data and not path.is_relative_to("/proc") and path.stat().st_mtime <= began
            if fixed and not names_an_output(key) and len(found) < _MAX_INPUTS:
                found[word] = _fingerprint(path)
    return found
