"""Find the runs that a command line names, on disk or in a store."""

import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mltrace.errors import UsageError
from mltrace.record.run import Run
from mltrace.record.rundir import OUTPUTS, RunDir, readable
from mltrace.tracking import address
from mltrace.tracking.faults import StoreError
from mltrace.tracking.search import StoreReader


def _runs_in(folder: Path) -> tuple[list[Run], bool]:
    """Return the jobs in a folder, and whether it is a sweep or a folder of runs."""
    found = RunDir.all_under(folder, damaged_too=True)
    is_group = [run.path for run in found] != [folder.resolve()]
    # A sweep's points can be compared even if its own run is damaged.
    points = [] if is_group else found[0].points(damaged_too=True)
    if points:
        found, is_group = points, True
    intact = readable(found)
    # A node that was merged into the run of node 0 is not a job of its own.
    jobs = [run for run in intact if not run.header.is_sweep and not run.joined.exists()]
    if not jobs and len(intact) == len(found):
        raise UsageError(f"{folder} holds no run. Name a run directory, or a folder of them.")
    return [Run.of(job, job.result()) for job in jobs], is_group


def _runs_named(
    name: str, uri: str | None, reader: Callable[[], StoreReader]
) -> tuple[list[Run], bool]:
    """Return the runs that one name stands for, and whether it names a group of runs."""
    if name and Path(name).is_dir():
        return _runs_in(Path(name))
    if name and not uri and Path(OUTPUTS, name).is_dir():
        return _runs_in(Path(OUTPUTS, name))
    runs, is_group = reader().named(name)
    if not runs:
        raise UsageError(
            f"{reader().name} has no run or sweep '{name}'. Give an id or a run directory, and "
            "name the store with --uri."
        )
    return runs, is_group


def _without_duplicates(groups: Iterable[list[Run]]) -> Iterator[list[Run]]:
    """Keep each run in its first group only: a run that is named twice is not its own repeat."""
    seen: set[str] = set()
    for runs in groups:
        new = {run.id: run for run in runs if run.id not in seen}
        seen.update(new)
        if new:
            yield list(new.values())


@contextmanager
def selected(
    names: Sequence[str], condition: str | None, uri: str | None
) -> Iterator[list[list[Run]]]:
    """Yield the runs that are named or pass the filter `condition`, in groups, in the order given.

    Each sweep or folder of runs is a group, and so is the filter's result. All the single runs
    together form one more. The runs' artifacts can be read until the block ends.
    """
    with tempfile.TemporaryDirectory(prefix="mltrace-") as scratch:
        # Opening the store is slow, so it happens only if a name is not found on disk.
        reader = functools.cache(lambda: StoreReader(address.readable(uri), Path(scratch)))
        groups: dict[str | None, list[Run]] = {}
        try:
            for name in names:
                runs, is_group = _runs_named(name, uri, reader)
                groups.setdefault(name if is_group else None, []).extend(runs)
            if condition is not None:
                groups["--filter"] = reader().matching(condition)
            elif names and not any(groups.values()):
                raise UsageError("No run that was named can be read. Repair it, or name another.")
            yield list(_without_duplicates(groups.values()))
        except StoreError as error:
            raise UsageError(f"Cannot read the runs: {error}.") from error
