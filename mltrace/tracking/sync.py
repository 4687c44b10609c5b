"""Ship a run directory to a store. Any call may be cut short and repeated: nothing doubles.

MLflow ignores a point that it already has, so after a lost reply only that batch is sent again.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from mltrace.record import tag_names
from mltrace.record.files import LineFile
from mltrace.record.journal import MAX_POINTS, MetricPoint, Points, Tags, read_events
from mltrace.record.model import Outcome, Result
from mltrace.record.rundir import RunDir
from mltrace.tracking import address, databricks, project, view
from mltrace.tracking.cursor import Cursor
from mltrace.tracking.faults import RejectedError, ReplacedError, StoreError, of_artifact_store
from mltrace.tracking.store import Store, if_known

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

_STATUS = {
    Outcome.OK: "FINISHED",
    Outcome.TIMEOUT: "KILLED",
    Outcome.INTERRUPTED: "KILLED",
    Outcome.LOST: "KILLED",
}
_MAX_TEXTS = 100
_MAX_TEXT_LENGTH = 6000


class _Text(NamedTuple):
    kind: str
    key: str
    value: str


def _texts(kind: str, values: Mapping[str, str]) -> list[_Text]:
    # PostgreSQL refuses NUL. config.yaml keeps what a long param loses.
    return [
        _Text(kind, key, value.replace("\0", "")[:_MAX_TEXT_LENGTH])
        for key, value in values.items()
    ]


def is_complete(stored: "MlflowRun") -> bool:
    return stored.info.status != "RUNNING" and tag_names.UPLOAD_INCOMPLETE not in stored.data.tags


def close_as_lost(store: Store, stored: "MlflowRun", cause: str) -> None:
    """End the MLflow run of a run directory that no longer exists."""
    run_id = stored.info.run_id
    if stored.info.status == "RUNNING" and stored.info.lifecycle_stage == "active":
        with store.session() as client:
            client.set_tag(run_id, tag_names.OUTCOME, str(Outcome.LOST))
            client.set_tag(run_id, tag_names.CAUSE, cause)
            client.set_terminated(run_id, _STATUS[Outcome.LOST])


class Shipment:
    """One pass over one run. The caller holds the run's sync lock."""

    def __init__(self, run: RunDir, store: Store, progress: Callable[[], None]) -> None:
        self._run = run
        self._store = store
        self._progress = progress
        self.cursor = Cursor.load(run, store.uri)

    def ship(self) -> None:
        """Send what the store lacks. A final run is closed, and its cursor marked done."""
        if self.cursor.done:
            return
        try:
            self._ship()
        except StoreError as error:
            if not error.transient and self.cursor.run_id:
                self._stored()
            raise

    def _stored(self) -> "MlflowRun":
        with self._store.session() as client:
            stored: MlflowRun | None = if_known(client.get_run, self._run_id)
        if stored is None:
            raise ReplacedError(
                f"{self._store.name} no longer has the run, as when a database was replaced"
            )
        return stored

    def _ship(self) -> None:
        # Read first: once there is a result, the journal and the artifacts no longer change.
        result = self._run.result()
        header = self._run.header
        if self.cursor.run_id is None:
            self._create()
        if self.cursor.done:
            return
        if not self.cursor.described:
            self._send(_texts("param", self._params()) + _texts("tag", header.tags))
            self.cursor.described = True
            self._save()
        self._ship_journal()
        if result:
            self._ship_result(result)
        files = self._run.artifacts.files()
        try:
            self._ship_files(files if result else self._run.preview.files() | files)
        except StoreError as error:
            if result:
                self._close_without_artifacts(result, error)
            raise
        if result:
            self._close(result)

    def _save(self) -> None:
        self.cursor.save(self._run)
        self._progress()

    @property
    def _run_id(self) -> str:
        assert self.cursor.run_id is not None
        return self.cursor.run_id

    def _experiment_id(self) -> str:
        chosen = self.cursor.project_experiment
        if chosen and project.has_experiment(self._store, chosen):
            return chosen
        return self._store.experiment_id(self._run.header.experiment)

    def _params(self) -> dict[str, str]:
        """`mlflow run` has logged its own as they were typed, and a param cannot change."""
        params = self._run.header.params
        if not self.cursor.project_experiment:
            return params
        with self._store.session() as client:
            logged = client.get_run(self._run_id).data.params
        return {key: value for key, value in params.items() if key not in logged}

    def _create(self) -> None:
        header = self._run.header
        experiment_id = self.cursor.experiment_id = self._experiment_id()
        if address.is_databricks(self._store.uri):
            with self._store.session():
                self.cursor.workspace_url = databricks.workspace_url(self._store.uri)
        # The reply to an earlier attempt may have been lost, and a client cannot choose the id.
        existing = self._store.runs_tagged([experiment_id], header.id)
        tags = {tag_names.ID: header.id, tag_names.KIND: header.kind}
        if header.sweep:
            tags[tag_names.SWEEP] = header.sweep
        if existing:
            self.cursor.run_id = existing[0].info.run_id
            # A copy of the same files was imported before, perhaps with other times.
            known = existing[0].data.tags
            same = known.get(tag_names.GPU_SAMPLE_TIMES) == header.tags.get(
                tag_names.GPU_SAMPLE_TIMES
            )
            self.cursor.done = bool(header.hints.imported) and is_complete(existing[0]) and same
        elif project.adopt(self._store, self.cursor.project_run, tags, header.name[:250]):
            self.cursor.run_id = self.cursor.project_run
        else:
            self.cursor.creations += 1
            self.cursor.save(self._run)
            with self._store.session() as client:
                start_ms = int(header.created * 1000)
                created = client.create_run(experiment_id, start_ms, tags, header.name[:250])
            self.cursor.run_id = created.info.run_id
        self._save()

    def _ship_journal(self) -> None:
        batch: list[MetricPoint | _Text] = []
        end = self.cursor.journal_offset
        for event, next_end in read_events(self._run.journal, end):
            records: list[MetricPoint | _Text] = []
            if isinstance(event, Points):
                records = [*event.points]
            elif isinstance(event, Tags):
                records = [*_texts("tag", event.tags)]
            if len(batch) + len(records) > MAX_POINTS:
                self._advance(batch, end)
                batch = []
            batch += records
            end = next_end
        self._advance(batch, end)

    def _advance(self, batch: list[MetricPoint | _Text], offset: int) -> None:
        if offset != self.cursor.journal_offset:
            self._send(batch)
            self.cursor.journal_offset = offset
            self._save()

    def _ship_result(self, result: Result) -> None:
        tags = {**result.tags, tag_names.OUTCOME: str(result.outcome)}
        if result.cause:
            tags[tag_names.CAUSE] = result.cause
        ended_ms = int(result.ended * 1000)
        points = [MetricPoint(key, value, ended_ms, 0) for key, value in result.metrics.items()]
        self._send([*points, *_texts("tag", tags)])

    def _ship_files(self, files: Mapping[str, Path]) -> None:
        for name, path in files.items():
            try:
                stat = path.stat()
            except FileNotFoundError:
                continue  # A preview, which the final artifact has replaced.
            if self.cursor.artifacts.get(name) == [stat.st_size, stat.st_mtime_ns]:
                continue
            folder = PurePosixPath(name).parent.as_posix()
            try:
                with self._store.session(exclusive=False) as client:
                    client.log_artifact(self._run_id, str(path), None if folder == "." else folder)
            except RejectedError as error:
                self._set_aside({"artifact": name}, error)
            except StoreError as error:
                location = self._stored().info.artifact_uri
                if location.startswith(("mlflow-artifacts:", "http:", "https:")):
                    raise
                raise of_artifact_store(error, address.public(location)) from error
            self.cursor.artifacts[name] = [stat.st_size, stat.st_mtime_ns]
            self._save()

    def _close_without_artifacts(self, result: Result, error: StoreError) -> None:
        """The job is over and its figures have landed, so the run must not stay RUNNING."""
        with suppress(StoreError), self._store.session() as client:
            why = f"{error}. Then run `{error.command}`."
            client.set_tag(self._run_id, tag_names.UPLOAD_INCOMPLETE, why)
            self._set_status(client, result)

    def _set_status(self, client: "MlflowClient", result: Result) -> None:
        status = _STATUS.get(result.outcome, "FAILED")
        client.set_terminated(self._run_id, status, int(result.ended * 1000))

    def _close(self, result: Result) -> None:
        if self.cursor.creations > 1 and self.cursor.experiment_id:
            # A request that had timed out can still have been carried out, after our search.
            for twin in self._store.runs_tagged([self.cursor.experiment_id], self._run.header.id):
                if twin.info.run_id != self._run_id and twin.info.lifecycle_stage == "active":
                    with self._store.session() as client:
                        client.delete_run(twin.info.run_id)
        stored = self._active_run()
        comparison = self._run.artifacts.comparison.with_suffix(".json")
        if comparison.exists() and self.cursor.experiment_id:
            where = (self._store, self.cursor.experiment_id, self._run.header.id)
            # A damaged comparison costs only the view.
            with suppress(ValueError, LookupError, TypeError):
                content = json.loads(comparison.read_bytes())
                self.cursor.view = view.save(*where, content, result.ended)
        # An earlier end of the run, such as a sweep's before it was resumed, may have left these.
        outdated = (
            [tag_names.UPLOAD_INCOMPLETE]
            if result.cause
            else [tag_names.UPLOAD_INCOMPLETE, tag_names.CAUSE]
        )
        with self._store.session() as client:
            for tag in stored.data.tags.keys() & outdated:
                client.delete_tag(self._run_id, tag)
            self._set_status(client, result)
        self.cursor.done = True
        self._save()

    def _send(self, records: Iterable[MetricPoint | _Text]) -> None:
        """One bad record fails its whole batch, so halve a rejected batch until it is alone."""
        batch = list(records)
        if not batch:
            return
        if len(batch) <= MAX_POINTS and sum(isinstance(r, _Text) for r in batch) <= _MAX_TEXTS:
            try:
                self._log_batch(batch)
                return
            except RejectedError as error:
                if len(batch) == 1:
                    self._set_aside(batch[0]._asdict(), error)
                    return
        self._send(batch[: len(batch) // 2])
        self._send(batch[len(batch) // 2 :])

    def _log_batch(self, batch: list[MetricPoint | _Text]) -> None:
        from mlflow.entities import Metric, Param, RunTag

        metrics = [
            # MLflow would store infinity as 1.8e308, which looks like a measurement.
            Metric(r.key, r.value if math.isfinite(r.value) else math.nan, r.time_ms, r.step)
            for r in batch
            if isinstance(r, MetricPoint)
        ]
        texts = [record for record in batch if isinstance(record, _Text)]
        params = [Param(text.key, text.value) for text in texts if text.kind == "param"]
        tags = [RunTag(text.key, text.value) for text in texts if text.kind == "tag"]
        with self._store.session() as client:
            client.log_batch(self._run_id, metrics, params, tags, synchronous=True)

    def _set_aside(self, record: Mapping[str, object], error: RejectedError) -> None:
        # MLflow rejects a write to a deleted run just as it rejects a bad key.
        self._active_run()
        with closing(LineFile(self._run.rejected)) as file:
            file.append(json.dumps({**record, "reason": str(error)}) + "\n")
        self.cursor.rejected += 1

    def _active_run(self) -> "MlflowRun":
        """Return the MLflow run. Raises StoreError if it was deleted."""
        stored = self._stored()
        if stored.info.lifecycle_stage != "active":
            self._store.experiment_id(self._run.header.experiment)
            raise StoreError(
                "its MLflow run was deleted; restore it with "
                f"`mlflow runs restore --run-id {self._run_id}`",
                transient=False,
            )
        return stored
