"""The store of an import: what it has from earlier ones, and uploading the rest."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from mltrace.commands.importing.monitor_files import Times
from mltrace.commands.importing.source import ID_PREFIX
from mltrace.commands.sync import sync
from mltrace.record import tag_names
from mltrace.record.rundir import RunDir
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor
from mltrace.tracking.faults import StoreError
from mltrace.tracking.store import Store
from mltrace.tracking.sync import is_complete

# MLflow's ViewType.ALL.
_DELETED_TOO = 3


class Stored(NamedTuple):
    """What an earlier import left of a run."""

    started: float
    trace_times: str | None
    # Uploaded to its end; or deleted, which a new import does not undo.
    closed: bool
    cursor: Cursor

    def covers(self, run: RunDir) -> bool:
        """Whether uploading the run would add nothing."""
        lacks = self.trace_times in (Times.NONE, Times.UNREAD)
        return self.closed and not (
            lacks and run.header.tags.get(tag_names.GPU_SAMPLE_TIMES) != self.trace_times
        )


class Destination:
    def __init__(self, uri: str, experiment: str) -> None:
        self.uri = uri
        # Once set, the store is left alone: each further run would wait for the same time-out.
        self.problem: str | None = None
        self.left_behind = 0
        self._experiment = experiment
        self._store: Store | None = None
        self._experiment_id: str | None = None

    @property
    def _is_open(self) -> bool:
        return self.uri != address.OFFLINE and self.problem is None

    def _connect(self) -> tuple[Store, str]:
        self._store = self._store or Store(self.uri)
        self._experiment_id = self._experiment_id or self._store.experiment_id(self._experiment)
        return self._store, self._experiment_id

    def id_ending_in(self, end: str) -> str | None:
        if not self._is_open:
            return None
        search = f"tags.`{tag_names.ID}` LIKE '{ID_PREFIX}%{end}'"
        try:
            store, experiment_id = self._connect()
            with store.session() as client:
                runs = client.search_runs([experiment_id], search, _DELETED_TOO)
        except StoreError as error:
            self.problem = str(error)
            return None
        return min((str(run.data.tags[tag_names.ID]) for run in runs), default=None)

    def lookup(self, run_id: str) -> Stored | None:
        if not self._is_open:
            return None
        try:
            store, experiment_id = self._connect()
            runs = store.runs_tagged([experiment_id], run_id)
        except StoreError as error:
            self.problem = str(error)
            return None
        if not runs:
            return None
        info = runs[0].info
        return Stored(
            info.start_time / 1000,
            runs[0].data.tags.get(tag_names.GPU_SAMPLE_TIMES),
            is_complete(runs[0]) or info.lifecycle_stage != "active",
            Cursor(store.name, experiment_id, info.run_id, done=True),
        )

    def upload(self, runs: Sequence[RunDir], twins: Mapping[str, Stored | None]) -> None:
        """Only these runs: others in outputs/ may be offline on purpose, or of another store.

        `twins` are the same runs in the store. One that is complete is left alone: if it came from
        a copy of the files its points have other times, and MLflow would keep both.
        """
        if self.uri == address.OFFLINE:
            return
        due: list[RunDir] = []
        for run in runs:
            twin = twins[run.header.id]
            # A sweep's own run comes last, and its comparison changes with any of its runs.
            if twin and twin.covers(run) and not (due and run.header.is_sweep):
                if not Cursor.load(run, self.uri).done:
                    twin.cursor.save(run)
            elif not Cursor.load(run, self.uri).done:
                due.append(run)
        for run in reversed(due):
            if (twin := twins[run.header.id]) and twin.closed:
                self._reopen(twin)
        for run in due:
            if not self._is_open or sync(run.path, self.uri, False):
                self.left_behind += 1

    def _reopen(self, twin: Stored) -> None:
        """So that it does not pass for complete if adding to it is cut short."""
        if self._store and self._is_open:
            with suppress(StoreError), self._store.session() as client:
                client.update_run(str(twin.cursor.run_id), "RUNNING")
