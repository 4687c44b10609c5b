"""From the RUNS of a command line to runs, on disk or in a store."""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mltrace.errors import UsageError
from mltrace.record.run import Run
from mltrace.record.rundir import OUTPUTS, RunDir, readable
from mltrace.tracking import address
from mltrace.tracking.faults import StoreError
from mltrace.tracking.search import Reader


def _stands_alone(run: RunDir) -> bool:
    return not run.header.is_sweep and not run.joined.exists()


def _on_disk(folder: Path) -> tuple[list[Run], bool]:
    """And whether they are a sweep's, or a folder's."""
    found = RunDir.all_under(folder, damaged_too=True)
    is_one = [run.path for run in found] == [folder.resolve()]
    # A sweep's points can be compared even if its own run is damaged.
    points = found[0].points(damaged_too=True) if is_one else []
    if points:
        found, is_one = points, False
    intact = readable(found)
    runs = [Run.of(run, run.result()) for run in intact if _stands_alone(run)]
    if not runs and len(intact) == len(found):
        raise UsageError(f"{folder} holds no run. Name a run directory, or a folder of them.")
    return runs, not is_one


@contextmanager
def selected(
    names: Sequence[str], condition: str | None, uri: str | None
) -> Iterator[list[list[Run]]]:
    """A list for each sweep and for the filter, and one for all single runs, in the order given.

    Their artifacts can be read until the block ends.
    """
    with tempfile.TemporaryDirectory(prefix="mltrace-") as scratch:
        reader = functools.cache(lambda: Reader(address.readable(uri), Path(scratch)))
        lists: dict[str | None, list[Run]] = {}
        try:
            for name in names:
                local = [Path(name), *([] if uri else [Path(OUTPUTS, name)])]
                folder = next((path for path in local if name and path.is_dir()), None)
                runs, several = _on_disk(folder) if folder else reader().named(name)
                if not (runs or folder):
                    raise UsageError(
                        f"{reader().name} has no run or sweep '{name}'. Give an id or a run "
                        "directory, and name the store with --uri."
                    )
                lists.setdefault(name if several else None, []).extend(runs)
            if names and condition is None and not any(lists.values()):
                raise UsageError("No run that was named can be read. Repair it, or name another.")
            if condition is not None:
                lists["--filter"] = reader().matching(condition)
            # A run that is named twice must not count as its own repeat.
            seen: set[str] = set()
            distinct = []
            for runs in lists.values():
                distinct.append(list({run.id: run for run in runs if run.id not in seen}.values()))
                seen.update(run.id for run in runs)
            yield list(filter(None, distinct))
        except StoreError as error:
            raise UsageError(f"Cannot read the runs: {error}.") from error
