"""Upload a run directory to a store.

An upload can be interrupted at any point and repeated, and nothing is stored twice. The cursor
says where to continue. If a reply is lost, one batch is sent again, and MLflow ignores the points
that it already has.
"""

import json
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from mltrace.record import tag_names
from mltrace.record.causes import Cause, CauseKind
from mltrace.record.colors import GREY
from mltrace.record.files import LineFile
from mltrace.record.journal import MAX_POINTS, MetricPoint, Points, Tags, read_events
from mltrace.record.model import Outcome, Result
from mltrace.record.rundir import RunDir
from mltrace.record.stored_result import CAUSE_TAGS, cause_tags
from mltrace.tracking import address, mlflow_internals, notes, view
from mltrace.tracking.backlog import Backlog
from mltrace.tracking.cursor import Cursor
from mltrace.tracking.faults import (
    NoAnswerError,
    RejectedError,
    ReplacedError,
    StoreError,
    artifact_store_error,
)
from mltrace.tracking.store import Store, if_known, transfer_timeout

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

# MLflow's status for an outcome. Every other outcome is FAILED.
_STATUS = {
    Outcome.OK: "FINISHED",
    Outcome.TIMEOUT: "KILLED",
    Outcome.HUNG: "KILLED",
    Outcome.INTERRUPTED: "KILLED",
    Outcome.LOST: "KILLED",
}
# MLflow's limits: params and tags in one request, and the length of a value and of a run's name.
_MAX_TEXTS = 100
_MAX_TEXT_LENGTH = 6000
_MAX_NAME_LENGTH = 250
# While an artifact is uploaded, the store is asked this often whether it is still there.
_HEARTBEAT_S = 1.0
# Saving the cursor costs as much as storing a small artifact, which does no harm if it is repeated.
_SAVE_EVERY_S = 1.0


class _Text(NamedTuple):
    """A param or a tag, as `kind` says."""

    kind: str
    key: str
    value: str


_Record = MetricPoint | _Text


def _texts(kind: str, values: Mapping[str, str]) -> list[_Text]:
    # PostgreSQL refuses NUL characters. The full value of a long param is still in config.yaml.
    return [
        _Text(kind, key, value.replace("\0", "")[:_MAX_TEXT_LENGTH])
        for key, value in values.items()
    ]


def _records_of(result: Result) -> list[_Record]:
    tags = {**result.tags, tag_names.OUTCOME: str(result.outcome), **cause_tags(result.cause)}
    if result.outcome != Outcome.OK:
        # A run that ended early has a short time, which must not look like a result.
        tags[tag_names.COLOR] = GREY
    ended_ms = int(result.ended * 1000)
    points = [MetricPoint(key, value, ended_ms, 0) for key, value in result.metrics.items()]
    return [*points, *_texts("tag", tags)]


def is_complete(stored: "MlflowRun") -> bool:
    """Return whether a run in the store has ended and has all its artifacts."""
    return stored.info.status != "RUNNING" and tag_names.UPLOAD_INCOMPLETE not in stored.data.tags


def close_as_lost(store: Store, stored: "MlflowRun", cause: str) -> None:
    """End the MLflow run of a run directory that no longer exists."""
    run_id = stored.info.run_id
    if stored.info.status == "RUNNING" and stored.info.lifecycle_stage == "active":
        with store.session() as client:
            client.set_tag(run_id, tag_names.OUTCOME, str(Outcome.LOST))
            for name, value in cause_tags(Cause(CauseKind.UNKNOWN_END, cause)).items():
                client.set_tag(run_id, name, value)
            client.set_terminated(run_id, _STATUS[Outcome.LOST])


class Shipment:
    """One attempt to bring a store up to date with a run directory.

    The caller must hold the run's "sync" lock. `on_progress` is called after each completed step,
    and `on_heartbeat` from another thread whenever the store answers during a long upload.
    """

    def __init__(
        self,
        run: RunDir,
        store: Store,
        on_progress: Callable[[], None],
        on_heartbeat: Callable[[], None] | None = None,
        backlog: Backlog | None = None,
    ) -> None:
        self._backlog = backlog or Backlog()
        self._on_heartbeat = on_heartbeat
        self._run = run
        self._store = store
        self._on_progress = on_progress
        self.cursor = Cursor.load(run, store.uri)
        # Whether this attempt has created the MLflow run, which then has no outdated tags.
        self._is_new = False

    def ship(self) -> None:
        """Send what the store lacks. If the run is final, close it and mark its cursor as done."""
        if self.cursor.done:
            return
        try:
            self._ship()
        except StoreError as error:
            if not error.transient and self.cursor.run_id:
                # If the store has lost the run, this raises an error with better advice.
                self._stored_run()
            raise

    def ship_series(self, result: Result | None = None) -> None:
        """Send the params, the journal so far and any result, in few batches of whole events."""
        if self.cursor.run_id is None:
            self._find_or_create_run()
        if self.cursor.done:
            return
        batch: list[_Record] = []
        if not self.cursor.described:
            batch += _texts("param", self._new_params()) + _texts("tag", self._run.header.tags)
        batch_end = self.cursor.journal_offset
        for event, event_end in read_events(self._run.journal, batch_end):
            records: Sequence[_Record] = []
            if isinstance(event, Points):
                records = event.points
            elif isinstance(event, Tags):
                records = _texts("tag", event.tags)
            if len(batch) + len(records) > MAX_POINTS:
                self._ship_batch(batch, batch_end)
                batch = []
            batch += records
            batch_end = event_end
        self._ship_batch(batch + (_records_of(result) if result else []), batch_end)

    def _ship_batch(self, batch: list[_Record], end_offset: int) -> None:
        self._send(batch)
        if end_offset != self.cursor.journal_offset or not self.cursor.described:
            self.cursor.journal_offset, self.cursor.described = end_offset, True
            self._save_progress()

    def _ship(self) -> None:
        # Read the result first: if there is one, the journal and the artifacts no longer change.
        result = self._run.result()
        self.ship_series(result)
        if self.cursor.done:
            return
        if result is None:
            artifacts = self._run.artifacts.files()
            self._ship_files(self._run.preview.files() | artifacts)
            return
        try:
            self._ship_files(self._run.artifacts.files())
        except StoreError as error:
            self._close_without_artifacts(result, error)
            raise
        self._close(result)

    def _save_progress(self) -> None:
        self.cursor.save(self._run)
        self._on_progress()

    @property
    def _run_id(self) -> str:
        assert self.cursor.run_id is not None
        return self.cursor.run_id

    def _stored_run(self) -> "MlflowRun":
        """Return the MLflow run. Raises ReplacedError if the store no longer knows it."""
        with self._store.session() as client:
            stored: MlflowRun | None = if_known(client.get_run, self._run_id)
        if stored is None:
            raise ReplacedError(
                f"{self._store.name} no longer has the run, as when a database was replaced"
            )
        return stored

    def _active_run(self) -> "MlflowRun":
        """Return the MLflow run. Raises StoreError if someone has deleted it."""
        stored = self._stored_run()
        if stored.info.lifecycle_stage != "active":
            # If the whole experiment was deleted, this raises an error that says so.
            self._store.experiment_id(self._run.header.experiment)
            restore = f"mlflow runs restore --run-id {self._run_id}"
            raise StoreError(f"its MLflow run was deleted; restore it with `{restore}`")
        return stored

    def _experiment_id(self) -> str:
        """Return the experiment of `mlflow run` if the store has it, or else the configured one."""
        if self.cursor.project_experiment:
            with self._store.session() as client:
                if if_known(client.get_experiment, self.cursor.project_experiment):
                    return self.cursor.project_experiment
        return self._store.experiment_id(self._run.header.experiment)

    def _new_params(self) -> dict[str, str]:
        """Return the params, without those that `mlflow run` has logged: a param cannot change."""
        params = self._run.header.params
        if not self.cursor.project_experiment:
            return params
        logged = self._stored_run().data.params
        return {key: value for key, value in params.items() if key not in logged}

    def _find_or_create_run(self) -> None:
        header, cursor = self._run.header, self.cursor
        lacking_in = self._backlog.take(header, self._store)
        cursor.experiment_id = lacking_in or self._experiment_id()
        if address.is_databricks(self._store.uri):
            with self._store.session():
                cursor.workspace_url = mlflow_internals.databricks_url(self._store.uri)
        name = header.name[:_MAX_NAME_LENGTH]
        tags = {tag_names.ID: header.id, tag_names.KIND: header.kind}
        if header.sweep:
            tags[tag_names.SWEEP] = header.sweep
        # An earlier attempt may have created the run although its reply was lost. A client cannot
        # choose the run's id, so the run is looked up by its tag.
        may_exist = cursor.creations or not lacking_in
        existing = self._store.runs_tagged([cursor.experiment_id], header.id) if may_exist else []
        if existing:
            cursor.run_id = existing[0].info.run_id
            cursor.done = self._is_already_imported(existing[0])
        elif cursor.project_run and self._store.adopt_project_run(cursor.project_run, tags, name):
            cursor.run_id = cursor.project_run
        else:
            cursor.creations += 1
            cursor.save(self._run)
            start_ms = int(header.created * 1000)
            with self._store.session() as client:
                created = client.create_run(cursor.experiment_id, start_ms, tags, name)
                mlflow_internals.remember_artifact_store(client, created)
            cursor.run_id, self._is_new = created.info.run_id, True
        self._save_progress()

    def _is_already_imported(self, stored: "MlflowRun") -> bool:
        """Return whether a copy of this imported run's files was imported in full before.

        The copy's points may have other times, so sending them again could store them twice.
        """
        header, tag = self._run.header, tag_names.GPU_SAMPLE_TIMES
        same_source_of_times = stored.data.tags.get(tag) == header.tags.get(tag)
        return bool(header.hints.imported) and is_complete(stored) and same_source_of_times

    def _ship_files(self, files: Mapping[str, Path]) -> None:
        """Upload the files that are new or have changed since they were last sent."""
        saved, sent = time.monotonic(), dict(self.cursor.artifacts)
        for name, path in files.items():
            try:
                stat = path.stat()
            except FileNotFoundError:
                continue  # It was a preview, and the final artifact has replaced it.
            version = [stat.st_size, stat.st_mtime_ns]
            if self.cursor.artifacts.get(name) == version:
                continue
            try:
                self._upload(name, path, stat.st_size)
            except RejectedError as error:
                self._record_rejection({"artifact": name}, error)
            except StoreError as error:
                location = self._stored_run().info.artifact_uri
                if mlflow_internals.complete_artifact_store(location):
                    self._ship_files(files)
                    return
                if location.startswith(("mlflow-artifacts:", "http:", "https:")):
                    raise  # The server stores the artifacts, so the error is already about it.
                raise artifact_store_error(error, address.public(location)) from error
            self.cursor.artifacts[name] = version
            self._on_progress()
            if time.monotonic() - saved > _SAVE_EVERY_S:
                self.cursor.save(self._run)
                saved = time.monotonic()
        if self.cursor.artifacts != sent:
            self.cursor.save(self._run)

    def _upload(self, name: str, path: Path, size: int) -> None:
        folder = PurePosixPath(name).parent.as_posix()
        ended = threading.Event()
        try:
            with transfer_timeout(size) as limit_s, self._store.session(exclusive=False) as client:
                if self._on_heartbeat:
                    args = (client, ended, self._on_heartbeat)
                    threading.Thread(target=self._heartbeat, args=args, daemon=True).start()
                client.log_artifact(self._run_id, str(path), None if folder == "." else folder)
        except NoAnswerError as error:
            # If the store answers nothing at all, the caller's next request says so instead.
            raise StoreError(
                f"the upload of {name} took over {limit_s} s, although the store answers; "
                "raise MLFLOW_HTTP_REQUEST_TIMEOUT to allow more"
            ) from error
        finally:
            ended.set()

    def _heartbeat(
        self, client: "MlflowClient", ended: threading.Event, beat: Callable[[], None]
    ) -> None:
        while not ended.wait(_HEARTBEAT_S):
            with suppress(Exception):
                client.get_experiment(str(self.cursor.experiment_id))
                beat()

    def _close_without_artifacts(self, result: Result, error: StoreError) -> None:
        """End the run, and tag it as incomplete. Its job is over, so it must not stay RUNNING."""
        with suppress(StoreError), self._store.session() as client:
            reason = f"{error}. Then run `{error.command}`."
            client.set_tag(self._run_id, tag_names.UPLOAD_INCOMPLETE, reason)
            self._set_status(client, result)

    def _set_status(self, client: "MlflowClient", result: Result) -> None:
        status = _STATUS.get(result.outcome, "FAILED")
        client.set_terminated(self._run_id, status, int(result.ended * 1000))

    def _close(self, result: Result) -> None:
        self._delete_duplicates()
        stored_tags = {} if self._is_new else self._active_run().data.tags
        self._save_view(result)
        # If the run was closed before, as a resumed sweep was, it may still have these tags.
        outdated = {tag_names.UPLOAD_INCOMPLETE, *CAUSE_TAGS} - cause_tags(result.cause).keys()
        with self._store.session() as client:
            for tag in stored_tags.keys() & outdated:
                client.delete_tag(self._run_id, tag)
            self._set_status(client, result)
        # This comes after the result, whose description would replace the notes in it.
        notes.send(self._run, self._store, self._run_id, again=True)
        self.cursor.done = True
        self._save_progress()

    def _delete_duplicates(self) -> None:
        """Delete the runs that the store created late, for requests that had timed out."""
        if self.cursor.creations > 1 and self.cursor.experiment_id:
            for other in self._store.runs_tagged([self.cursor.experiment_id], self._run.header.id):
                if other.info.run_id != self._run_id and other.info.lifecycle_stage == "active":
                    with self._store.session() as client:
                        client.delete_run(other.info.run_id)

    def _save_view(self, result: Result) -> None:
        """Save a view for a sweep that has a comparison. If that is damaged, it gets no view."""
        path = self._run.artifacts.comparison.with_suffix(".json")
        if path.exists() and self.cursor.experiment_id:
            where = (self._store, self.cursor.experiment_id, self._run.header.id)
            with suppress(ValueError, LookupError, TypeError):
                self.cursor.view = view.save(*where, json.loads(path.read_bytes()), result.ended)

    def _send(self, batch: Sequence[_Record]) -> None:
        """Send records. A batch that is too large, or is rejected, is sent again in two halves.

        One bad record fails its whole batch. Halving isolates it, and the others are stored.
        """
        if not batch:
            return
        if len(batch) <= MAX_POINTS and sum(isinstance(r, _Text) for r in batch) <= _MAX_TEXTS:
            try:
                self._log_batch(batch)
                return
            except RejectedError as error:
                if len(batch) == 1:
                    self._record_rejection(batch[0]._asdict(), error)
                    return
        self._send(batch[: len(batch) // 2])
        self._send(batch[len(batch) // 2 :])

    def _log_batch(self, batch: Sequence[_Record]) -> None:
        from mlflow.entities import Metric, Param, RunTag

        metrics = [
            # MLflow would store infinity as 1.8e308, which looks like a measurement.
            Metric(r.key, r.value if math.isfinite(r.value) else math.nan, r.time_ms, r.step)
            for r in batch
            if isinstance(r, MetricPoint)
        ]
        texts = [record for record in batch if isinstance(record, _Text)]
        params = [Param(text.key, text.value) for text in texts if text.kind == "param"]
        # Of several values of a tag, the last counts.
        latest = {text.key: text.value for text in texts if text.kind == "tag"}
        tags = [RunTag(*tag) for tag in latest.items()]
        with self._store.session() as client:
            client.log_batch(self._run_id, metrics, params, tags, synchronous=True)

    def _record_rejection(self, record: Mapping[str, object], error: RejectedError) -> None:
        """Write a record that the store refused to the run's rejected.jsonl."""
        # MLflow rejects a write to a deleted run just as it rejects a bad key, so rule that out.
        self._active_run()
        with closing(LineFile(self._run.rejected)) as file:
            file.append(json.dumps({**record, "reason": str(error)}) + "\n")
        self.cursor.rejected += 1
