"""Keep libraries from importing large optional packages that mltrace's processes never use."""

import atexit
import functools
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder

# Python's own threshold is 700. With that, looking for garbage takes a quarter of a large import.
GC_THRESHOLD = 50_000
# The start of a job makes fewer objects than this, unless it composes many points.
_START_GC_THRESHOLD = 400_000


class _Hider(MetaPathFinder):
    def __init__(self, packages: tuple[str, ...]) -> None:
        self._packages = packages

    def find_spec(self, name: str, *_: object) -> None:
        if name in self._packages:
            raise ModuleNotFoundError(f"No module named '{name}'", name=name)


@contextmanager
def hidden(*packages: str) -> Iterator[None]:
    """Make the packages look as if they were not installed, until the block ends."""
    hider = _Hider(packages)
    sys.meta_path.insert(0, hider)
    try:
        yield
    finally:
        sys.meta_path.remove(hider)


@functools.cache
def installed_version(package: str) -> str:
    # This import is slow enough to delay a job's start.
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown (not installed)"


@contextmanager
def starting_up() -> Iterator[None]:
    """Seldom look for garbage in the block, and never again among the objects that it leaves."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_START_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)


@contextmanager
def lean_analysis() -> Iterator[None]:
    """Spare needless work in a process that analyses one run and then exits."""
    gc.set_threshold(GC_THRESHOLD)
    # This skips the last search for garbage.
    atexit.register(gc.freeze)
    # Arrow would import pandas as soon as it converts an array.
    with hidden("pandas"):
        yield
