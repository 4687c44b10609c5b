"""Where a store is, and links into its UI. This module does not import MLflow."""

import os
import re
import shlex
from pathlib import Path
from urllib.parse import quote, urlencode

from mltrace.errors import UsageError

OFFLINE = "offline"
UI_PORT = 5000
_SQLITE = "sqlite:///"
_SCHEMES = re.compile(r"(https?|(postgresql|mysql|mssql)(\+\w+)?)://.|databricks($|://)")


def configured(uri: str | None) -> str | None:
    """The store that the user chose, made absolute; None if they chose none."""
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri or uri == OFFLINE:
        return uri or None
    if database := sqlite_path(uri):
        if database.is_dir():
            raise UsageError(f"{database} is a folder. Name a database file in tracking.uri.")
        return _SQLITE + str(database.resolve())
    if not _SCHEMES.match(uri):
        raise UsageError(
            f"'{public(uri)}' is not a store that MLflow can write. Set tracking.uri to "
            "sqlite:///FILE, http(s)://SERVER, postgresql://... or offline."
        )
    return uri.rstrip("/")


def default(working_dir: Path) -> str:
    return _SQLITE + str(working_dir / "mlflow.db")


def readable(uri: str | None) -> str:
    """The store for a command that reads one."""
    store = configured(uri)
    return default(Path.cwd()) if store is None or store == OFFLINE else store


def sqlite_path(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)) if uri.startswith(_SQLITE) else None


def public(uri: str) -> str:
    """Without its password: fit to print and to store."""
    return re.sub(r"^(https?://)[^/]*@|(://[^/:@]*):[^/]*(@)", r"\1\2\3", uri)


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def how_to_serve(uri: str) -> str:
    """What a link needs before it works, as an aside."""
    if is_server(uri):
        return ""
    usual = os.environ.get("MLFLOW_TRACKING_URI") or default(Path.cwd())
    flag = "" if uri == usual else f" --uri {shlex.quote(public(uri))}"
    return f" (while `mltrace ui{flag}` runs)"


def _ui(uri: str) -> str:
    return public(uri) if is_server(uri) else f"http://127.0.0.1:{UI_PORT}"


# Without this parameter the UI opens in its GenAI mode, which hides runs.
_CLASSIC = {"workflowType": "machine_learning"}


def run_link(uri: str, experiment_id: str, run_id: str) -> str:
    return f"{_ui(uri)}/#/experiments/{experiment_id}/runs/{run_id}?{urlencode(_CLASSIC)}"


def sweep_filter(sweep: str) -> str:
    return f"tags.`mltrace.sweep` = '{sweep}' and tags.`mltrace.kind` != 'sweep'"


def sweep_link(uri: str, experiment_id: str, sweep: str, view: str | None) -> str:
    """A filter in the link would keep the UI from applying the view."""
    query = {**_CLASSIC, "searchFilter": sweep_filter(sweep)}
    if view:
        query = {**_CLASSIC, "compareRunsMode": "CHART", "viewStateShareKey": view}
    return f"{_ui(uri)}/#/experiments/{experiment_id}/runs?{urlencode(query, quote_via=quote)}"


def quiet_environment() -> dict[str, str]:
    """Defaults for mltrace's own MLflow processes: they talk to the store and nobody else."""
    defaults = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    return {name: os.environ.get(name, value) for name, value in defaults.items()}
