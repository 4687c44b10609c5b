"""Who runs a run, so that another machine can tell whether it may still be alive."""

import json
import os
import socket
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mltrace.record.files import checked, write_json


@dataclass
class Owner:
    host: str
    # The Slurm job that it runs in, and that job's cluster.
    job: str | None = None
    cluster: str | None = None
    # How often Slurm had requeued that job.
    restarts: str | None = None
    # Of a sweep: the Slurm jobs that it submitted, the point of each run that they are to make, and
    # how many runs it has in all.
    submitted: list[str] = field(default_factory=list)
    points: dict[str, str] = field(default_factory=dict)
    total: int = 0

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()


def slurm_job() -> str | None:
    """The one that started this process. A shell of salloc's has its id, but is no part of it."""
    return os.environ.get("SLURM_JOB_ID") if "SLURMD_NODENAME" in os.environ else None


def current() -> Owner:
    facts = map(os.environ.get, ("SLURM_CLUSTER_NAME", "SLURM_RESTART_COUNT"))
    return Owner(socket.gethostname(), slurm_job(), next(facts), next(facts))


def claim(path: Path) -> None:
    write_json(path, asdict(current()))


def read(path: Path) -> Owner:
    """Without a record, only the lock tells, as it does on one host."""
    try:
        return checked(Owner(**json.loads(path.read_bytes())))
    except (OSError, ValueError, TypeError):
        return Owner(socket.gethostname())


def add_jobs(
    path: Path, jobs: list[str], cluster: str | None, points: dict[str, str], total: int
) -> None:
    owner = read(path)
    owner.submitted, owner.points = owner.submitted + jobs, owner.points | points
    owner.cluster, owner.total = cluster, total
    write_json(path, asdict(owner))
