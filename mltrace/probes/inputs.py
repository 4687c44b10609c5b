"""The files and folders that a command names, with fingerprints that cost little."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise, takewhile
from pathlib import Path
from stat import S_ISREG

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
# The hash of a short password would give it away.
_SECRET = re.compile(r"passw|secret|credential|token(?!iz|s)|api.?key", re.I)
_NO_DATA = ("__pycache__", ".git")


def names_an_output(key: str) -> bool:
    """By a flag's or a variable's name alone."""
    name = key.replace("_", "-")
    return bool(_OUTPUT.search(name)) and not name.startswith("--no-")


def _walk(folder: Path, above: frozenset[int]) -> Iterator[tuple[Path, os.stat_result]]:
    """Its files and folders. `above` has the inodes to which a link must not lead back."""
    with os.scandir(folder) as entries:
        for entry in (entry for entry in entries if entry.name not in _NO_DATA):
            with suppress(OSError):
                if entry.is_file():
                    yield Path(entry.path), entry.stat()
                elif entry.is_dir() and (inode := entry.stat().st_ino) not in above:
                    yield Path(entry.path), entry.stat()
                    yield from _walk(Path(entry.path), above | {inode})


def contents(path: Path) -> dict[Path, os.stat_result]:
    """A file, or what is in a folder, as far as one entry beyond the limit."""
    if not path.is_dir():
        return {path: path.stat()}
    return dict(islice(_walk(path, frozenset({path.stat().st_ino})), _MAX_ENTRIES + 1))


def sizes(path: Path) -> dict[Path, int] | None:
    """Of its files. None if there is too much to list."""
    found = contents(path)
    files = {file: stat.st_size for file, stat in found.items() if S_ISREG(stat.st_mode)}
    return None if len(found) > _MAX_ENTRIES else files


def changed_since(path: Path, time: float) -> bool:
    try:
        return any(stat.st_mtime > time for stat in (path.stat(), *contents(path).values()))
    except OSError:
        return True


def fingerprint(path: Path) -> str:
    if path.is_dir():
        if (listed := sizes(path)) is None:
            return UNCHECKED
        names = sorted((str(file.relative_to(path)), size) for file, size in listed.items())
        return f"names and sizes {hashlib.sha256(repr(names).encode()).hexdigest()}"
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
            yield own, word


def expanded(words: Sequence[str], cwd: Path, key: str = "") -> Iterator[tuple[str, str]]:
    """As `named`. A pattern stands for its folder, or in the working directory for its matches."""
    for own, word in named(words, key):
        if "*" not in word:
            yield own, word
        elif folder := "/".join(takewhile(lambda part: "*" not in part, word.split("/"))):
            yield own, folder
        elif word.strip("*/"):
            first = glob.iglob(word.partition("/")[0], root_dir=cwd)  # noqa: PTH207
            yield from ((own, match) for match in sorted(islice(first, _MAX_INPUTS)))


def is_program(path: Path) -> bool:
    return path.parent.name == "bin" and path.is_file() and os.access(path, os.X_OK)


def fingerprints(words: Sequence[str], cwd: Path, began: float) -> dict[str, str]:
    """By the word that names each. Not programs, nor what the job has written since it began."""
    found: dict[str, str] = {}
    for key, word in expanded(words, cwd):
        if word in found or len(found) >= _MAX_INPUTS or _SECRET.search(f"{key} {Path(word).name}"):
            continue
        with suppress(OSError, ValueError, RuntimeError):
            path = (cwd / word).resolve()
            is_data = path.is_file() and not is_program(cwd / word)
            is_data |= path.is_dir() and not (
                cwd.resolve().is_relative_to(path) or names_an_output(key)
            )
            is_system = path.parts[1:2] in (("proc",), ("sys",), ("dev",)) or path == Path("/tmp")
            # A descriptor resolves to whatever the shell opened for this one run.
            is_system |= word.startswith(("/dev/fd/", "/proc/"))
            if is_data and not is_system and path.stat().st_mtime <= began:
                found[word] = fingerprint(path)
    return found
