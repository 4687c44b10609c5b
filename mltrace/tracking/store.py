"""An MLflow store, opened safely and with every failure turned into a StoreError."""

import logging
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from mltrace.tracking import address
from mltrace.tracking.faults import StoreError, classify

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

    def __init__(self, uri: str) -> None:
        self.uri = uri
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
        database = self._database
        turn = database and (exclusive or self._client is None)
        try:
            with FileLock(f"{database}.lock") if turn else nullcontext():
                if self._client is None:
                    if database and not (database.exists() and database.stat().st_size):
                        _create_database(database)
                    self._client = _client(self.uri)
                yield self._client
        except StoreError:
            raise
        except Exception as error:
            raise classify(error, self.name) from error

    def experiment_id(self, name: str) -> str:
        with self.session() as client:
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

        search = f"tags.`mltrace.id` = '{trace_id}'"
        with self.session() as client:
            runs = client.search_runs(experiment_ids, search, ViewType.ALL)
        return sorted(runs, key=lambda run: (run.info.lifecycle_stage, run.info.run_id))
