"""The store that is used when the user chooses none, and how it shares a folder with their MLflow.

MLflow's own default is ./mlflow.db, which only one version of MLflow can open. So mltrace's
database is in a folder of its own, and ./mlflow.db is a link to it, which plain `mlflow ui`
follows. A job that may have another MLflow finds no link, and makes its own file as it does alone.

This module does not import MLflow.
"""

import fcntl
import importlib.util
import os
import re
import shutil
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from mltrace.imports import installed_version
from mltrace.record import tag_names
from mltrace.record.files import make_ignored_folder
from mltrace.record.rundir import OUTPUTS, STORE_FOLDER
from mltrace.tracking.sqlite_file import read_only_uri

_MLFLOW_DEFAULT = "mlflow.db"
_OWN = Path(STORE_FOLDER, _MLFLOW_DEFAULT)
# This file says that a job's interpreter had another MLflow.
_NO_LINK = Path(STORE_FOLDER, "no-link")
_CONTENT = ("runs", "trace_info", "logged_models", "registered_models", "evaluation_datasets")


def _installed_revisions() -> set[str]:
    """Return the schema revision of the installed MLflow: the one that no migration follows."""
    spec = importlib.util.find_spec("mlflow")
    scripts = Path(str(spec and spec.origin)).parent.glob("store/db_migrations/versions/*.py")
    text = "\n".join(script.read_text(errors="replace") for script in scripts)
    revisions, earlier = (
        set(re.findall(rf"""(?m)^{name} = ["'](\w+)""", text))
        for name in ("revision", "down_revision")
    )
    return revisions - earlier


def _belongs_to_another_mlflow(database: Path) -> bool:
    """Return whether another version of MLflow made the database, and mltrace never used it."""
    location = read_only_uri(database)
    try:
        with closing(sqlite3.connect(location, uri=True)) as connection:
            if connection.execute("SELECT 1 FROM tags WHERE key = ?", [tag_names.ID]).fetchone():
                return False
            rows = connection.execute("SELECT version_num FROM alembic_version")
            return {revision for (revision,) in rows} != _installed_revisions()
    except sqlite3.Error:
        # Whoever opens the store says what is wrong with it.
        return False


def _is_unused(database: Path) -> bool:
    """Return whether the file is as our own version of `mlflow ui` makes it."""
    tables = (*_CONTENT, "secrets", "experiments WHERE experiment_id != 0")
    location = read_only_uri(database)
    with suppress(sqlite3.Error), closing(sqlite3.connect(location, uri=True)) as connection:
        is_used = any(connection.execute(f"SELECT 1 FROM {name}").fetchone() for name in tables)
        return not (is_used or database.is_symlink() or _belongs_to_another_mlflow(database))
    return False


def _has_another_mlflow(root: Path, environments: str = "") -> bool:
    found = root.glob(f"{environments}lib/python*/*-packages/mlflow-*.dist-info")
    # Our own environment needs no look at its version, which is slow.
    found = (path for path in found if str(path.parent) not in sys.path)
    return any(path.stem != f"mlflow-{installed_version('mlflow')}" for path in found)


def _would_break_another_mlflow(folder: Path) -> bool:
    """Return whether the user is likely to start another MLflow in the folder by hand."""
    programs = filter(None, map(shutil.which, ("python", "python3", "mlflow")))
    on_path = any(_has_another_mlflow(Path(program).parent.parent) for program in programs)
    return on_path or (folder / _NO_LINK).exists() or _has_another_mlflow(folder, "*/")


def _is_linked(folder: Path) -> bool:
    link = folder / _MLFLOW_DEFAULT
    return link.is_symlink() and link.readlink() == _OWN


def database(folder: Path) -> Path:
    """Return the default database of a folder. An mlflow.db that came first may be it."""
    shared = folder / _MLFLOW_DEFAULT
    if shared.exists() and not (folder / _OWN).exists() and not _belongs_to_another_mlflow(shared):
        return shared
    return folder / _OWN


def own_folder(database: Path) -> Path:
    """Return the folder for mltrace's files that belong to a SQLite store."""
    return (
        database.parent if database.parent.name == STORE_FOLDER else database.parent / STORE_FOLDER
    )


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    """Lock outputs/. Jobs that must find no link share the lock, and making the link needs it."""
    descriptor = os.open(folder / OUTPUTS, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def link(database: Path) -> None:
    """If this is a folder's own database, link ./mlflow.db to it, unless that could do harm."""
    folder = database.parent.parent
    if database == folder / _OWN and database.exists() and not _is_linked(folder):
        with suppress(OSError), ExitStack() as stack:
            if _would_break_another_mlflow(folder):
                return
            with suppress(FileNotFoundError):
                stack.enter_context(_locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
            if _is_unused(folder / _MLFLOW_DEFAULT):
                (folder / _MLFLOW_DEFAULT).unlink()
            (folder / _MLFLOW_DEFAULT).symlink_to(_OWN)


def _is_served(folder: Path) -> bool:
    """Return whether a plain `mlflow ui` runs in the folder. `mltrace ui` needs no link."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = {Path(word).name for word in process.cmdline()}
            is_here = (
                "mlflow" in words and words & {"ui", "server"} and process.cwd() == str(folder)
            )
            if is_here and "MLFLOW_BACKEND_STORE_URI" not in process.environ():
                return True
    return False


@contextmanager
def unlinked(folder: Path, python: str | None = None) -> Iterator[None]:
    """Keep the link away during the block, unless a running `mlflow ui` depends on it.

    That server would have made ./mlflow.db without mltrace too. If the job's `python` has
    another MLflow, the link does not return.
    """
    with ExitStack() as stack:
        stack.callback(link, folder / _OWN)
        with suppress(OSError):
            stack.enter_context(_locked(folder, fcntl.LOCK_SH))
        with suppress(OSError):
            if _is_linked(folder) and not _is_served(folder):
                (folder / _MLFLOW_DEFAULT).unlink()
            if python and _has_another_mlflow(Path(python).parent.parent):
                make_ignored_folder(folder / STORE_FOLDER)
                (folder / _NO_LINK).touch()
        yield
