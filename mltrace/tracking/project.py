"""Take over the run that `mlflow run` made."""

import re
from collections.abc import Mapping

from mltrace.record import tag_names
from mltrace.tracking.store import Store, if_known

# As MLflow makes them up, unless it is given --run-name.
_MADE_UP_NAME = re.compile(r"[a-z]+-[a-z]+-\d+")


def has_experiment(store: Store, experiment_id: str) -> bool:
    with store.session() as client:
        return if_known(client.get_experiment, experiment_id) is not None


def adopt(store: Store, run_id: str | None, tags: Mapping[str, str], name: str) -> bool:
    """Not if it is no project's run, or an earlier mltrace of the same project has it."""
    from mlflow.entities import RunTag

    if run_id is None:
        return False
    with store.session() as client:
        run = if_known(client.get_run, run_id)
        known = run.data.tags if run else {}
        if known.get("mlflow.source.type") != "PROJECT" or tag_names.ID in known:
            return False
        if _MADE_UP_NAME.fullmatch(run.info.run_name or ""):
            client.update_run(run_id, name=name)
        client.log_batch(run_id, tags=[RunTag(*tag) for tag in tags.items()], synchronous=True)
    return True
