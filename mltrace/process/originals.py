"""Put back the user's files that a trial has changed. inside/originals.py has kept them.

What the trial wrote is moved to the folder written/, beside that of the originals. It replaces what
an earlier trial wrote to the same path. The work may be killed and repeated at any point.
"""

import fcntl
import math
import os
import shutil
from pathlib import Path
from typing import IO

# A file that was modified this long after a dead trial's last sign of life is someone else's work.
_SLACK_S = 60.0
_SUFFIXES = (".folder", ".existed", ".created")


def claim(folder: Path) -> IO[str]:
    """Keep the files from being put back until the result is closed, as trials may overlap."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = (folder / "trials.lock").open("a+")
    fcntl.flock(lock, fcntl.LOCK_SH)
    return lock


def put_back(folder: Path, last_alive: float = math.inf) -> list[str]:
    """Restore the files, unless another trial still runs. Return notes for the user."""
    if not folder.is_dir():
        return []
    try:
        with (folder / "trials.lock").open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return _put_back_all(folder, folder.with_name("written"), last_alive + _SLACK_S)
    except BlockingIOError:
        return []
    except OSError as error:
        return [f"The files that the trial changed were not put back ({error}). See {folder}."]


def _entries(folder: Path) -> dict[Path, Path]:
    """Return the entry of each path to put back, with a folder before what is in it."""
    files = (entry for entry in folder.iterdir() if entry.suffix in _SUFFIXES)
    entries = {Path(os.fsdecode(entry.read_bytes())): entry for entry in files}
    # If such a path is now a folder, the trial made it, and it goes with all that it holds.
    no_folders = {path for path, entry in entries.items() if entry.suffix != ".folder"}
    for path in list(entries):
        if not no_folders.isdisjoint(path.parents):
            entry = entries.pop(path)
            entry.unlink()
            entry.with_suffix(".content").unlink(missing_ok=True)
    return dict(sorted(entries.items()))


def _put_back_all(folder: Path, written: Path, latest: float) -> list[str]:
    notes = []
    for path, entry in _entries(folder).items():
        content = entry.with_suffix(".content")
        try:
            is_elsewhere = path.parent.resolve() != path.parent
            if is_elsewhere or (path.exists() and path.stat().st_mtime > latest):
                if os.path.lexists(content):
                    kept = content.rename(folder / f"{entry.stem}-{path.name}.kept")
                    notes.append(f"{path} has changed since. Its older version is {kept}.")
            elif entry.suffix == ".created":
                _set_aside(path, written)
            elif entry.suffix == ".existed" and os.path.lexists(content):
                _put_back_file(path, content, written)
            elif entry.suffix == ".folder" and (path.is_symlink() or not path.is_dir()):
                _set_aside(path, written)
                path.mkdir(parents=True)
            entry.unlink()
        except OSError as error:
            where = f" The original is {content}." if os.path.lexists(content) else ""
            notes.append(f"{path} could not be put back as it was ({error}).{where}")
    for entry in folder.glob("*.run"):
        entry.unlink()
    if any(path.is_file() for path in written.rglob("*")):
        notes.append(f"Your files are as they were. What the job saved is in {written}.")
    return notes


def _put_back_file(path: Path, content: Path, written: Path) -> None:
    is_still_empty = path.is_file() and not (path.lstat().st_size or content.lstat().st_size)
    if is_still_empty or (
        os.path.lexists(path) and os.path.samestat(path.lstat(), content.lstat())
    ):
        content.unlink()
    elif path.parent.is_dir() and not os.access(path.parent, os.W_OK):
        shutil.copy2(content, path)
        content.unlink()
    else:
        _set_aside(path, written)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(content, path)


def _set_aside(path: Path, written: Path) -> None:
    if os.path.lexists(path):
        target = written / path.relative_to(path.anchor)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        target.unlink(missing_ok=True)
        shutil.move(path, target)
