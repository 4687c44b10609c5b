"""Where a store is, and links into its UI. This module does not import MLflow."""

import os
import re
import shlex
from pathlib import Path
from urllib.parse import quote, urlencode

from mltrace.errors import UsageError
from mltrace.record import tag_names

OFFLINE = "offline"
UI_PORT = 5000
_SQLITE = "sqlite:///"
_SQLITE_FILE = re.compile(r"sqlite(?:\+\w+)?:///(?P<path>[^?]*)(?P<options>\?.*)?", re.DOTALL)
_DATABASE = re.compile(r"(sqlite|postgresql|mysql|mssql)(\+\w+)?:", re.IGNORECASE)
# MLflow decides which schemes it knows, as plugins add their own. Only those URIs are refused here
# that no plugin could make usable: folders, and a server or database that is not written in full.
_ANY_SCHEME = re.compile(r"(?!file:|sqlite\b)[a-z][a-z0-9+.-]*:(//.|[a-z])|databricks$")


def configured(uri: str | None) -> str | None:
    """The store that the user chose, made absolute; None if they chose none."""
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri or uri == OFFLINE:
        return uri or None
    sqlite = _SQLITE_FILE.fullmatch(uri)
    if sqlite:
        database = Path(sqlite["path"])
        if database.is_dir():
            raise UsageError(f"{database} is a folder. Name a database file in tracking.uri.")
        return f"{_SQLITE}{database.resolve()}{sqlite['options'] or ''}"
    if not _ANY_SCHEME.match(uri):
        raise UsageError(
            f"'{public(uri)}' is not a store that MLflow can write. Set tracking.uri to "
            "sqlite:///FILE, http(s)://SERVER, postgresql://..., a plugin's URI or offline."
        )
    return with_password(uri.rstrip("/"))


def with_password(uri: str) -> str:
    """Restore the password that `public` removed, if MLFLOW_TRACKING_URI has it."""
    from_environment = os.environ.get("MLFLOW_TRACKING_URI", "").rstrip("/")
    return from_environment if public(from_environment) == uri else uri


def default(working_dir: Path) -> str:
    return _SQLITE + str(working_dir / "mlflow.db")


def readable(uri: str | None) -> str:
    """The store for a command that reads one."""
    store = configured(uri)
    return default(Path.cwd()) if store is None or store == OFFLINE else store


def sqlite_path(uri: str) -> Path | None:
    sqlite = _SQLITE_FILE.fullmatch(uri)
    return Path(sqlite["path"]) if sqlite else None


def public(uri: str) -> str:
    """Without its password: fit to print and to store."""
    uri = re.sub(r"^(https?://)[^/]*@|(://[^/:@]*):[^/]*(@)", r"\1\2\3", uri)
    base, _, query = uri.partition("?")
    options = [
        option
        for option in query.split("&")
        if option and option.partition("=")[0].lower() not in ("password", "auth", "token")
    ]
    return f"{base}?{'&'.join(options)}" if options else base


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def is_database(uri: str) -> bool:
    """Whether MLflow opens the store's SQL database itself, with no server in between."""
    return bool(_DATABASE.match(uri))


def is_databricks(uri: str) -> bool:
    return uri == "databricks" or uri.startswith("databricks://")


def has_mlflow_ui(uri: str) -> bool:
    """Databricks and the services behind plugins have pages of their own, at other addresses."""
    return is_server(uri) or is_database(uri)


def how_to_serve(uri: str) -> str:
    """What a link needs before it works, as an aside."""
    if not is_database(uri):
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
    return f"tags.`{tag_names.SWEEP}` = '{sweep}' and tags.`{tag_names.KIND}` != 'sweep'"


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
