"""The train job: a script under torchrun."""

import math
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mltrace.errors import UsageError
from mltrace.jobs import built_in_model, common, ncu_profiler, nodes
from mltrace.jobs.common import JobConfig, SteppedConfig, text_of
from mltrace.probes import nvml, visible
from mltrace.probes.visible import Selection
from mltrace.record.model import CPU_MODEL_SHAPE, Hints
from mltrace.runner.plan import Plan

COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_ACCUMULATION = re.compile(r"grad(ient)?[-_]?acc|accum", re.IGNORECASE)


@dataclass
class TrainConfig(SteppedConfig):
    script: str | None
    bs: int | None
    log_steps: int | None
    lr: float | None
    nproc: int | None
    compile: Any
    nodes: nodes.NodesConfig
    torchrun: dict[str, Any]

    def without_gpus(self) -> JobConfig:
        return replace(self, gpus=0, nodes=replace(self.nodes, count=1, rank=None))

    def default_gpu_count(self) -> int:
        return self.nproc or 1

    def node_count(self, default: int) -> int:
        return self.nodes.count or default


def complete_stored_config(config: dict[str, Any]) -> None:
    """Add the built-in model's size. A run that did not record it had the size for a CPU."""
    if config["script"] is None:
        for name, size in CPU_MODEL_SHAPE.items():
            if config["args"].get(name) is None:
                config["args"][name] = size


def _script(config: TrainConfig) -> Path:
    cwd = common.working_dir(config)
    if config.script is None:
        built_in_model.check_args(config)
        return built_in_model.SCRIPT
    script = cwd / Path(config.script).expanduser()
    if not script.is_file():
        raise UsageError(f"script={config.script} is not a file in {cwd}. Correct script or cwd.")
    return script


def _script_flags(config: TrainConfig) -> dict[str, object]:
    own = {
        "bs": ("batch_size", config.bs),
        "steps": ("max_steps", config.steps),
        "log_steps": ("log_steps", config.log_steps),
        "lr": ("lr", config.lr),
    }
    for key, (flag, _) in own.items():
        if config.args.get(flag) is not None:
            raise UsageError(
                f"args.{flag} would contradict {key}. Write {key}={config.args[flag]}."
            )
    flags: dict[str, object] = dict(own.values())
    if config.compile in COMPILE_MODES:
        flags |= {"torch_compile": 1, "compile_mode": config.compile}
    elif config.compile in (True, False, None):
        flags["torch_compile"] = 1 if config.compile else None
    else:
        choices = ", ".join(("true", "false", *COMPILE_MODES))
        raise UsageError(f"compile={config.compile} is no mode. Choose from {choices}.")
    return flags | config.args


def _processes_and_gpus(config: TrainConfig) -> tuple[int, Selection]:
    gpus = common.choose_gpus(config)
    count = len(gpus.gpus)
    nproc = config.nproc or (count if config.gpus is not None and count else 1)
    if 0 < count < nproc:
        raise UsageError(
            f"nproc={nproc} is more processes than the job's {count} GPU{'s' * (count > 1)}. "
            "Lower nproc, or set gpus=0 to run on the CPU."
        )
    if config.gpus is None and count > nproc:
        # The job sees only the GPUs that are measured.
        gpus = visible.select(nvml.inventory(), common.environment(config), nproc)
    return nproc, gpus


def _hints(config: TrainConfig, flags: dict[str, object], nproc: int) -> Hints:
    passed = {name: text_of(value) for name, value in flags.items() if value is not None}

    def if_passed(flag: str, alias: str, value: int | None) -> int | None:
        """A dropped flag may come back under the script's own name, as in args.micro=${bs}."""
        renamed = (text for name, text in passed.items() if re.search(alias, name, re.IGNORECASE))
        return value if flag in passed or str(value) in renamed else None

    hints = Hints(
        config.patterns,
        if_passed("max_steps", "^(?!.*log).*(step|iter)", config.steps),
        if_passed("log_steps", "log", config.log_steps),
        config.samples_per_step,
    )
    for name, value in passed.items():
        if _ACCUMULATION.search(name) and value.isdecimal() and int(value) > 1:
            return replace(hints, no_global_batch=f"args.{name}={value} adds to a step's samples")
    if config.torchrun.get("nnodes") not in (None, 1, "1"):
        return replace(hints, no_global_batch="the job spans several nodes")
    bs = if_passed("batch_size", "^(?!.*(eval|global)).*(batch|bs|micro)", config.bs)
    return replace(hints, global_batch=bs * nproc) if bs else hints


def plan(config: TrainConfig) -> Plan:
    common.check(config)
    common.require_positive(bs=config.bs, log_steps=config.log_steps, nproc=config.nproc)
    if not 0 <= (config.lr or 0) < math.inf:
        raise UsageError(f"lr={config.lr} makes no sense. Give a number, 0 or more.")
    script = _script(config)
    python = common.torch_interpreter(config)
    nproc, gpus = _processes_and_gpus(config)
    flags = _script_flags(config)
    shape = {} if config.script else built_in_model.shape(config, python, gpus)
    # The script's own defaults are the size for a CPU.
    flags |= {name: size for name, size in shape.items() if size != CPU_MODEL_SHAPE[name]}
    if clash := {"nproc_per_node", "nproc-per-node"} & set(config.torchrun):
        raise UsageError(f"torchrun.{clash.pop()} would contradict nproc. Set nproc instead.")
    # Whoever gives torchrun's own flags for several nodes has arranged the rendezvous.
    if "nnodes" in config.torchrun and config.nodes.count not in (None, 1):
        raise UsageError("torchrun.nnodes would contradict nodes.count. Leave it out.")
    place = None if "nnodes" in config.torchrun else nodes.place(config.nodes)
    launcher = config.torchrun | (nodes.torchrun_flags(place) if place else {})
    # The module is what the `torchrun` command runs, and is sure to be this interpreter's.
    argv = [python, "-m", "torch.distributed.run", *common.flags(launcher)]
    argv += [f"--nproc_per_node={nproc}", str(Path(config.script or script).expanduser())]
    training = Plan(
        kind="train",
        default_name=script.stem,
        command=common.command(config, argv + common.flags(flags), gpus),
        gpus=gpus,
        hints=_hints(config, flags, nproc * (place.count if place else 1)),
        telemetry_hz=config.telemetry.hz,
        allow=common.allowed(config),
        python=python,
        script=script,
        code_dir=script.parent if config.script else common.working_dir(config),
        settled={
            "nproc": nproc,
            "nodes": asdict(config.nodes) | {"count": place and place.count},
            "args": config.args | shape,
        },
        place=place,
        checks=() if place or "nnodes" in config.torchrun else (nodes.warn_of_copies,),
    )
    return ncu_profiler.wrap(training, config, ncu_profiler.chosen(config))
