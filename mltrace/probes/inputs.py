"""The files and folders that a command names, with fingerprints that cost little."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise, takewhile
from pathlib import Path

from mltrace.record import manifest

UNCHECKED = "a folder too large to check"
_WHOLE_UP_TO_BYTES = 32 << 20
_END_BYTES = 1 << 20
_MAX_ENTRIES = 5000
_MAX_INPUTS = 50
_OUTPUT = re.compile(
    r"(^|[-.])(out|outputs?|outdir|save|logs?|logging|logdir|cache|export)\b|>", re.I
)
_BETWEEN_WORDS = re.compile(r"[\s:,;'\"<|&]+")
_NO_DATA = ("__pycache__", ".git")


def names_an_output(key: str) -> bool:
    """By a flag's or a variable's name alone."""
    return bool(_OUTPUT.search(key.replace("_", "-")))


def _walk(folder: Path) -> Iterator[tuple[Path, int]]:
    with os.scandir(folder) as entries:
        for entry in (entry for entry in entries if entry.name not in _NO_DATA):
            yield Path(entry.path), entry.stat().st_size if entry.is_file() else 0
            if entry.is_dir():
                yield from _walk(Path(entry.path))


def sizes(path: Path) -> dict[str, int] | None:
    """Of a file, or of all that is in a folder. None if that is too much to list."""
    if not path.is_dir():
        return {"": path.stat().st_size}
    found = list(islice(_walk(path), _MAX_ENTRIES + 1))
    return None if len(found) > _MAX_ENTRIES else {str(p.relative_to(path)): n for p, n in found}


def fingerprint(path: Path) -> str:
    if path.is_dir():
        if (listed := sizes(path)) is None:
            return UNCHECKED
        return (
            f"names and sizes {hashlib.sha256(repr(sorted(listed.items())).encode()).hexdigest()}"
        )
    if (size := path.stat().st_size) <= _WHOLE_UP_TO_BYTES:
        return f"sha256 {manifest.digest(path)}"
    # To read all of it would take the disk from the job.
    with path.open("rb") as file:
        ends = file.read(_END_BYTES) + os.pread(file.fileno(), _END_BYTES, size - _END_BYTES)
    return f"{size} bytes, ends {hashlib.sha256(ends).hexdigest()}"


def named(words: Sequence[str], key: str = "") -> Iterator[tuple[str, str]]:
    """Each text of a command line that may be a path, with the flag or key that it belongs to."""
    for before, word in pairwise(["", *words]):
        own = before if before.startswith("-") or before.endswith(">") else key
        name, assigned, value = word.partition("=")
        if assigned and re.fullmatch(r"[\w.\-]+", name):
            own, word = name, value
        elif word.startswith("-"):
            continue
        if len(parts := _BETWEEN_WORDS.split(word.replace(">", "> "))) > 1 and parts[0] != word:
            yield from named([part for part in parts if part not in ("", word)], own)
        if word and len(word) < 256 and "\0" not in word:
            # A pattern stands for its folder.
            fixed = "/".join(takewhile(lambda part: "*" not in part, word.split("/")))
            yield own, fixed or "."


def is_program(path: Path) -> bool:
    return path.parent.name == "bin" and path.is_file() and os.access(path, os.X_OK)


def fingerprints(words: Sequence[str], cwd: Path, began: float) -> dict[str, str]:
    """By the word that names each. Not programs, nor what the job has written since it began."""
    found: dict[str, str] = {}
    for key, word in named(words):
        if word in found or names_an_output(key) or len(found) >= _MAX_INPUTS:
            continue
        with suppress(OSError, ValueError, RuntimeError):
            path = (cwd / word).resolve()
            is_data = path.is_file() and not is_program(cwd / word)
            is_data |= path.is_dir() and not cwd.resolve().is_relative_to(path)
            is_system = path.parts[1:2] in (("proc",), ("sys",), ("dev",)) or path == Path("/tmp")
            if is_data and not is_system and path.stat().st_mtime <= began:
                found[word] = fingerprint(path)
    return found
