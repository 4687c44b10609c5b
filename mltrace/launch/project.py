"""Under `mlflow run`: the run that MLflow made, and the folder in which the user stands."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor

_RUN_ID = "MLFLOW_RUN_ID"


def _callers_folder(run_id: str) -> Path:
    """MLflow starts a project in the project's folder, which for a URL is a temporary one."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents() if Path("MLproject").exists() else ():
            if parent.environ().get(_RUN_ID) != run_id:
                return Path(parent.cwd())
    return Path.cwd()


@dataclass
class Project:
    store: str | None
    experiment_id: str
    # None once a run directory has taken it.
    run_id: str | None
    outputs: Path

    @classmethod
    def find(cls) -> "Project | None":
        """Also mends a relative MLFLOW_TRACKING_URI, which would name a second database here."""
        names = (_RUN_ID, "MLFLOW_EXPERIMENT_ID", "MLFLOW_TRACKING_URI")
        run_id, experiment_id, uri = map(os.environ.get, names)
        if not (run_id and experiment_id and uri):
            return None
        home = _callers_folder(run_id)
        if database := address.sqlite_path(uri):
            os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{home / database}"
        return cls(address.configured(None), experiment_id, run_id, home / OUTPUTS)

    def claim(self, run: RunDir) -> None:
        """The first run becomes MLflow's, and all go to its experiment."""
        if self.store and not Cursor.all_of(run):
            store = address.public(self.store)
            Cursor(store, project_experiment=self.experiment_id, project_run=self.run_id).save(run)
        self.run_id = None
