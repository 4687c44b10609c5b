"""The table of speed-ups: what each may change, its edit, and how much a profile promises it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mltrace.errors import UsageError
from mltrace.features.check.precisions import BF16, FP32, TF32
from mltrace.jobs.common import JobConfig, SteppedConfig
from mltrace.jobs.values import names_of, require_positive
from mltrace.probes import nvml
from mltrace.runner.plan import Plan


class Costs(NamedTuple):
    """The seconds of a step that a speed-up could act on."""

    data_wait: float
    garbage_collection: float
    # The host's time to launch the kernels, as far as the GPU waits for it.
    launches: float
    optimizer: float
    fp32_matmuls: float
    matmuls: float
    convolutions: float
    # Kernels that a compiler can fuse, or without a GPU, such operators and Python.
    small_work: float


@dataclass(frozen=True)
class Speedup:
    # The seconds of a step that it may save. This only decides what is tried, and in which order.
    promise: Callable[[Costs], float]
    may_change: str
    # What to do at the job's line. {} is the model, the optimizer, or the number of workers.
    edit: str
    framework_edits: Mapping[str, str] = field(default_factory=dict)
    # Whether `tune` also tries it on a job without a GPU.
    helps_cpu: bool = False
    # If it changes how the gradients are rounded: the precision, unless the job's own is lower.
    bits: int | None = None


_ROUNDING = "rounding"
SPEEDUPS = {
    "tf32": Speedup(
        lambda costs: 0.7 * costs.fp32_matmuls,
        "rounding, as matmuls keep 11 bits of their inputs",
        "Before this, set torch.backends.cuda.matmul.allow_tf32 = True.",
        {"trainer": "Give TrainingArguments tf32=True."},
        bits=TF32,
    ),
    "bf16": Speedup(
        lambda costs: 0.8 * costs.fp32_matmuls + 0.4 * (costs.matmuls + costs.convolutions),
        "rounding, as the model computes with 8 bits",
        'Call {} within torch.autocast("cuda", torch.bfloat16), and take .float() of the outputs '
        "that you use.",
        {
            "trainer": "Give TrainingArguments bf16=True.",
            "lightning": 'Give the Trainer precision="bf16-mixed".',
        },
        bits=BF16,
    ),
    "fused_optimizer": Speedup(
        lambda costs: 0.6 * costs.optimizer,
        _ROUNDING,
        "Give {} fused=True.",
        {"trainer": 'Give TrainingArguments optim="adamw_torch_fused".'},
        helps_cpu=True,
    ),
    "cudnn_benchmark": Speedup(
        lambda costs: 0.1 * costs.convolutions,
        "rounding, which may then differ from run to run",
        "Before this, set torch.backends.cudnn.benchmark = True.",
        {"lightning": "Give the Trainer benchmark=True."},
        bits=FP32,
    ),
    "channels_last": Speedup(
        lambda costs: 0.3 * costs.convolutions,
        _ROUNDING,
        "Give {} its images as .contiguous(memory_format=torch.channels_last).",
        helps_cpu=True,
        bits=FP32,
    ),
    "compile": Speedup(
        lambda costs: 0.5 * costs.small_work + 0.1 * costs.launches,
        "rounding, and dropout's random numbers",
        "Before the loop, add fast = torch.compile(model) for {}. Call that here, and go on "
        "saving the model itself.",
        {
            "trainer": "Give TrainingArguments torch_compile=True.",
            "lightning": "Give the Trainer torch.compile(model) in place of the model.",
        },
        helps_cpu=True,
        bits=FP32,
    ),
    "cuda_graphs": Speedup(
        lambda costs: 0.7 * costs.launches,
        "what the model's Python code does, which no longer runs in each step",
        "Before the loop, add fast = torch.cuda.make_graphed_callables(copy.copy(model), inputs) "
        "for {}, within any autocast, which needs cache_enabled=False. Call that here for inputs "
        "of those shapes, at most once for each update. Give an nn.Transformer is_causal.",
    ),
    "workers": Speedup(
        lambda costs: 0.9 * costs.data_wait,
        "the random numbers of augmentations, and state that the data set keeps",
        "Give the DataLoader num_workers={}, and on a GPU pin_memory=True.",
        {"trainer": "Give TrainingArguments dataloader_num_workers={}."},
        helps_cpu=True,
    ),
    "gc": Speedup(
        lambda costs: costs.garbage_collection,
        "how soon cyclic garbage is freed",
        "Before the loop, call gc.collect(), gc.freeze() and gc.set_threshold(20_000).",
        helps_cpu=True,
    ),
}


def with_speedups(plan: Plan, names: list[str], share: float = 1, survey: bool = False) -> Plan:
    """In a survey the job runs as it is, and only records which speed-ups would apply."""
    settings = {"names": names, "share": share, "survey": survey}
    return plan.with_observer_settings(SPEEDUPS=json.dumps(settings))


def _add_speedups(plan: Plan, config: JobConfig) -> Plan:
    if not isinstance(config, SteppedConfig):
        return plan
    require_positive("tune.budget_s", config.tune.budget_s)
    names = names_of(config.speedups)
    for name in names:
        if name not in SPEEDUPS:
            raise UsageError(f"speedups: '{name}' is unknown. Choose from {', '.join(SPEEDUPS)}.")
    if not names:
        return plan
    if not plan.observe:
        raise UsageError("speedups are applied inside the job. Remove observe=false.")
    # Jobs that run side by side share the cores as they share the GPUs.
    machine = len(nvml.inventory().cards) if config.parallel else 0
    return with_speedups(plan, names, (len(plan.gpus.gpus) or 1) / machine if machine else 1)


WATCHERS = [_add_speedups]
