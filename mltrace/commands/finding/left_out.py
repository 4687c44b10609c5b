"""Find out which of the runs on disk were deleted or excluded in their stores."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mltrace.commands.finding.finder import Found
from mltrace.record import annotations, tag_names
from mltrace.record.run import Run
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.report.console import say
from mltrace.tracking import address, notes
from mltrace.tracking.cursor import Cursor
from mltrace.tracking.faults import StoreError
from mltrace.tracking.search import ID_PATTERN


class StoreCheck:
    """Asks the stores that runs were uploaded to. A store that fails is asked only once."""

    def __init__(self, uri: str | None) -> None:
        self._chosen = address.readable(uri)
        self._failed: set[str] = set()

    def jobs(self, found: Found) -> list[Run]:
        """Return the jobs, marked as deleted or excluded where a store says so."""
        runs = {run.id: run for run in found.jobs}
        cursors: dict[str, dict[str, Cursor]] = defaultdict(dict)
        for run_id in runs.keys() & found.folders.keys():
            for cursor in Cursor.all_of(found.folders[run_id]):
                if ID_PATTERN.fullmatch(cursor.run_id or ""):
                    cursors[cursor.store][run_id] = cursor
        for store, uploaded in cursors.items():
            deleted, excluded = self._ask(store, uploaded, found.folders)
            for run_id, cursor in uploaded.items():
                run = replace(
                    runs[run_id], deleted=runs[run_id].deleted or cursor.run_id in deleted
                )
                if cursor.run_id in excluded:
                    # An --undo that the store has not heard of yet is newer than its tag.
                    unsent = annotations.read(found.folders[run_id]).unsent(store)
                    run = replace(run, tags={**run.tags, tag_names.EXCLUDED: "true", **unsent})
                runs[run_id] = run
        return list(runs.values())

    def _ask(
        self, store: str, cursors: Mapping[str, Cursor], folders: Mapping[str, RunDir]
    ) -> tuple[set[str], set[str]]:
        if store in self._failed:
            return set(), set()
        is_chosen = store == address.public(self._chosen)
        is_ours = any(folders[run_id].path.parent == Path(OUTPUTS).resolve() for run_id in cursors)
        # The user's credentials must not go to a server that only somebody else's folder names.
        reason = "it was not asked; name it with --uri"
        if is_chosen or is_ours or address.sqlite_path(store):
            experiments = sorted({str(cursor.experiment_id) for cursor in cursors.values()})
            run_ids = [str(cursor.run_id) for cursor in cursors.values()]
            try:
                uri = self._chosen if is_chosen else address.with_password(store)
                return notes.left_out(uri, experiments, run_ids)
            except StoreError as error:
                reason = str(error)
        self._failed.add(store)
        say(f"Runs that were deleted or excluded only in {store} still count here: {reason}.")
        return set(), set()
