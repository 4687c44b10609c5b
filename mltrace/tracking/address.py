"""The URI of a store, and links into its web UI. This module does not import MLflow."""

import os
import re
import shlex
from pathlib import Path
from urllib.parse import quote, urlencode

from mltrace.errors import UsageError
from mltrace.record import tag_names
from mltrace.record.model import SWEEP_KIND
from mltrace.tracking import default_store, local_ui

# In place of a URI, this means that runs are recorded on disk and not uploaded.
OFFLINE = "offline"
# A filter in MLflow's syntax that leaves out the runs which represent whole sweeps.
JOBS_ONLY = f"tags.`{tag_names.KIND}` != '{SWEEP_KIND}'"
# Only a name of this form can be an id. Other characters could change the meaning of a filter.
ID_PATTERN = re.compile(r"[\w.\-]+")
_SQLITE = "sqlite:///"
_SQLITE_FILE = re.compile(r"sqlite(?:\+\w+)?:///(?P<path>[^?]*)(?P<options>\?.*)?", re.DOTALL)
_DATABASE = re.compile(r"(sqlite|postgresql|mysql|mssql)(\+\w+)?:", re.IGNORECASE)
# MLflow decides which schemes it knows, as plugins add their own. Only those URIs are refused here
# that no plugin could make usable: folders, and a server or database that is not written in full.
_ANY_SCHEME = re.compile(r"(?!file:|sqlite\b)[a-z][a-z0-9+.-]*:(//.|[a-z])|databricks$")
# Without this link parameter the UI opens in its GenAI mode, which hides runs.
_CLASSIC_MODE = {"workflowType": "machine_learning"}


def configured(uri: str | None) -> str | None:
    """Return the store that the user chose with `uri` or MLFLOW_TRACKING_URI, or None.

    The path of a SQLite file is made absolute. Raises UsageError if the URI cannot be a store.
    """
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
    """Return the store that is used when the user chooses none."""
    return _SQLITE + str(default_store.database(working_dir))


def readable(uri: str | None) -> str:
    """Return the store for a command that reads one: the chosen store, or else the default."""
    store = configured(uri)
    return default(Path.cwd()) if store is None or store == OFFLINE else store


def sqlite_path(uri: str) -> Path | None:
    """Return the file of a SQLite store, or None for another kind of store."""
    sqlite = _SQLITE_FILE.fullmatch(uri)
    return Path(sqlite["path"]) if sqlite else None


def has_content(database: Path) -> bool:
    return database.exists() and database.stat().st_size > 0


def public(uri: str) -> str:
    """Return the URI without its password or token, so that it can be printed and stored."""
    # A web server's URI loses the user's name too. A database's URI keeps it.
    uri = re.sub(r"^(https?://)[^/]*@|(://[^/:@]*):[^/]*(@)", r"\1\2\3", uri)
    base, _, query = uri.partition("?")
    secret_option = re.compile(r"(password|auth|token)(=|$)", re.IGNORECASE)
    options = [option for option in query.split("&") if option and not secret_option.match(option)]
    return f"{base}?{'&'.join(options)}" if options else base


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def is_database(uri: str) -> bool:
    """Return whether MLflow opens the store's SQL database itself, with no server in between."""
    return bool(_DATABASE.match(uri))


def is_databricks(uri: str) -> bool:
    return uri == "databricks" or uri.startswith("databricks://")


def has_mlflow_ui(uri: str) -> bool:
    """Return whether the store is viewed in MLflow's own UI.

    Databricks and the services behind plugins have their own pages, at other addresses.
    """
    return is_server(uri) or is_database(uri)


def how_to_serve(uri: str) -> str:
    """Return a remark in parentheses if links work only while `mltrace ui` runs, or else ""."""
    if not is_database(uri):
        return ""
    usual = os.environ.get("MLFLOW_TRACKING_URI") or default(Path.cwd())
    flag = "" if uri == usual else f" --uri {shlex.quote(public(uri))}"
    return f" (while `mltrace ui{flag}` runs)"


def _runs_page(uri: str, experiment_id: str) -> str:
    server = public(uri) if is_server(uri) else local_ui.last_of(public(uri)).url
    return f"{server}/#/experiments/{experiment_id}/runs"


def run_page(uri: str, experiment_id: str, run_id: str) -> str | None:
    return f"{_runs_page(uri, experiment_id)}/{run_id}" if has_mlflow_ui(uri) else None


def artifact_link(page: str, name: str | None) -> str:
    """Return a link that shows an artifact of the run with that page, or else the page."""
    artifact = f"/artifacts/{quote(os.fsencode(name))}" if name else ""
    return f"{page}{artifact}?{urlencode(_CLASSIC_MODE)}"


def sweep_filter(sweep: str) -> str:
    """Return a filter in MLflow's syntax for a sweep's jobs and its own run, with the verdict."""
    return f"tags.`{tag_names.SWEEP}` = '{sweep}'"


def sweep_link(uri: str, experiment_id: str, sweep: str, view: str | None) -> str:
    """Return a link to the sweep's saved view, or to a filtered list if it has no view."""
    if view:
        # A filter in this link would keep the UI from applying the view.
        query = {**_CLASSIC_MODE, "compareRunsMode": "CHART", "viewStateShareKey": view}
    else:
        query = {**_CLASSIC_MODE, "searchFilter": sweep_filter(sweep)}
    return f"{_runs_page(uri, experiment_id)}?{urlencode(query, quote_via=quote)}"
