"""Under `mlflow run`: the run that MLflow made, and the folder in which the user stands."""

import json
import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from mltrace.process.supervised import own_environment, own_module
from mltrace.record import tag_names
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.report.console import say
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor

_RUN_ID = "MLFLOW_RUN_ID"
_ANNOTATE_TIMEOUT_S = 120


def _callers_folder(run_id: str) -> Path:
    """MLflow starts a project in the project's folder, which for a URL is a temporary one."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents() if Path("MLproject").exists() else ():
            if parent.environ().get(_RUN_ID) != run_id:
                return Path(parent.cwd())
    return Path.cwd()


def _is_whole_entry_point(run_id: str) -> bool:
    """Whether MLflow itself waits for this process, and no script that may go on to use the run."""
    with suppress(psutil.Error):
        parent = psutil.Process().parent()
        return parent is not None and parent.environ().get(_RUN_ID) != run_id
    return False


@dataclass
class Project:
    store: str | None
    experiment_id: str
    # None once a run directory has taken it.
    run_id: str | None
    outputs: Path
    # The run that MLflow made, for as long as nothing is recorded in it.
    unused_run_id: str | None = None
    # The earlier sweep that this invocation went on with.
    resumed: RunDir | None = None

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
        return cls(address.configured(None), experiment_id, run_id, home / OUTPUTS, run_id)

    def claim(self, run: RunDir) -> None:
        """The first run becomes MLflow's, and all go to its experiment."""
        if self.store and not Cursor.all_of(run):
            store = address.public(self.store)
            Cursor(store, project_experiment=self.experiment_id, project_run=self.run_id).save(run)
            if self.run_id:
                self.unused_run_id = None
        elif self.run_id:
            self.resumed = run
        self.run_id = None

    def record_dry_run(self, shown: str) -> None:
        """Put what a dry run printed into MLflow's run, which would otherwise stay empty."""
        description = "This was a dry run: nothing was started. dry_run.txt has what it printed."
        tags = {tag_names.DRY_RUN: "true", tag_names.DESCRIPTION: description}
        self._annotate("dry run", tags, {"dry_run.txt": shown + "\n"})

    def point_to_results(self) -> None:
        """If no run directory has taken MLflow's run, say in that run where the results are."""
        if self.resumed is None:
            description = f"The results went to another store, or only to {self.outputs}."
            self._annotate("recorded elsewhere", {tag_names.DESCRIPTION: description}, {})
            return
        sweep, artifacts = self.resumed.header.id, self.resumed.artifacts
        description = f"This went on with sweep {sweep}, whose run has the points and the results."
        files = [path for path in (artifacts.comparison, artifacts.report) if path.exists()]
        self._annotate(
            f"resume of sweep {sweep}",
            {tag_names.RESUMES: sweep, tag_names.DESCRIPTION: description},
            {path.name: path.read_text(errors="replace") for path in files},
        )

    def _annotate(self, name: str, tags: dict[str, str], artifacts: dict[str, str]) -> None:
        run_id, self.unused_run_id = self.unused_run_id, None
        if not (self.store and run_id and _is_whole_entry_point(run_id)):
            return
        request = {"store": self.store, "run_id": run_id, "name": name}
        try:
            subprocess.run(
                own_module("tracking.annotate"),
                input=json.dumps({**request, "tags": tags, "artifacts": artifacts}),
                env=own_environment(),
                capture_output=True,
                text=True,
                timeout=_ANNOTATE_TIMEOUT_S,
                check=True,
            )
            return
        except subprocess.TimeoutExpired:
            problem = "the store did not answer"
        except subprocess.CalledProcessError as error:
            problem = error.stderr.strip().rpartition("\n")[2] or f"status {error.returncode}"
        say(
            f"Cannot fill the run that `mlflow run` made ({problem}). It holds no results: remove "
            f"it with `mlflow runs delete --run-id {run_id}`."
        )
