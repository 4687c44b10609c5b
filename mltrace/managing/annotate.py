"""Add a note or an exclusion to a run: in its directory, and in each store that has it."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mltrace.comparison.arms import left_out_remarks
from mltrace.console import say
from mltrace.errors import UsageError, describe
from mltrace.finalize.reports import description
from mltrace.finding.finder import Found, finding
from mltrace.managing.show import present_comparison
from mltrace.record import annotations, tag_names
from mltrace.record.run import Run
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.record.secrets.names import SecretNames
from mltrace.record.secrets.redact import Redactor, find_secrets
from mltrace.sweep import summaries
from mltrace.tracking import address, notes
from mltrace.tracking.address import ID_PATTERN
from mltrace.tracking.cursor import Cursor
from mltrace.tracking.faults import StoreError
from mltrace.tracking.store import Store
from mltrace.upload.uploader import may_write
from mltrace.wording import one_line

_MAX_NOTE_LENGTH = 2000


def _folder_of(run: Run, found: Found) -> RunDir | None:
    """Return the run's directory. A run that was read from a store may have one in outputs/."""
    if run.id in found.folders or not ID_PATTERN.fullmatch(run.id):
        return found.folders.get(run.id)
    folder = RunDir(Path(OUTPUTS, run.id))
    return None if folder.is_gone else folder


class _Stores:
    """Opens each store once, and gives up on one that does not answer."""

    def __init__(self, chosen: str | None) -> None:
        self._chosen = address.readable(chosen)
        self._opened: dict[str, Store] = {}
        self._failed: set[str] = set()

    def open(self, name: str) -> Store:
        uri = self._chosen if name == address.public(self._chosen) else address.with_password(name)
        database = address.sqlite_path(uri)
        if database and not address.has_content(database):
            raise StoreError(f"{database} is gone", transient=True)
        if not may_write(uri):
            raise StoreError("a compute node writes no SQLite store", transient=True)
        if name not in self._opened:
            self._opened[name] = Store(uri)
        return self._opened[name]

    def send(self, folder: RunDir) -> None:
        """Update the stores that have the run. A later upload takes the annotations along."""
        for cursor in Cursor.all_of(folder):
            if cursor.run_id and cursor.store not in self._failed:
                try:
                    if not notes.send(folder, self.open(cursor.store), cursor.run_id):
                        say(f"{folder.path.name} was deleted in MLflow, so no comparison has it.")
                except StoreError as error:
                    if error.transient:
                        self._failed.add(cursor.store)
                    say(
                        f"The change to {folder.path.name} is saved, but is not in MLflow yet: "
                        f"{error}. To send it, run `mltrace sync`."
                    )


def _add_tags(found: Found, runs: list[Run], tags: Mapping[str, str], uri: str | None) -> None:
    """Set tags on some of the runs that were found. An empty value takes a tag away."""
    folders = {run.id: _folder_of(run, found) for run in runs}
    if not (found.reader or all(folders.values())):
        raise UsageError(
            "This copy of the sweep has only the results of its points, so nothing was changed. "
            "Name the original, or its store with --uri."
        )
    stores = _Stores(uri)
    on_disk = list(filter(None, folders.values()))
    try:
        for folder in on_disk:
            with annotations.editing(folder) as saved:
                saved.change(tags)
        for sweep in {folder.path.with_suffix("") for folder in on_disk if folder.header.sweep}:
            if RunDir(sweep).point_summaries.exists():
                summaries.write(RunDir(sweep))
    except OSError as error:
        raise UsageError(
            f"Cannot write {error.filename or 'to the run'} ({describe(error)}). Remove the cause, "
            "and run this again."
        ) from error
    for run in runs:
        if found.reader and run.id not in found.folders and not run.deleted:
            try:
                notes.set_tags(stores.open(found.reader.name), found.reader.mlflow_id(run), tags)
            except StoreError as error:
                raise UsageError(f"Cannot change {run.id}: {error}. Then try again.") from error
    for folder in on_disk:
        stores.send(folder)


def _masked(text: str, run: Run, found: Found) -> str:
    """Mask secrets as the run did. Once it is final, it no longer knows their values."""
    listed = (run.params.get(f"secrets.{key}", "") for key in ("names", "exempt"))
    secret_names = SecretNames(*(tuple(re.findall(r"[\w.*?\-]+", item)) for item in listed))
    values = set(find_secrets(dict(os.environ), names=secret_names))
    if run.id in found.folders:
        with suppress(OSError):
            values |= found.folders[run.id].redactor().values
    return str(Redactor(values, secret_names).tree(text))


def add_note(name: str, text: str, uri: str | None) -> list[str]:
    """Add a note to a run or a sweep. Return a line for each run that got it."""
    if not 0 < len(text.strip()) <= _MAX_NOTE_LENGTH:
        raise UsageError(
            f"The note has {len(text.strip()):,} characters. Give 1 to {_MAX_NOTE_LENGTH:,}."
        )
    with finding(uri) as finder:
        found = finder.find_readable(name)
        runs = [found.sweep] if found.sweep else found.jobs
        if all(run.deleted for run in runs):
            raise UsageError(f"{name} was deleted in MLflow. Restore it there first.")
        text = one_line(" ".join(_masked(text, runs[0], found).split()))
        _add_tags(found, runs, annotations.new_note(text), uri)
    return [f"{one_line(run.id)}: noted: {text}" for run in runs]


def _describe_again(name: str, uri: str | None) -> None:
    """Give a sweep that has ended the description that fits the runs which count now."""
    # A run can have been copied without its sweep.
    with suppress(UsageError), finding(uri) as finder:
        found = finder.find(name)
        if not (found.sweep and found.jobs and tag_names.DESCRIPTION in found.sweep.tags):
            return
        comparison = present_comparison(found.sweep, found.jobs)
        if left_out := left_out_remarks([found.jobs]):
            left_out.append("The stored report may be from before that.")
            comparison = replace(comparison, search_answer=[])
        folder = _folder_of(found.sweep, found)
        store = folder.header.store if folder else found.reader.name if found.reader else None
        text = description(comparison, found.sweep, store, *left_out)
        _add_tags(found, [found.sweep], {tag_names.DESCRIPTION: text}, uri)


def exclude(names: Sequence[str], undo: bool, uri: str | None) -> Iterator[str]:
    """Leave runs out of comparisons, or count them again. Yield a line for each job."""
    with finding(uri) as finder:
        # All the names are looked up first, so that a mistake in one changes nothing.
        named = {name: finder.find(name) for name in names}
        for name, found in named.items():
            if not found.jobs:
                raise UsageError(f"{name} has no run that can be read. Name another.")
        for found in named.values():
            runs = [found.sweep, *found.jobs] if found.sweep else found.jobs
            _add_tags(found, runs, {tag_names.EXCLUDED: "" if undo else "true"}, uri)
            for job in found.jobs:
                state = "counts in comparisons again" if undo else "is left out of comparisons"
                state = "was deleted in MLflow, and stays left out" if job.deleted else state
                yield one_line(f"{job.id} ({job.name}) {state}.")
    sweeps = {
        str(job.folder.with_suffix("")) if job.folder else job.sweep
        for found in named.values()
        for job in found.jobs
        if job.sweep
    }
    for sweep in sweeps:
        _describe_again(sweep, uri)
