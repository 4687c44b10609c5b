"""How much of a run directory one store has. This module does not import MLflow."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mltrace.record.files import checked, write_json
from mltrace.record.rundir import RunDir
from mltrace.tracking import address


@dataclass
class Cursor:
    """Saved after the store has answered. Losing it costs only a harmless second sending."""

    store: str
    experiment_id: str | None = None
    run_id: str | None = None
    creations: int = 0
    described: bool = False
    journal_offset: int = 0
    # The size and modification time with which each artifact was sent.
    artifacts: dict[str, list[int]] = field(default_factory=dict)
    rejected: int = 0
    # Of a sweep: the key of its saved view.
    view: str | None = None
    # On Databricks: the address of the workspace, which the store's URI does not give.
    workspace_url: str | None = None
    # What `mlflow run` made, to be used in place of a new run and the configured experiment.
    project_experiment: str | None = None
    project_run: str | None = None
    # Set once a sweep has been resumed.
    reopened: bool = False
    done: bool = False

    @classmethod
    def load(cls, run: RunDir, uri: str) -> "Cursor":
        store = address.public(uri)
        return cls._read(_path(run, store)) or cls(store)

    @classmethod
    def all_of(cls, run: RunDir) -> list["Cursor"]:
        return [cursor for p in sorted(run.cursors.glob("*.json")) if (cursor := cls._read(p))]

    @classmethod
    def _read(cls, path: Path) -> "Cursor | None":
        try:
            return checked(cls(**json.loads(path.read_bytes())))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def save(self, run: RunDir) -> None:
        write_json(_path(run, self.store), asdict(self))


def _path(run: RunDir, store: str) -> Path:
    return run.cursors / f"{hashlib.sha256(store.encode()).hexdigest()[:12]}.json"
