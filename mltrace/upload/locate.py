"""Which store a run belongs to, and where it can be seen. This module does not import MLflow."""

from pathlib import Path

from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor


def store_of(run: RunDir, chosen: str | None = None) -> str:
    """The chosen store, else the run's own. An offline run goes where a new run would."""
    if chosen:
        return chosen
    uri = run.header.store
    if uri == address.OFFLINE:
        uri = next((cursor.store for cursor in Cursor.all_of(run)), address.configured(None))
    if uri is None or uri == address.OFFLINE:
        return address.default(run.working_dir)
    return address.with_password(uri)


def store_for_name(name: str, chosen: str | None) -> str:
    """Where to look for the run with that id: the chosen store, else its own, else the usual."""
    if not chosen:
        for run in RunDir.all_under(Path(OUTPUTS), damaged_too=True):
            names = (run.path.name, *(cursor.run_id for cursor in Cursor.all_of(run)))
            if name in names and not run.damage():
                return store_of(run)
    return address.readable(chosen)


def whereabouts(cursor: Cursor, sweep: str | None) -> str:
    """Return a heading and a link to the run, or to its sweep; or ids where no link is known."""
    store, experiment, run = cursor.store, str(cursor.experiment_id), str(cursor.run_id)
    if address.has_mlflow_ui(store):
        if sweep:
            link = address.sweep_link(store, experiment, sweep, cursor.view)
        else:
            link = address.run_link(store, experiment, run)
        return f"In MLflow{address.how_to_serve(store)}:\n{link}"
    if cursor.workspace_url:
        page = f"{cursor.workspace_url}/ml/experiments/{experiment}"
        return f"In MLflow:\n{page}" if sweep else f"In MLflow:\n{page}/runs/{run}"
    which = f"the runs with the tag mltrace.sweep={sweep}" if sweep else f"run {run}"
    return f"In MLflow, at {store}:\nexperiment {experiment}, {which}"
