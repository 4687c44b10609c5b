"""Tell the user where an uploaded run can be seen. This module does not import MLflow."""

from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor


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
