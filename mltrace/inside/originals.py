"""Keep each of the user's files before a trial changes it. process/originals.py puts them back.

The folder that MLTRACE_OBSERVER_ORIGINALS names has an entry for each path that was changed, from
the first time that it was. The entry's name is the path's hash, with one of these suffixes:

- .existed holds a file's path, and .content is the file: a hard link or, failing that, a copy.
- .folder holds a folder's path.
- .created holds a path that did not exist, and .run the id of the run that made it.

If a file cannot be kept, as on a full disk, the job's own operation fails with that error.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from . import files

_FOLDER = os.environ.get("MLTRACE_OBSERVER_ORIGINALS", "")
_SCRATCH = os.environ.get("MLTRACE_OBSERVER_SCRATCH", "")
_RUN = os.environ.get("MLTRACE_RUN_DIR", "")
_CHECKPOINT = re.compile(
    r".*\.(pt|pth|ckpt|safetensors)|.*(checkpoint|ckpt|step|epoch|iter)[-_=]?\d+.*", re.IGNORECASE
)
# The work done here raises audit events too.
_busy = threading.local()


@contextmanager
def _turn() -> Iterator[None]:
    """Take turns with the other threads and processes, such as the job's other ranks."""
    _busy.is_set = True
    try:
        with open(os.path.join(_FOLDER, "keeping.lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                # Closing would not do, if another thread has forked meanwhile.
                fcntl.flock(lock, fcntl.LOCK_UN)
    finally:
        _busy.is_set = False


def _located(path: Any, folder: int | None = None, follows: bool = False) -> str | None:
    """Return the real path that an operation will change, or None if it needs no keeping.

    `folder` is the descriptor that the path is relative to. `follows` is about a final link.
    """
    # A descriptor's file was kept when it was opened.
    if isinstance(path, int) or not _FOLDER or getattr(_busy, "is_set", False):
        return None
    name = os.fsdecode(path)
    if folder is not None and folder >= 0:
        name = os.path.join(f"/proc/self/fd/{folder}", name)
    parent, last = os.path.split(name)
    real = os.path.realpath(name) if follows else os.path.join(os.path.realpath(parent), last)
    real = os.path.normpath(real)
    is_scratch = _SCRATCH and f"{real}/".startswith(f"{_SCRATCH}/")
    return real if files.is_users(real) and not is_scratch else None


def _note(entry: str, path: str) -> None:
    with open(entry + ".new", "wb") as file:
        file.write(os.fsencode(path))
    os.rename(entry + ".new", entry)


def _entry(path: str) -> str:
    return os.path.join(_FOLDER, hashlib.sha256(os.fsencode(path)).hexdigest()[:32])


def _keep(path: str) -> None:
    """Record what is at a path, unless an earlier change has."""
    entry = _entry(path)
    if any(os.path.exists(entry + suffix) for suffix in (".folder", ".existed", ".created")):
        return
    if not os.path.lexists(path):
        _note(entry + ".run", _RUN)
        _note(entry + ".created", path)
    elif os.path.isfile(path) or os.path.islink(path):
        with suppress(FileNotFoundError):
            os.unlink(entry + ".content")
        # An empty file may be a lock that other processes hold. With a link, it would be replaced.
        if os.lstat(path).st_size:
            with suppress(OSError):
                os.link(path, entry + ".content", follow_symlinks=False)
        if not os.path.lexists(entry + ".content"):
            shutil.copy2(path, entry + ".content", follow_symlinks=False)
        _note(entry + ".existed", path)
    elif os.path.isdir(path):
        _note(entry + ".folder", path)


def _tree(path: str) -> list[str]:
    """Return everything at and under a path, each as what follows the path."""
    tails = [""]
    for folder, folders, names in () if os.path.islink(path) else os.walk(path):
        tails += [f"{folder[len(path) :]}/{name}" for name in folders + names]
    return tails


def _replace_by_copy(path: str, source: str, is_empty: bool = False) -> None:
    descriptor, copy = tempfile.mkstemp(dir=os.path.dirname(path))
    os.close(descriptor)
    try:
        if not is_empty:
            shutil.copyfile(source, copy)
        shutil.copystat(source, copy)
        os.rename(copy, path)
    except OSError:
        os.unlink(copy)
        raise


def before_write(name: Any, truncates: bool) -> None:
    """Keep a file, and see to it that no write reaches the kept one through a hard link."""
    path = _located(name, follows=True)
    if not path:
        return
    with _turn():
        _keep(path)
        if os.path.isfile(path) and os.stat(path).st_nlink > 1:
            if os.access(os.path.dirname(path), os.W_OK):
                _replace_by_copy(path, path, is_empty=truncates)
            elif os.path.exists(_entry(path) + ".content"):
                _replace_by_copy(_entry(path) + ".content", _entry(path) + ".content")


def _before_change(name: Any, folder: int | None = None) -> None:
    """Keep what is at a path that is about to be created, removed or replaced."""
    path = _located(name, folder)
    if path:
        with _turn():
            _keep(path)


def _before_rename(old: Any, new: Any, old_folder: int = -1, new_folder: int = -1) -> None:
    source, target = _located(old, old_folder), _located(new, new_folder)
    if source or target:
        with _turn():
            for tail in _tree(source or os.fsdecode(old)):
                for path in filter(None, (source, target)):
                    _keep(path + tail)


def _noted(entry: str) -> str:
    with open(entry, "rb") as file:
        return os.fsdecode(file.read())


def accept_preparations() -> None:
    """Leave in place what the trial has created before its first step, such as a data set."""
    with suppress(FileExistsError), _turn():
        # Only the first of the job's processes to take a step does this.
        os.mkdir(_entry(_RUN) + ".trains")
        names = (os.path.splitext(os.path.join(_FOLDER, name)) for name in os.listdir(_FOLDER))
        own = [e for e, suffix in names if suffix == ".created" and _noted(e + ".run") == _RUN]
        created = {_noted(entry + ".created") for entry in own}
        for path in created:
            # A checkpoint of step 0 among the user's own would be the newest to resume from.
            folder, name = os.path.split(path)
            if folder in created or not _CHECKPOINT.fullmatch(name):
                os.unlink(_entry(path) + ".created")


# The audit events, apart from "open", that announce a change.
HANDLERS: dict[str, Callable[..., None]] = {
    "os.remove": _before_change,
    "os.rmdir": _before_change,
    "os.rename": _before_rename,
    "os.mkdir": lambda path, mode, folder: _before_change(path, folder),
    "os.symlink": lambda source, path, folder: _before_change(path, folder),
    "os.link": lambda source, path, _, folder: _before_change(path, folder),
    "os.truncate": lambda path, length: before_write(path, truncates=False),
}


def before_command() -> None:
    """Keep what the `rm`, `mv` or `cp` that sys.argv names is about to change."""
    program, *words = sys.argv[1:]
    operands = [word for word in words if not word.startswith("-")]
    if program == "rm":
        for operand in operands:
            _before_rename(operand, operand)
    elif len(operands) > 1:
        target = operands.pop(0 if "-t" in words else -1)
        goes_into = os.path.isdir(target) and "-T" not in words
        for source in operands:
            path = os.path.join(target, os.path.basename(source.rstrip("/")))
            path = path if goes_into else target
            if program == "mv":
                _before_rename(source, path)
            else:
                for tail in _tree(source):
                    before_write(path + tail, truncates=False)
