"""Record how much of a run has been uploaded to a store, and find the run there.

This module does not import MLflow.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mltrace.record import tag_names
from mltrace.record.files import checked, write_json
from mltrace.record.run import NAMES
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.tracking import address


@dataclass
class Cursor:
    """The progress of uploading one run directory to one store.

    It is saved after the store has confirmed each step. If it is lost, the data is sent again,
    which does no harm. Its fields are the stored format, so they must not be renamed.
    """

    # The store's URI, without its password.
    store: str
    # MLflow's ids, once the run exists in the store.
    experiment_id: str | None = None
    run_id: str | None = None
    # How often the store was asked to create the run. After more than once it may have duplicates.
    creations: int = 0
    # Whether the header's params and tags have been sent.
    described: bool = False
    # How many bytes of the journal have been sent.
    journal_offset: int = 0
    # The size and modification time with which each artifact was sent.
    artifacts: dict[str, list[int]] = field(default_factory=dict)
    # How many records the store has refused.
    rejected: int = 0
    # For a sweep: the key of its saved view.
    view: str | None = None
    # On Databricks: the address of the workspace, which the store's URI does not give.
    workspace_url: str | None = None
    # The experiment and the run that `mlflow run` made. They are used in place of the configured
    # experiment and a new run.
    project_experiment: str | None = None
    project_run: str | None = None
    # Nothing uses this, but a stored cursor that has it must still load.
    reopened: bool = False
    # Whether the run is final and the store has all of it.
    done: bool = False

    @classmethod
    def load(cls, run: RunDir, uri: str) -> "Cursor":
        """Return the run's cursor for a store, or a new one if that is missing or damaged."""
        store = address.public(uri)
        return cls._read(_path(run, store)) or cls(store)

    @classmethod
    def all_of(cls, run: RunDir) -> list["Cursor"]:
        """Return the run's cursors for all stores."""
        cursors = map(cls._read, sorted(run.cursors.glob("*.json")))
        return [cursor for cursor in cursors if cursor]

    @classmethod
    def _read(cls, path: Path) -> "Cursor | None":
        try:
            return checked(cls(**json.loads(path.read_bytes())))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    @property
    def page(self) -> str | None:
        """Return the address of the run's page in MLflow's own UI, if it has one."""
        if not (self.experiment_id and self.run_id):
            return None
        return address.run_page(self.store, self.experiment_id, self.run_id)

    def save(self, run: RunDir) -> None:
        write_json(_path(run, self.store), asdict(self))


def _path(run: RunDir, store: str) -> Path:
    return run.cursors / f"{hashlib.sha256(store.encode()).hexdigest()[:12]}.json"


def store_of(run: RunDir, chosen: str | None = None) -> str:
    """Return the chosen store, or else the run's own.

    An offline run belongs to the store that it was uploaded to before. If there is none, it goes
    where a new run would go.
    """
    if chosen:
        return chosen
    uri = run.header.store
    if uri == address.OFFLINE:
        uri = next((cursor.store for cursor in Cursor.all_of(run)), address.configured(None))
    if uri is None or uri == address.OFFLINE:
        return address.default(run.working_dir)
    return address.with_password(uri)


def store_for_name(name: str, chosen: str | None) -> str:
    """Return the store in which to look for the run with the id `name`.

    That is the chosen store, or the run's own if it is under outputs/, or else the default one.
    """
    if not chosen:
        for run in RunDir.all_under(Path(OUTPUTS), damaged_too=True):
            names = (run.path.name, *(cursor.run_id for cursor in Cursor.all_of(run)))
            if name in names and not run.damage():
                return store_of(run)
    return address.readable(chosen)


def whereabouts(cursor: Cursor, sweep: str | None) -> str:
    """Tell the user where an uploaded run or sweep can be seen.

    The last line is a link. For a store whose web address is not known, it gives the ids.
    """
    store, experiment, run = cursor.store, str(cursor.experiment_id), str(cursor.run_id)
    if cursor.page:
        # A run's own page opens on its hashes, and the report on its answer or its cause.
        report = NAMES.report.name if NAMES.report.name in cursor.artifacts else None
        what, links = "", [address.artifact_link(cursor.page, report)]
        if sweep:
            what = ", the report and then the runs"
            links.append(address.sweep_link(store, experiment, sweep, cursor.view))
        return "\n".join([f"In MLflow{address.how_to_serve(store)}{what}:", *links])
    if cursor.workspace_url:
        page = f"{cursor.workspace_url}/ml/experiments/{experiment}"
        return f"In MLflow:\n{page}" if sweep else f"In MLflow:\n{page}/runs/{run}"
    which = f"the runs with the tag {tag_names.SWEEP}={sweep}" if sweep else f"run {run}"
    return f"In MLflow, at {store}:\nexperiment {experiment}, {which}"
