"""Send notes and exclusions to a store, and ask a store which runs it no longer counts.

As a helper process, this reads the arguments of `left_out` as JSON, and prints its result.
"""

import json
import sqlite3
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from mltrace.record import annotations, tag_names
from mltrace.record.rundir import RunDir
from mltrace.tracking import address
from mltrace.tracking.faults import StoreError, as_store_error
from mltrace.tracking.sqlite_file import read_only_uri
from mltrace.tracking.store import Store, client_environment

# Every version of MLflow accepts a tag of this length.
_MAX_DESCRIPTION = 5000
_IDS_IN_A_REQUEST = 100
_BUSY_TIMEOUT_S = 30


def set_tags(store: Store, run_id: str, tags: Mapping[str, str]) -> bool:
    """Set tags on an MLflow run, and delete the empty ones. Return False if the run is deleted.

    New notes are also added to the end of the run's description, where people look for them.
    """
    with store.session() as client:
        stored = client.get_run(run_id)
        if stored.info.lifecycle_stage != "active":
            return False
        for key, value in tags.items():
            if value:
                client.set_tag(run_id, key, value[:_MAX_DESCRIPTION])
            elif key in stored.data.tags:
                client.delete_tag(run_id, key)
        present = {**stored.data.tags, **tags}
        description = before = present.get(tag_names.DESCRIPTION, "")
        for note in annotations.notes_in(present if tag_names.DESCRIPTION in tags else tags):
            # Markdown shows an indented line as it is.
            block = f"Note:\n\n    {note}\n"
            if block not in description and len(description) + len(block) < _MAX_DESCRIPTION:
                description += f"\n\n{block}" if description else block
        if description != before:
            client.set_tag(run_id, tag_names.DESCRIPTION, description)
    return True


def send(run: RunDir, store: Store, run_id: str, again: bool = False) -> bool:
    """Send the annotations that the store lacks, or with `again` all of them.

    Return False if the run is deleted there. They are then sent once it has been restored.
    """
    if not run.annotations.exists():
        return True
    with annotations.editing(run) as saved:
        unsent = saved.unsent(store.name)
        if not set_tags(store, run_id, saved.tags if again else unsent):
            return False
        for key in unsent:
            saved.sent.setdefault(key, []).append(store.name)
    return True


def _left_out_in_file(database: Path) -> tuple[set[str], set[str]]:
    """Read a SQLite store directly, because importing MLflow would take seconds."""
    location = read_only_uri(database.resolve())
    with closing(sqlite3.connect(location, _BUSY_TIMEOUT_S, uri=True)) as connection:
        deleted = connection.execute("SELECT run_uuid FROM runs WHERE lifecycle_stage = 'deleted'")
        excluded = connection.execute(
            "SELECT run_uuid FROM tags WHERE key = ? AND value = 'true'", [tag_names.EXCLUDED]
        )
        return {run_id for (run_id,) in deleted}, {run_id for (run_id,) in excluded}


def left_out(uri: str, experiments: list[str], run_ids: Sequence[str]) -> tuple[set[str], set[str]]:
    """Return MLflow's ids of deleted runs and of excluded ones, at least among `run_ids`."""
    database = address.sqlite_path(uri)
    if database:
        with as_store_error(address.public(uri)):
            return _left_out_in_file(database) if address.has_content(database) else (set(), set())
    found: list[Any] = []
    with client_environment(), Store(uri, read_only=True).session() as client:
        from mlflow.entities import ViewType

        for start in range(0, len(run_ids), _IDS_IN_A_REQUEST):
            ids = ", ".join(f"'{run_id}'" for run_id in run_ids[start : start + _IDS_IN_A_REQUEST])
            found += client.search_runs(experiments, f"attributes.run_id IN ({ids})", ViewType.ALL)
    deleted = {run.info.run_id for run in found if run.info.lifecycle_stage != "active"}
    return deleted, {run.info.run_id for run in found if annotations.is_excluded(run.data.tags)}


if __name__ == "__main__":
    try:
        print(json.dumps(left_out(*json.load(sys.stdin)), default=list))
    except StoreError as problem:
        sys.exit(str(problem))
