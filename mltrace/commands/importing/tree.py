"""The files under the folder to import, and which of them no run has claimed yet."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from mltrace.commands.importing import content
from mltrace.commands.importing.source import Skipped
from mltrace.formats.text import open_text
from mltrace.record.rundir import RunDir

_HEAD_CHARACTERS = 1 << 20
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")


def plain_name(path: Path) -> str:
    """Old folders are often compressed file by file."""
    return path.name.removesuffix(".gz")


def head(path: Path | None) -> str:
    """The start of a text file, which is all of a small one, without colours or odd spaces."""
    if path is None:
        return ""
    with open_text(path) as file:
        text = _COLOUR.sub("", file.read(_HEAD_CHARACTERS))
    return "\n".join(text.replace("\xa0", " ").splitlines())


def _why_not_entered(folder: Path) -> str | None:
    if folder.is_symlink():
        return "a link to a folder; import that folder itself"
    if folder.name.startswith(".") or folder.name in ("mlruns", "__pycache__", "site-packages"):
        return "a hidden folder, or a program's own"
    return None


def _is_packed_copy(path: Path) -> bool:
    """As `gzip --keep` leaves it."""
    plain = path.with_name(plain_name(path) or path.name)
    try:
        return plain != path and plain.is_file() and content.digest(plain) == content.digest(path)
    except OSError:
        return False


class Tree:
    def __init__(self, root: Path) -> None:
        self.skipped: list[Skipped] = []
        # Each folder comes before those inside it.
        self._free: dict[Path, list[Path]] = {}
        self._children: dict[Path, list[Path]] = {}
        if root.is_dir():
            self._walk(root)
        else:
            self._free[root.parent] = [root]

    def _walk(self, root: Path) -> None:
        def unreadable(error: OSError) -> None:
            self.skipped.append(Skipped(Path(error.filename), str(error.strerror), True))

        for name, inner, names in os.walk(root, onerror=unreadable):
            folder = Path(name)
            if RunDir(folder).journal.name in names and RunDir.all_under(folder, damaged_too=True):
                self.skipped.append(Skipped(folder, "a run directory; `mltrace sync` uploads it"))
                inner.clear()
                continue
            reasons = {child: _why_not_entered(folder / child) for child in sorted(inner)}
            self.skipped += [Skipped(folder / child, why) for child, why in reasons.items() if why]
            inner[:] = [child for child, why in reasons.items() if not why]
            self._children[folder] = list(map(folder.joinpath, inner))
            self._free[folder] = []
            for path in sorted(map(folder.joinpath, names)):
                if not path.is_file():
                    self.skipped.append(Skipped(path, "not a regular file"))
                elif _is_packed_copy(path):
                    self.skipped.append(Skipped(path, "a compressed copy of the file beside it"))
                else:
                    self._free[folder].append(path)

    @property
    def folders(self) -> list[Path]:
        return list(self._free)

    def files(self, folder: Path) -> list[Path]:
        return list(self._free.get(folder, ()))

    def matching(self, folder: Path, pattern: str) -> Iterator[tuple[Path, re.Match[str]]]:
        for path in self.files(folder):
            if match := re.fullmatch(pattern, plain_name(path), re.IGNORECASE):
                yield path, match

    def named(self, folder: Path, name: str) -> Path | None:
        return next((path for path, _ in self.matching(folder, re.escape(name))), None)

    def children(self, folder: Path) -> list[Path]:
        return self._children.get(folder, [])

    def claim(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path in self._free.get(path.parent, ()):
                self._free[path.parent].remove(path)

    def drop(self, folder: Path) -> None:
        self._free[folder] = []
        for child in self.children(folder):
            self.drop(child)
