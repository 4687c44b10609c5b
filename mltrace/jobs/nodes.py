"""A training that spans nodes: this node's place in it, from the config or from Slurm."""

from dataclasses import dataclass

from mltrace.errors import UsageError
from mltrace.probes import slurm
from mltrace.record.model import Place

_PORT = 29500
_MAX_NODES = 100_000


@dataclass
class NodesConfig:
    count: int | None
    rank: int | None
    master: str | None
    port: int | None


def place(config: NodesConfig) -> Place | None:
    """None for a job on one node."""
    count = config.count if config.count is not None else slurm.one_task_a_node()
    if count in (None, 1) and not config.rank:
        return None
    if count is not None and count > _MAX_NODES:
        raise UsageError(f"nodes.count={count} is over the limit of {_MAX_NODES:,}. Lower it.")
    rank = config.rank if config.rank is not None else slurm.task_rank()
    master = config.master or slurm.first_host()
    for key, value in {"count": count, "rank": rank, "master": master}.items():
        if value is None:
            raise UsageError(f"A job on several nodes needs nodes.{key}. Set it, or start by srun.")
    assert count is not None and rank is not None and master
    if not 0 <= rank < count:
        raise UsageError(f"nodes.rank={rank} is not among nodes.count={count}. Count from 0.")
    port = config.port if config.port is not None else slurm.own_port() or _PORT
    if not 0 < port <= 65535:
        raise UsageError(f"nodes.port={port} is not a port. Give 1 to 65535.")
    return Place(count, rank, f"{master}:{port}")


def warn_of_copies() -> list[str]:
    """For a job on one node."""
    if (slurm.step_tasks() or 1) > 1:
        return ["Each of srun's tasks trains alone. For one training, start one task on each node."]
    return []


def torchrun_flags(where: Place) -> dict[str, object]:
    """The static rendezvous, in which a node's rank is the one that it was given."""
    master, _, port = where.rendezvous.rpartition(":")
    flags = {"nnodes": where.count, "node_rank": where.rank, "master_addr": master}
    return {"standalone": None, **flags, "master_port": port}
