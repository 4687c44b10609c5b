"""An MLflow store, opened safely and with every failure turned into a StoreError.

MLflow takes seconds to import, so it is imported only inside the functions that need it.
"""

import functools
import gc
import logging
import os
import re
import shutil
import sqlite3
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from mltrace.imports import GC_THRESHOLD
from mltrace.record import tag_names
from mltrace.record.files import make_ignored_folder
from mltrace.tracking import address, default_store, mlflow_internals
from mltrace.tracking.faults import ReplacedError, StoreError, as_store_error

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

# With these, MLflow talks to the store and to nobody else: no usage reports, no model catalogue.
PRIVACY_DEFAULTS = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_CLIENT_DEFAULTS = {
    # With MLflow's own retries, one call to a dead server blocks for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    _TIMEOUT: "15",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
# A server answers for an artifact only once it has passed the file on to its own storage. It gets
# this many times the usual time-out, and in addition the time for the file at this speed.
_TRANSFER_TIMEOUT_FACTOR = 20
_SLOWEST_BYTES_PER_S = 100_000
# To read an older MLflow's SQLite file, mltrace upgrades a copy of it, but only up to this size.
_MAX_COPIED_BYTES = 1 << 30
# The longest page of search results that every store allows.
MAX_RUNS_FOUND = 1000
# The names that MLflow makes up for a run when `mlflow run` is not given --run-name.
_GENERATED_NAME = re.compile(r"[a-z]+-[a-z]+-\d+")


@contextmanager
def client_environment() -> Iterator[None]:
    """Apply the settings and silence MLflow's logging, until the block ends.

    MLflow takes these settings only from environment variables. They are applied at the entry
    points of mltrace's processes, and must never reach a job or stay behind in a user's notebook.

    A variable that the user has set wins over its default. MLflow decides on import whether to
    report usage, so the block must begin before MLflow is imported.
    """
    original = dict(os.environ)
    original_log_level = logging.root.manager.disable
    os.environ.update(PRIVACY_DEFAULTS | _CLIENT_DEFAULTS | original)
    # The user cannot override this one: asynchronous logging confirms data that is not yet stored.
    os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"
    logging.disable(logging.ERROR)
    original_thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        yield
    finally:
        # This also removes the variables that MLflow itself has set.
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
        logging.disable(original_log_level)
        gc.set_threshold(*original_thresholds)


@contextmanager
def transfer_timeout(size: int = 0) -> Iterator[int]:
    """Within `client_environment()`, allow for an artifact's transfer. Yield the limit in s."""
    usual = os.environ.get(_TIMEOUT, _CLIENT_DEFAULTS[_TIMEOUT])
    seconds = int(usual) * _TRANSFER_TIMEOUT_FACTOR + size // _SLOWEST_BYTES_PER_S
    os.environ[_TIMEOUT] = str(seconds)
    try:
        yield seconds
    finally:
        os.environ[_TIMEOUT] = usual


def _create_database(database: Path) -> None:
    """Create a SQLite store in a scratch file, then move it into place.

    Creating it in place is not safe: if MLflow is killed halfway, the database never opens again.
    """
    from mlflow import MlflowClient

    from mltrace.tracking import schema

    prefix = f".{database.name}.new-"
    for stale in database.parent.iterdir():
        if stale.name.startswith(prefix):
            stale.unlink()
    scratch = database.with_name(prefix + uuid.uuid4().hex)
    with schema.unsynced_writes(scratch):
        MlflowClient(f"sqlite:///{scratch}").get_experiment("0")
    if not address.has_content(database):
        scratch.replace(database)
    scratch.unlink(missing_ok=True)


def _discard_copy(database: Path) -> None:
    # MLflow keeps the file open for the life of the process, so deleting alone would free no space.
    database.write_bytes(b"")
    shutil.rmtree(database.parent, ignore_errors=True)


def if_known(fetch: Callable[[str], Any], identifier: str) -> Any:
    """Return `fetch(identifier)`, or None if the store has nothing with that id."""
    from mlflow.exceptions import MlflowException

    try:
        return fetch(identifier)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
    return None


class Store:
    """One MLflow store. Create and use it inside `client_environment()`.

    A `read_only` store is never created, and may be the SQLite file of an older MLflow.
    """

    def __init__(self, uri: str, read_only: bool = False) -> None:
        self.uri = uri
        self.name = address.public(uri)
        self._read_only = read_only
        self._database = address.sqlite_path(uri)
        self._client: MlflowClient | None = None
        self._inode: int | None = None
        # Import MLflow now, so that the slow import does not happen while the lock is held.
        import mlflow.tracking  # noqa: F401

    @contextmanager
    def session(self, exclusive: bool = True) -> Iterator["MlflowClient"]:
        """Yield the client. Every error in the block is raised as a StoreError.

        Writers of a SQLite file take turns through a lock file, which is safer and faster than
        SQLite's own retries. Pass `exclusive=False` for work that does not write the database.
        """
        opens_or_writes = exclusive or self._client is None
        needs_lock = self._database and opens_or_writes and not self._read_only
        lock = FileLock(f"{self._database}.lock") if needs_lock else nullcontext()
        with as_store_error(self.name), lock, mlflow_internals.as_global_store(self.uri):
            if self._client is None:
                from mlflow import MlflowClient

                self._client = MlflowClient(self._prepare())
                self._inode = self._current_inode()
                if self._database and not self._read_only:
                    make_ignored_folder(default_store.own_folder(self._database))
                    default_store.link(self._database)
            if self._inode != self._current_inode():
                # The client would keep writing to the old file, which it still has open.
                raise ReplacedError(f"{self.name} was deleted or replaced while in use")
            yield self._client

    def _current_inode(self) -> int | None:
        database = self._database
        return database.stat().st_ino if database and database.exists() else None

    def _prepare(self) -> str:
        """Return the URI for MLflow to open. Refuse a database whose schema MLflow would change."""
        if not address.is_database(self.uri):
            return self.uri
        from mltrace.tracking import schema

        found = schema.inspect(self.uri)
        database = schema.sqlite_file(self.uri)
        if found is schema.Schema.CURRENT:
            return self.uri
        if found is schema.Schema.EMPTY and not self._read_only:
            if database and not address.has_content(database):
                _create_database(database)
            return self.uri
        may_copy = self._read_only and found is schema.Schema.OLDER
        if may_copy and database and database.stat().st_size <= _MAX_COPIED_BYTES:
            return self._upgraded_copy(database)
        raise schema.refusal(self.uri, found)

    def _upgraded_copy(self, database: Path) -> str:
        """Upgrade a temporary copy of an older MLflow's database, and return the copy's URI."""
        from mltrace.tracking import schema

        copy = Path(tempfile.mkdtemp(prefix="mltrace-")) / "copy.db"
        weakref.finalize(self, _discard_copy, copy)
        with (
            closing(schema.read_only_connection(database)) as original,
            closing(sqlite3.connect(copy)) as target,
        ):
            original.backup(target)
        schema.migrate(f"sqlite:///{copy}")
        return f"sqlite:///{copy}"

    def experiment_id(self, name: str) -> str:
        """Return the id of the experiment with this name, and create it if there is none."""
        with self.session() as client:
            if address.is_databricks(self.uri) and not name.startswith("/"):
                # Databricks takes only absolute paths, so a plain name goes into the user's folder.
                name = f"/Users/{self._databricks_user}/{name}"
            experiment = client.get_experiment_by_name(name)
            if experiment is None:
                try:
                    return str(client.create_experiment(name, self._artifact_location()))
                except Exception:
                    # Another process may have just created it.
                    experiment = client.get_experiment_by_name(name)
                    if experiment is None:
                        raise
        if experiment.lifecycle_stage != "active":
            raise StoreError(
                f"the experiment '{name}' was deleted; restore it with `mlflow experiments "
                f"restore --experiment-id {experiment.experiment_id}`"
            )
        return str(experiment.experiment_id)

    def _artifact_location(self) -> str | None:
        """Return a folder beside a SQLite store, for the artifacts of a new experiment.

        MLflow's default depends on the working directory of whoever creates the experiment. It
        is also ./mlruns, which MLflow 2 would take for its own store, and a damaged one.
        """
        if self._database is None:
            return None
        return (default_store.own_folder(self._database) / uuid.uuid4().hex[:8]).as_uri()

    def runs_tagged(
        self,
        experiment_ids: list[str],
        run_dir_id: str,
        operator: str = "=",
        limit: int = MAX_RUNS_FOUND,
    ) -> list["Run"]:
        """Return the MLflow runs that were made from one run directory.

        Active runs come before deleted ones, and the order is the same for every caller. With the
        operator "LIKE", the id is a pattern in which % stands for any text.
        """
        from mlflow.entities import ViewType

        search = f"tags.`{tag_names.ID}` {operator} '{run_dir_id}'"
        with self.session() as client:
            runs = client.search_runs(experiment_ids, search, ViewType.ALL, limit)
        return sorted(runs, key=lambda run: (run.info.lifecycle_stage, run.info.run_id))

    def adopt_project_run(self, run_id: str, tags: Mapping[str, str], name: str) -> bool:
        """Take over the run that `mlflow run` made, and return whether that was possible.

        It is not possible if `mlflow run` did not make the run, or if an earlier mltrace command
        in the same project has already taken it.
        """
        from mlflow.entities import RunTag

        with self.session() as client:
            run = if_known(client.get_run, run_id)
            stored_tags = run.data.tags if run else {}
            if stored_tags.get("mlflow.source.type") != "PROJECT" or tag_names.ID in stored_tags:
                return False
            if _GENERATED_NAME.fullmatch(run.info.run_name or ""):
                client.update_run(run_id, name=name)
            client.log_batch(run_id, tags=[RunTag(*tag) for tag in tags.items()], synchronous=True)
        return True

    @functools.cached_property
    def _databricks_user(self) -> str:
        name = mlflow_internals.databricks_user(self.uri)
        if not name:
            raise StoreError(
                f"{self.uri} does not say which user you are; "
                "give tracking.experiment an absolute path"
            )
        return name
