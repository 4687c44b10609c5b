"""Find the files and folders that a command names, and take cheap fingerprints of them.

A *word* is one argument of the command. A *fingerprint* is a short text, usually with a hash, from
which `mltrace reproduce` can tell that an input has changed.
"""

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

# This text is used as the fingerprint of a folder with more than _MAX_ENTRIES entries.
TOO_LARGE_TO_CHECK = "a folder too large to check"
_MAX_ENTRIES = 5000
_MAX_INPUTS = 50
# A file up to this size is hashed whole. For a larger one, only _END_BYTES at each end are hashed.
_HASH_WHOLE_UP_TO_BYTES = 32 << 20
_END_BYTES = 1 << 20
# What usually comes before an output path:    --output-dir    trainer.save    LOG    >
_OUTPUT_KEY = re.compile(
    r"(^|[-.])(out|outputs?|outdir|save|logs?|logging|logdir|cache|export)\b|>", re.I
)
_WORD_SEPARATOR = re.compile(r"[\s:,;'\"<|&]+")
# A file gets no fingerprint if its name or its flag matches, because a short password can be
# guessed from its hash. `tokenizer` and `tokens` do not match.
_SECRET_NAME = re.compile(r"passw|secret|credential|token(?!iz|s)|api.?key", re.I)
_SKIPPED_FOLDERS = ("__pycache__", ".git")


def names_an_output(key: str) -> bool:
    """Return whether the name of a flag or a variable suggests that its value is an output."""
    name = key.replace("_", "-")
    return bool(_OUTPUT_KEY.search(name)) and not name.startswith("--no-")


def _walk(folder: Path, ancestors: set[int]) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield every file and folder under a folder, following symbolic links.

    `ancestors` holds the inodes of the folders being walked. Skipping them prevents endless loops.
    """
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name in _SKIPPED_FOLDERS:
                continue
            with suppress(OSError):
                path, stat = Path(entry.path), entry.stat()
                if entry.is_file():
                    yield path, stat
                elif entry.is_dir() and stat.st_ino not in ancestors:
                    yield path, stat
                    yield from _walk(path, ancestors | {stat.st_ino})


def _contents(path: Path) -> dict[Path, os.stat_result]:
    """Return the stat of a file, or of each entry under a folder.

    At most _MAX_ENTRIES + 1 entries are returned, so the caller can tell that there are too many.
    """
    if not path.is_dir():
        return {path: path.stat()}
    return dict(islice(_walk(path, {path.stat().st_ino}), _MAX_ENTRIES + 1))


def file_sizes(path: Path) -> dict[Path, int] | None:
    """Return the size of a file, or of each file under a folder. None means too many to list."""
    entries = _contents(path)
    sizes = {file: stat.st_size for file, stat in entries.items() if S_ISREG(stat.st_mode)}
    return sizes if len(entries) <= _MAX_ENTRIES else None


def changed_since(path: Path, time: float) -> bool:
    """Return whether the path, or anything under it, was modified or removed after this time."""
    try:
        return any(stat.st_mtime > time for stat in (path.stat(), *_contents(path).values()))
    except OSError:
        return True


def fingerprint(path: Path) -> str:
    """Return a fingerprint of a file's content, or of the names and sizes of a folder's files."""
    if path.is_dir():
        sizes = file_sizes(path)
        if sizes is None:
            return TOO_LARGE_TO_CHECK
        listing = sorted((str(file.relative_to(path)), size) for file, size in sizes.items())
        return f"names and sizes {hashlib.sha256(repr(listing).encode()).hexdigest()}"
    size = path.stat().st_size
    if size <= _HASH_WHOLE_UP_TO_BYTES:
        return f"sha256 {manifest.digest(path)}"
    # Reading the whole of a large file would compete with the job for the disk.
    with path.open("rb") as file:
        ends = file.read(_END_BYTES) + os.pread(file.fileno(), _END_BYTES, size - _END_BYTES)
    return f"{size} bytes, ends {hashlib.sha256(ends).hexdigest()}"


def possible_paths(words: Sequence[str], default_key: str = "") -> Iterator[tuple[str, str]]:
    """Yield (key, text) for each part of a command line that may be a path.

    The key is the flag, variable or redirection that the text belongs to, or else `default_key`.
    For example, `--data a.txt` and `--data=a.txt` both yield ("--data", "a.txt").
    """
    for previous, word in pairwise(["", *words]):
        key = previous if previous.startswith("-") or previous.endswith(">") else default_key
        if assignment := re.fullmatch(r"([\w.\-]+)=(.*)", word, re.DOTALL):
            key, word = assignment.groups()
        elif word.startswith("-"):
            continue
        # One word can be a whole shell line or a list of paths, so its parts are searched too.
        parts = _WORD_SEPARATOR.split(word.replace(">", "> "))
        if len(parts) > 1 and parts[0] != word:
            yield from possible_paths([part for part in parts if part not in ("", word)], key)
        if 0 < len(word) < 256 and "\0" not in word:
            yield key, word


def expanded_paths(
    words: Sequence[str], cwd: Path, default_key: str = ""
) -> Iterator[tuple[str, str]]:
    """Yield the same as `possible_paths`, but with the glob patterns replaced.

    `data/*.csv` becomes its folder, `data`. `*.csv` has no folder, so it becomes its matches.
    """
    for key, word in possible_paths(words, default_key):
        folder = "/".join(takewhile(lambda part: "*" not in part, word.split("/")))
        if "*" not in word:
            yield key, word
        elif folder:
            yield key, folder
        elif word.strip("*/"):
            matches = glob.iglob(word.partition("/")[0], root_dir=cwd)  # noqa: PTH207
            yield from ((key, match) for match in sorted(islice(matches, _MAX_INPUTS)))


def is_program(path: Path) -> bool:
    """Return whether the path is an executable file in a bin/ folder."""
    return path.parent.name == "bin" and path.is_file() and os.access(path, os.X_OK)


def _is_input(key: str, word: str, cwd: Path) -> bool:
    """Return whether the word names data, and not a program, an output or a system folder."""
    path = (cwd / word).resolve()
    is_system = path.parts[1:2] in (("proc",), ("sys",), ("dev",)) or path == Path("/tmp")
    # /dev/fd/N resolves to a file or pipe that the shell opened, which differs from run to run.
    if is_system or word.startswith(("/dev/fd/", "/proc/")):
        return False
    if path.is_dir():
        # The working directory and its parents are not inputs.
        return not (cwd.resolve().is_relative_to(path) or names_an_output(key))
    return path.is_file() and not is_program(cwd / word)


def fingerprints(words: Sequence[str], cwd: Path, started: float) -> dict[str, str]:
    """Return the fingerprint of each input, by the word that names it.

    A path that was modified after the time `started` is left out, because the job wrote it.
    """
    found: dict[str, str] = {}
    for key, word in expanded_paths(words, cwd):
        is_secret = _SECRET_NAME.search(f"{key} {Path(word).name}")
        if is_secret or word in found or len(found) >= _MAX_INPUTS:
            continue
        with suppress(OSError, ValueError, RuntimeError):
            if _is_input(key, word, cwd) and (cwd / word).stat().st_mtime <= started:
                found[word] = fingerprint(cwd / word)
    return found
