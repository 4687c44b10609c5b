"""Every use of MLflow's private or undocumented parts. Each is needed from MLflow 3.10 to 3.19.

Check this file before raising the bound on MLflow in pyproject.toml. view.py also depends on an
undocumented format, that of the UI's saved views from MLflow 3.18 on.
"""

import copy
import importlib
import importlib.metadata
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mltrace.imports import hidden

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run
    from sqlalchemy import Engine


def _has_plugins() -> bool:
    return any(
        entry.group.startswith("mlflow.") and not entry.module.startswith("mlflow.")
        for package in importlib.metadata.distributions()
        for entry in package.entry_points
    )


def import_for_uploads() -> None:
    """Import MLflow without the libraries that only its models and data sets use.

    That saves about 85 MiB, and some time. MLflow supports running without them: the package
    mlflow-skinny has the same code, and requires none of them.
    """
    # MLflow loads its plugins on import, and leaves out one that misses a library.
    with nullcontext() if _has_plugins() else hidden("numpy", "pandas", "pyarrow", "scipy"):
        import mlflow  # noqa: F401


def complete_artifact_store(location: str) -> bool:
    """Give an artifact store what `import_for_uploads` hid. Return whether it lacked anything.

    Of MLflow's own stores only that for HDFS does, as it ignores a failed import of Arrow.
    """
    store = sys.modules.get("mlflow.store.artifact.hdfs_artifact_repo")
    is_hdfs = location.startswith(("hdfs:", "viewfs:"))
    if not (is_hdfs and store) or hasattr(store, "HadoopFileSystem"):
        return False
    return hasattr(importlib.reload(store), "HadoopFileSystem")


def remember_artifact_store(client: "MlflowClient", run: "Run") -> None:
    """Spare the client fetching the whole run again, to learn where its artifacts go."""
    # The first upload meets any error again, and reports it.
    with suppress(Exception):
        service = copy.copy(client._tracking_client)
        service.get_run = lambda _: run  # type: ignore[method-assign]
        service._get_artifact_repo(run.info.run_id)


@contextmanager
def as_global_store(uri: str) -> Iterator[None]:
    """Make `uri` MLflow's global tracking URI until the block ends.

    Some artifact stores and plugins use the global URI, whichever URI the client was given.
    `mlflow.set_tracking_uri` is of no use here, because it also changes the environment.
    """
    from mlflow.tracking._tracking_service import utils

    original = utils._tracking_uri
    utils._tracking_uri = uri  # type: ignore[assignment]
    try:
        yield
    finally:
        utils._tracking_uri = original


def migrations_folder() -> Path:
    """Return the folder of Alembic's scripts, which name the schema's revisions."""
    import mlflow

    return Path(mlflow.__file__).parent / "store" / "db_migrations"


def upgrade_database(engine: "Engine") -> None:
    """Do what `mlflow db upgrade` does, which has no public function."""
    from mlflow.store.db.utils import _upgrade_db

    _upgrade_db(engine)


def server_version(uri: str) -> str:
    """Return the MLflow version of a server, or "". The client cannot ask for it."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    answer = http_request(get_default_host_creds(uri), "/version", "GET")
    return str(answer.text) if answer.ok else ""


def databricks_url(uri: str) -> str:
    """Return the web address of a Databricks workspace, which its URI lacks."""
    from mlflow.utils.databricks_utils import get_databricks_host_creds

    return str(get_databricks_host_creds(uri).host).rstrip("/")


def databricks_user(uri: str) -> str | None:
    """Return the name of the user whose credentials a Databricks URI stands for."""
    from mlflow.utils.databricks_utils import get_databricks_host_creds
    from mlflow.utils.rest_utils import http_request

    answer = http_request(get_databricks_host_creds(uri), "/api/2.0/preview/scim/v2/Me", "GET")
    answer.raise_for_status()
    name: str | None = answer.json().get("userName")
    return name
