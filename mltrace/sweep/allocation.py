"""What a point asks of Slurm: the settings of Hydra's submitit launcher, and its own GPUs."""

import shutil
from typing import Any

from mltrace.errors import UsageError
from mltrace.jobs.attention import has_gpu
from mltrace.jobs.common import JobConfig
from mltrace.jobs.train import TrainConfig
from mltrace.sweep.points import PointGroup

_UNUSED = ("_target_", "submitit_folder", "max_num_timeout", "signal_delay_s")
_GPU_KEYS = ("gpus_per_node", "gpus_per_task", "gres")
# submitit's warning signal would kill the job's processes; this one does nothing.
_OWN = {"signal": "CONT@1", "no-requeue": True}


def on_slurm(group: PointGroup) -> bool:
    return str(group[0].draft.launcher["_target_"]).endswith("SlurmLauncher")


def _gpus_of(config: JobConfig) -> int:
    if config.gpus is None:
        return (config.nproc if isinstance(config, TrainConfig) else None) or 1
    if type(config.gpus) is not int:
        raise UsageError("Slurm chooses the GPUs. Give gpus as a count.")
    return config.gpus


def request(group: PointGroup) -> dict[str, Any]:
    """The launcher's keys that are set."""
    config, launcher = group[0].config, group[0].draft.launcher
    if "submitit" not in launcher["_target_"]:
        raise UsageError(
            "Of Hydra's launchers, mltrace can use submitit's. On one node, use parallel=true."
        )
    asked = {k: v for k, v in launcher.items() if k not in _UNUSED and v is not None}
    if asked["tasks_per_node"] != 1:
        raise UsageError("torchrun starts a node's processes. Set nproc, not tasks_per_node.")
    if isinstance(config, TrainConfig):
        asked["nodes"] = config.nodes.count or asked["nodes"]
    elif asked["nodes"] != 1:
        raise UsageError("Only `mltrace train` spans nodes. Drop hydra.launcher.nodes.")
    if not on_slurm(group):
        if has_gpu(config.gpus, config.env) or asked.get("gpus_per_node") or asked["nodes"] > 1:
            raise UsageError("submitit_local cannot share out GPUs or nodes. Use parallel=true.")
        return asked
    gpus = sum(_gpus_of(point.config) for point in group)
    if gpus and not asked.keys() & set(_GPU_KEYS):
        asked["gpus_per_node"] = gpus
    return asked | {"additional_parameters": _OWN | asked["additional_parameters"]}


def check(group: PointGroup) -> list[str]:
    """Gives warnings, or raises UsageError."""
    asked = request(group)
    if on_slurm(group) and not shutil.which("sbatch"):
        raise UsageError("There is no sbatch on PATH. Submit from a login node.")
    if asked.keys() & set(_GPU_KEYS) and not asked.keys() & {"cpus_per_task", "cpus_per_gpu"}:
        return [
            "Slurm may give a point one CPU for all its GPUs. Set hydra.launcher.cpus_per_task."
        ]
    return []


def described(group: PointGroup) -> str:
    """For a dry run. The command depends on the GPUs that the job is given."""
    asked = (f"{k}={v}" for k, v in request(group).items() if k != "additional_parameters")
    return f"# Planned on its node, after asking for: {' '.join(asked)}"
