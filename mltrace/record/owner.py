"""owner.json: the host and the Slurm job that are executing a run.

Another machine uses it to tell whether the run may still be alive.
"""

import json
import os
import socket
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from mltrace.record.files import checked, write_json


@dataclass
class Owner:
    host: str
    # The Slurm job that mltrace runs in, and that job's cluster.
    job: str | None = None
    cluster: str | None = None
    # How often Slurm had requeued that job.
    restarts: str | None = None
    # The remaining fields are set only for a sweep. These are the Slurm jobs that it submitted.
    submitted: list[str] = field(default_factory=list)
    # The point of each run that those jobs are to make.
    points: dict[str, str] = field(default_factory=dict)
    # The number of runs in the whole sweep.
    total: int = 0

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()


def slurm_job() -> str | None:
    """Return the id of the Slurm job that started this process, if there is one.

    A shell from `salloc` also has SLURM_JOB_ID, but it is not part of the job.
    """
    return os.environ.get("SLURM_JOB_ID") if "SLURMD_NODENAME" in os.environ else None


def current() -> Owner:
    """Describe this process as an owner."""
    cluster = os.environ.get("SLURM_CLUSTER_NAME")
    return Owner(socket.gethostname(), slurm_job(), cluster, os.environ.get("SLURM_RESTART_COUNT"))


def claim(path: Path) -> None:
    """Record this process as the run's owner."""
    write_json(path, asdict(current()))


def read(path: Path) -> Owner:
    """Return the recorded owner.

    A missing or damaged file stands for this host. The run's lock alone then says if it is alive.
    """
    try:
        return checked(Owner(**json.loads(path.read_bytes())))
    except (OSError, ValueError, TypeError):
        return Owner(socket.gethostname())


def add_jobs(
    path: Path, jobs: list[str], cluster: str | None, points: dict[str, str], total: int
) -> None:
    """Record more Slurm jobs that a sweep has submitted."""
    owner = read(path)
    owner.submitted += jobs
    owner.points |= points
    write_json(path, asdict(replace(owner, cluster=cluster, total=total)))
