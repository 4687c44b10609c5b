"""An MLflow store, opened safely and with every failure turned into a StoreError."""

import logging
import os
import shutil
import sqlite3
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from mltrace.record import tag_names
from mltrace.tracking import address, databricks
from mltrace.tracking.faults import ReplacedError, StoreError, classify

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_CLIENT_DEFAULTS = {
    # With MLflow's own retries, one call to a dead server blocks for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
# A larger database of an older MLflow is not copied just to be read.
_MAX_COPIED_BYTES = 1 << 30


def _client(uri: str) -> "MlflowClient":
    from mlflow import MlflowClient

    return MlflowClient(uri)


def _create_database(database: Path) -> None:
    """Migrate a scratch file and move it into place: a half-migrated database never opens."""
    for stale in database.parent.iterdir():
        if stale.name.startswith(f".{database.name}.new-"):
            stale.unlink()
    scratch = database.with_name(f".{database.name}.new-{uuid.uuid4().hex}")
    _client(f"sqlite:///{scratch}").get_experiment("0")
    if not (database.exists() and database.stat().st_size):
        scratch.replace(database)
    scratch.unlink(missing_ok=True)


def _discard_copy(database: Path) -> None:
    # MLflow keeps the file open for the life of the process, so deleting alone would free no space.
    database.write_bytes(b"")
    shutil.rmtree(database.parent, ignore_errors=True)


def if_known(fetch: Callable[[str], Any], identifier: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        return fetch(identifier)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
    return None


class Store:
    """Use only in a process of mltrace's own: opening one sets MLflow's environment."""

    def __init__(self, uri: str, read_only: bool = False) -> None:
        """A store that is only read is never created, and may be an older MLflow's SQLite file."""
        self.uri = uri
        self._read_only = read_only
        self._inode: int | None = None
        self.name = address.public(uri)
        self._database = address.sqlite_path(uri)
        self._client: MlflowClient | None = None
        os.environ.update(_CLIENT_DEFAULTS | address.quiet_environment() | dict(os.environ))
        # Asynchronous logging acknowledges what it has not stored.
        os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"
        # Artifact proxies are resolved against this variable, whatever the client was given.
        os.environ["MLFLOW_TRACKING_URI"] = uri
        logging.disable(logging.ERROR)
        # MLflow reads its environment on import; and this must not happen under the lock.
        import mlflow.tracking  # noqa: F401

    @contextmanager
    def session(self, exclusive: bool = True) -> Iterator["MlflowClient"]:
        """SQLite sessions take turns, which is safer and faster than its own retrying."""
        opens_or_writes = exclusive or self._client is None
        takes_turn = self._database and opens_or_writes and not self._read_only
        try:
            with FileLock(f"{self._database}.lock") if takes_turn else nullcontext():
                if self._client is None:
                    self._client = self._open()
                    self._inode = self._current_inode()
                if self._inode != self._current_inode():
                    # The client would go on with the file that it has open.
                    raise ReplacedError(f"{self.name} was deleted or replaced while in use")
                yield self._client
        except StoreError:
            raise
        except Exception as error:
            raise classify(error, self.name) from error

    def _current_inode(self) -> int | None:
        database = self._database
        return database.stat().st_ino if database and database.exists() else None

    def _open(self) -> "MlflowClient":
        """Open the store, unless MLflow would change the schema of an existing database."""
        if not address.is_database(self.uri):
            return _client(self.uri)
        from mltrace.tracking import schema

        found, database = schema.inspect(self.uri), schema.sqlite_file(self.uri)
        if found is schema.Schema.EMPTY and not self._read_only:
            if database and not (database.exists() and database.stat().st_size):
                _create_database(database)
            return _client(self.uri)
        if found is schema.Schema.CURRENT:
            return _client(self.uri)
        may_copy = self._read_only and found is schema.Schema.OLDER
        if may_copy and database and database.stat().st_size <= _MAX_COPIED_BYTES:
            return self._open_upgraded_copy(database)
        raise schema.refusal(self.uri, found)

    def _open_upgraded_copy(self, database: Path) -> "MlflowClient":
        from mltrace.tracking import schema

        copy = Path(tempfile.mkdtemp(prefix="mltrace-")) / "copy.db"
        weakref.finalize(self, _discard_copy, copy)
        with (
            closing(schema.read_only_connection(database)) as original,
            closing(sqlite3.connect(copy)) as target,
        ):
            original.backup(target)
        schema.migrate(f"sqlite:///{copy}")
        return _client(f"sqlite:///{copy}")

    def experiment_id(self, name: str) -> str:
        with self.session() as client:
            if address.is_databricks(self.uri):
                name = databricks.experiment_path(self.uri, name)
            experiment = client.get_experiment_by_name(name)
            if experiment is None:
                try:
                    return str(client.create_experiment(name, self._artifact_location()))
                except Exception:
                    # Another process may have been first.
                    experiment = client.get_experiment_by_name(name)
                    if experiment is None:
                        raise
        if experiment.lifecycle_stage != "active":
            raise StoreError(
                f"the experiment '{name}' was deleted; restore it with `mlflow experiments "
                f"restore --experiment-id {experiment.experiment_id}`",
                transient=False,
            )
        return str(experiment.experiment_id)

    def _artifact_location(self) -> str | None:
        # MLflow's default depends on the working directory of whoever creates the experiment.
        if self._database is None:
            return None
        return (self._database.parent / "mlruns" / uuid.uuid4().hex[:8]).as_uri()

    def runs_tagged(self, experiment_ids: list[str], trace_id: str) -> list["Run"]:
        """The runs, deleted ones too, that were made from one run directory; oldest id first."""
        from mlflow.entities import ViewType

        search = f"tags.`{tag_names.ID}` = '{trace_id}'"
        with self.session() as client:
            runs = client.search_runs(experiment_ids, search, ViewType.ALL)
        return sorted(runs, key=lambda run: (run.info.lifecycle_stage, run.info.run_id))
