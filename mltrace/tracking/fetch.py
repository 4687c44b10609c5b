"""Find a run in a store, and download its artifacts."""

import re
from dataclasses import dataclass
from pathlib import Path

from mltrace.errors import UsageError
from mltrace.tracking import address
from mltrace.tracking.store import Store, if_known


@dataclass(frozen=True)
class StoredRun:
    run_id: str
    tags: dict[str, str]


def find(store: Store, name: str) -> StoredRun:
    """`name` is MLflow's run id, or a run directory's id."""
    database = address.sqlite_path(store.uri)
    runs = []
    if re.fullmatch(r"[\w.\-]+", name) and (database is None or database.exists()):
        with store.session() as client:
            runs = list(filter(None, [if_known(client.get_run, name)]))
            experiments = [] if runs else [e.experiment_id for e in client.search_experiments()]
        runs = runs or store.runs_tagged(experiments, name)
    if not runs:
        raise UsageError(
            f"{store.name} has no run '{name}'. Give an MLflow run id, an mltrace.id or a run "
            "directory, and name the store with --uri."
        )
    return StoredRun(runs[0].info.run_id, dict(runs[0].data.tags))


def download(store: Store, run: StoredRun, folder: Path) -> None:
    with store.session(exclusive=False) as client:
        for entry in client.list_artifacts(run.run_id):
            client.download_artifacts(run.run_id, entry.path, str(folder))
