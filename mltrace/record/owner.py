"""Who runs a run, so that another machine can tell whether it may still be alive."""

import json
import os
import socket
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mltrace.record.files import write_json


@dataclass
class Owner:
    host: str
    # The Slurm job that it runs in, and that job's cluster.
    job: str | None = None
    cluster: str | None = None
    # Of a sweep: the Slurm jobs that it submitted, and the runs that they are to make.
    submitted: list[str] = field(default_factory=list)
    points: list[str] = field(default_factory=list)

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()


def slurm_job() -> str | None:
    """The one that started this process. A shell of salloc's has its id, but is no part of it."""
    return os.environ.get("SLURM_JOB_ID") if "SLURMD_NODENAME" in os.environ else None


def claim(path: Path) -> None:
    owner = Owner(socket.gethostname(), slurm_job(), os.environ.get("SLURM_CLUSTER_NAME"))
    write_json(path, asdict(owner))


def read(path: Path) -> Owner:
    """Without a record, only the lock tells, as it does on one host."""
    try:
        return Owner(**json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return Owner(socket.gethostname())


def add_jobs(path: Path, jobs: list[str], cluster: str | None, points: list[str]) -> None:
    owner = read(path)
    owner.submitted, owner.points = owner.submitted + jobs, owner.points + points
    owner.cluster = cluster
    write_json(path, asdict(owner))
