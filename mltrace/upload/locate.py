"""Find a run's store, and the link to the run in it. This module does not import MLflow."""

from pathlib import Path

from mltrace.record import tag_names
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor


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

    That is the chosen store, or the run's own if it is under outputs/, or else the usual one.
    """
    if not chosen:
        for run in RunDir.all_under(Path(OUTPUTS), damaged_too=True):
            names = (run.path.name, *(cursor.run_id for cursor in Cursor.all_of(run)))
            if name in names and not run.damage():
                return store_of(run)
    return address.readable(chosen)


def whereabouts(cursor: Cursor, sweep: str | None) -> str:
    """Return two lines that tell the user where an uploaded run or sweep can be seen.

    The second line is a link. For a store whose web address is not known, it gives the ids.
    """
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
    which = f"the runs with the tag {tag_names.SWEEP}={sweep}" if sweep else f"run {run}"
    return f"In MLflow, at {store}:\nexperiment {experiment}, {which}"
