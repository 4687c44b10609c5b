"""Put the runs that a command line names into the groups that a comparison takes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mltrace.comparison.view import all_views
from mltrace.errors import UsageError
from mltrace.finding.finder import Finder, finding
from mltrace.finding.names import is_relative, tag_in
from mltrace.record.run import Run
from mltrace.record.rundir import OUTPUTS
from mltrace.tracking.notes import left_out
from mltrace.upload.left_out import StoreCheck


class Selected(NamedTuple):
    groups: list[list[Run]]
    # The own runs of the sweeps that were named.
    sweeps: list[Run]


def _without_duplicates(groups: Iterable[list[Run]]) -> Iterator[list[Run]]:
    """Keep each run in its first group only: a run that is named twice is not its own repeat."""
    seen: set[str] = set()
    for runs in groups:
        new = {run.id: run for run in runs if run.id not in seen}
        seen.update(new)
        if new:
            yield list(new.values())


def _all_runs(finder: Finder, check: StoreCheck) -> list[Run]:
    runs = []
    if any(not run.is_sweep for run in finder.local_runs):
        found = finder.find(OUTPUTS)
        runs = check.marked(found.jobs, found.folders)
    # Every run passes the empty filter.
    stored = finder.reader.matching("") if finder.has_store or not runs else []
    local = {run.id for run in runs}
    return runs + [run for run in stored if run.id not in local]


@contextmanager
def selected(
    names: Sequence[str], condition: str | None, uri: str | None, all_tagged: bool = False
) -> Iterator[Selected]:
    """Yield the runs that are named or pass the filter `condition`, in groups, in the order given.

    Each sweep, folder of runs or file is a group, and so are the filter's result and each name
    such as `latest`. All the other single runs together form one more. Excluded and deleted runs
    are among them, and are marked. The runs' artifacts can be read until the block ends.

    Without names or a filter, these are all the runs in outputs/, and then those in the store.
    With `all_tagged`, tag:KEY=VALUE stands for all of those that have the tag.
    """
    with finding(uri) as finder:
        check = StoreCheck(uri, left_out)
        groups: dict[str | None, list[Run]] = {}
        sweeps: dict[str, Run] = {}
        if not names and condition is None:
            groups[None] = _all_runs(finder, check)
        for name in names:
            if all_tagged and (tag := tag_in(name)):
                groups[name] = [run for run in _all_runs(finder, check) if run.has_tag(*tag)]
                if not groups[name]:
                    raise UsageError(f"No run has the tag {'='.join(tag)}. See `mltrace ls`.")
                continue
            if os.path.isfile(name):  # noqa: PTH113 (Path raises an error for a very long name)
                runs = (view.run_of_file(Path(name), finder.scratch) for view in all_views())
                if run := next(filter(None, runs), None):
                    groups[name] = [run]
                    continue
            found = finder.find(name)
            if found.sweep and not found.jobs and len(found.folders) <= 1:
                raise UsageError(
                    f"Sweep {found.sweep.id} has no points here. Wait for the first to start, or "
                    "name their store with --uri."
                )
            sweeps |= {sweep.id: sweep for sweep in found.sweeps}
            is_apart = found.is_group or is_relative(name)
            groups.setdefault(name if is_apart else None, []).extend(
                check.marked(found.jobs, found.folders)
            )
        if condition is not None:
            groups["--filter"] = finder.reader.matching(condition)
        elif names and not any(groups.values()):
            raise UsageError("No run that was named can be read. Repair it, or name another.")
        yield Selected(list(_without_duplicates(groups.values())), list(sweeps.values()))
