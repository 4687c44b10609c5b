"""The train job: a script under torchrun, on one node or on several."""

import math
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mltrace.errors import UsageError
from mltrace.features.training import accumulation, built_in_model
from mltrace.features.training.model_shapes import CPU_SHAPE
from mltrace.jobs import context, programs, values
from mltrace.jobs.common import JobConfig, SteppedConfig
from mltrace.jobs.kinds import Kind
from mltrace.jobs.values import text_of
from mltrace.probes import slurm
from mltrace.probes.visible import Selection
from mltrace.record.model import Hints, Place
from mltrace.runner.plan import Plan

_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# The script's flag for each config key that has one.
_FLAGS = {"bs": "batch_size", "steps": "max_steps", "log_steps": "log_steps", "lr": "lr"}
_DEFAULT_PORT = 29500
_MAX_NODES = 100_000
# The built-in trainer's --max_steps if only `until` is to end it.
_ENDLESS = 10**9


@dataclass
class NodesConfig:
    count: int | None
    rank: int | None
    master: str | None
    port: int | None


@dataclass
class TrainConfig(SteppedConfig):
    script: str | None
    bs: int | None
    log_steps: int | None
    lr: float | None
    nproc: int | None
    compile: Any
    nodes: NodesConfig
    torchrun: dict[str, Any]

    def without_gpus(self) -> JobConfig:
        return replace(self, gpus=0, nodes=replace(self.nodes, count=1, rank=None))

    def default_gpu_count(self) -> int:
        return self.nproc or 1

    def node_count(self, default: int) -> int:
        return self.nodes.count or default


def _check(config: TrainConfig) -> None:
    for key in ("steps", "bs", "log_steps", "nproc"):
        values.require_positive(key, getattr(config, key))
    if not 0 <= (config.lr or 0) < math.inf:
        raise UsageError(f"lr={config.lr} makes no sense. Give a number, 0 or more.")
    for flag in ("nproc_per_node", "nproc-per-node"):
        if flag in config.torchrun:
            raise UsageError(f"torchrun.{flag} would contradict nproc. Set nproc instead.")
    if "nnodes" in config.torchrun and config.nodes.count not in (None, 1):
        raise UsageError("torchrun.nnodes would contradict nodes.count. Leave it out.")


def _script(config: TrainConfig) -> Path:
    cwd = context.working_dir(config)
    if config.script is None:
        built_in_model.check_args(config)
        return built_in_model.SCRIPT
    script = cwd / Path(config.script).expanduser()
    if not script.is_file():
        raise UsageError(f"script={config.script} is not a file in {cwd}. Correct script or cwd.")
    return script


def _script_flags(config: TrainConfig) -> dict[str, object]:
    flags: dict[str, object] = {}
    for key, flag in _FLAGS.items():
        given = config.args.get(flag)
        if given is not None:
            raise UsageError(f"args.{flag} would contradict {key}. Write {key}={given}.")
        flags[flag] = getattr(config, key)
    if config.compile in (True, False, None):
        flags["torch_compile"] = 1 if config.compile else None
    elif config.compile in _COMPILE_MODES:
        flags |= {"torch_compile": 1, "compile_mode": config.compile}
    else:
        choices = ", ".join(("true", "false", *_COMPILE_MODES))
        raise UsageError(f"compile={config.compile} is unknown. Choose from {choices}.")
    return flags | config.args


def _processes_and_gpus(config: TrainConfig) -> tuple[int, Selection]:
    """Return the number of processes on this node, and their GPUs."""
    gpus = context.choose_gpus(config)
    count = len(gpus.gpus)
    nproc = config.nproc or (1 if config.gpus is None else max(count, 1))
    if 0 < count < nproc:
        raise UsageError(
            f"nproc={nproc} is more processes than the job's {count} GPU{'s' * (count > 1)}. "
            "Lower nproc, or set gpus=0 to run on the CPU."
        )
    if config.gpus is None and count > nproc:
        # The job must see only the GPUs that are measured.
        gpus = context.choose_gpus(replace(config, gpus=nproc))
    return nproc, gpus


def _place(nodes: NodesConfig) -> Place | None:
    """Return this node's place in the job, from the config or from Slurm. None means one node."""
    count = nodes.count if nodes.count is not None else slurm.node_count_if_one_task_each()
    if count in (None, 1) and not nodes.rank:
        return None
    if count is not None and count > _MAX_NODES:
        raise UsageError(f"nodes.count={count} is over the limit of {_MAX_NODES:,}. Lower it.")
    rank = nodes.rank if nodes.rank is not None else slurm.task_rank()
    master = nodes.master or slurm.first_host()
    for key, value in {"count": count, "rank": rank, "master": master}.items():
        if value is None:
            raise UsageError(f"A job on several nodes needs nodes.{key}. Set it, or start by srun.")
    assert count is not None and rank is not None
    if not 0 <= rank < count:
        raise UsageError(f"nodes.rank={rank} is not among nodes.count={count}. Count from 0.")
    port = nodes.port if nodes.port is not None else (slurm.rendezvous_port() or _DEFAULT_PORT)
    values.require_port("nodes.port", port)
    return Place(count, rank, f"{master}:{port}")


def _rendezvous_flags(place: Place) -> dict[str, object]:
    """Return torchrun's flags for a static rendezvous, in which each node keeps its given rank."""
    master, _, port = place.rendezvous.rpartition(":")
    flags = {"nnodes": place.count, "node_rank": place.rank, "master_addr": master}
    return {"standalone": None, **flags, "master_port": port}


def _warn_of_separate_trainings() -> list[str]:
    """Warn if srun has started a job of one node several times."""
    if (slurm.step_tasks() or 1) > 1:
        return ["Each of srun's tasks trains alone. For one training, start one task on each node."]
    return []


def _hints(config: TrainConfig, flags: dict[str, object], processes: int) -> Hints:
    """Return what the analysis may assume, given the flags that really reach the script."""
    passed = {name: text_of(value) for name, value in flags.items() if value is not None}

    def if_passed(flag: str, other_names: str, value: int | None) -> int | None:
        """Return the value if the script gets it, perhaps under another name: args.micro=${bs}."""
        renamed = [text for name, text in passed.items() if re.search(other_names, name.lower())]
        return value if flag in passed or str(value) in renamed else None

    hints = Hints(
        config.patterns,
        steps=if_passed("max_steps", "^(?!.*log).*(step|iter)", config.steps),
        log_steps=if_passed("log_steps", "log", config.log_steps),
        samples_per_step=config.samples_per_step,
        tokens_per_step=config.tokens_per_step,
    )
    if flag := accumulation.flag_among(passed):
        reason = f"args.{flag}={passed[flag]} adds to a step's samples"
        return replace(hints, no_global_batch=reason)
    if config.torchrun.get("nnodes") not in (None, 1, "1"):
        return replace(hints, no_global_batch="the job spans several nodes")
    batch_size = if_passed("batch_size", "^(?!.*(eval|global)).*(batch|bs|micro)", config.bs)
    return replace(hints, global_batch=batch_size * processes) if batch_size else hints


def plan(config: TrainConfig) -> Plan:
    _check(config)
    script = _script(config)
    programs.check_arg_style(config, script)
    python = programs.torch_interpreter(config)
    nproc, gpus = _processes_and_gpus(config)
    flags = _script_flags(config)
    model_size = {} if config.script else built_in_model.shape(config, python, gpus)
    # The built-in script's own defaults are the size for a CPU, so those need no flag.
    flags |= {name: n for name, n in model_size.items() if n != CPU_SHAPE[name]}
    if not config.script and config.until and config.steps is None:
        flags["max_steps"] = _ENDLESS
    # A user who gives torchrun's own flags for several nodes has arranged the rendezvous.
    has_own_rendezvous = "nnodes" in config.torchrun
    place = None if has_own_rendezvous else _place(config.nodes)
    torchrun_flags = config.torchrun | (_rendezvous_flags(place) if place else {})
    # This module is what the `torchrun` command runs, and it is sure to be this interpreter's.
    argv = [python, "-m", "torch.distributed.run", *values.flags(torchrun_flags)]
    argv += [f"--nproc_per_node={nproc}", str(Path(config.script or script).expanduser())]
    nodes = replace(config.nodes, count=place.count if place else None)
    return Plan(
        default_name=script.stem,
        command=context.command(config, argv + values.flags(flags, config.arg_style), gpus),
        gpus=gpus,
        hints=_hints(config, flags, nproc * (nodes.count or 1)),
        python=python,
        script=script,
        code_dir=script.parent if config.script else context.working_dir(config),
        settled={"nproc": nproc, "nodes": asdict(nodes), "args": config.args | model_size},
        place=place,
        checks=() if place or has_own_rendezvous else (_warn_of_separate_trainings,),
    )


KINDS = [
    Kind(
        "train",
        TrainConfig,
        plan,
        summary="run a training script under torchrun, or sweep it with -m",
        description="Run a script under torchrun; without script=, train a small language model.",
    )
]
