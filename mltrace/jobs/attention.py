"""The attention job: one grid of shapes, timed by the built-in engine or by Frontier."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mltrace.analysis.kernels import coverage
from mltrace.errors import UsageError
from mltrace.jobs import attention_models, common, ncu_profiler
from mltrace.jobs.attention_grid import GridConfig, settle
from mltrace.jobs.attention_models import ModelShape
from mltrace.jobs.common import JobConfig, text_of
from mltrace.probes import nvml, visible
from mltrace.probes.visible import Selection
from mltrace.record.model import Attention, AttentionGrid, Hints
from mltrace.record.rundir import OUT
from mltrace.runner.plan import Plan

_BUILT_IN = Path(__file__).parents[1] / "workloads" / "profile_attention.py"
BACKENDS = ("flashinfer", "flashinfer_fa2", "flash", "cudnn", "efficient", "math")
_ON_A_CPU = ("flash", "math")
_DTYPES = ("bfloat16", "float16", "float32")
_FRONTIER_MAIN = "frontier.profiling.attention.main"
_FRONTIER_MAX_BATCH = 128


@dataclass
class TimingConfig:
    cache: str
    repeats: int
    cross_check: int


@dataclass
class AttentionConfig(JobConfig):
    engine: str
    backend: str | None
    model: str
    shape: ModelShape
    dtype: str | None
    page_size: int
    tp: Any
    grid: GridConfig
    timing: TimingConfig

    def without_gpus(self) -> JobConfig:
        return replace(self, gpus=0, backend=None)


def has_gpu(gpus: object, env: Mapping[str, object]) -> bool:
    """From the config's `gpus` and `env`, for the defaults that depend on it."""
    own = {name: text_of(value) for name, value in env.items() if value is not None}
    everything = visible.select(nvml.inventory(), {**os.environ, **own}, None)
    return bool(everything.gpus) and gpus not in (0, [])


def _choose(key: str, value: str, choices: tuple[str, ...], where: str = "") -> str:
    if value not in choices:
        raise UsageError(f"{key}={value} is unknown{where}. Choose from {', '.join(choices)}.")
    return value


def _shape(
    config: AttentionConfig, source: ModelShape | Path, grid: AttentionGrid
) -> dict[str, int]:
    own = {key: value for key, value in asdict(config.shape).items() if value is not None}
    shape = asdict(attention_models.from_file(source) if isinstance(source, Path) else source) | own
    shape["max_model_len"] = shape["max_model_len"] or grid.max_seq_len
    for key, value in shape.items():
        if value is None or value < 1:
            raise UsageError(f"The model has no usable {key}. Set shape.{key}.")
    q_heads, kv_heads = shape["q_heads"], shape["kv_heads"]
    for tp in grid.tp:
        if q_heads % kv_heads or q_heads % tp or (kv_heads % tp and tp % kv_heads):
            raise UsageError(
                f"{q_heads} query heads and {kv_heads} KV heads do not split {tp} ways. "
                "Change tp or shape.*."
            )
    return shape


def _plan(config: AttentionConfig, argv: list[str], gpus: Selection, asked: Attention) -> Plan:
    return Plan(
        kind="attention",
        default_name=Path(config.model.removesuffix("/config.json")).name,
        command=common.command(config, argv, gpus),
        gpus=gpus,
        hints=Hints(config.patterns, attention=asked),
        telemetry_hz=config.telemetry.hz,
        allow=common.allowed(config),
        python=argv[0],
        script=_BUILT_IN,
        code_dir=common.working_dir(config),
    )


def _backend(config: AttentionConfig, python: str, on_gpu: bool) -> str:
    if not on_gpu:
        return _choose("backend", config.backend or "flash", _ON_A_CPU, " without a GPU")
    installed = common.has_module(python, "flashinfer", config)
    backend = _choose(
        "backend", config.backend or ("flashinfer" if installed else "flash"), BACKENDS
    )
    if backend.startswith("flashinfer") and not installed:
        raise UsageError(f"{python} has no flashinfer. Install flashinfer-python, or set python=.")
    return backend


def _built_in(config: AttentionConfig, grid: AttentionGrid) -> Plan:
    if config.args:
        raise UsageError(f"The built-in engine has no args.{min(config.args)}. See --help.")
    common.require_positive(**{"timing.repeats": config.timing.repeats})
    _choose("timing.cache", config.timing.cache, ("cold", "warm"))
    gpus = common.choose_gpus(config)
    if len(gpus.gpus) > 1 and config.gpus is not None:
        raise UsageError("The attention job times one shard on one GPU. Name one: gpus=[0].")
    if gpus.gpus and config.gpus is None:
        gpus = common.choose_gpus(replace(config, gpus=1))
    source = attention_models.find(config.model, common.working_dir(config))
    shape, python = _shape(config, source, grid), common.torch_interpreter(config)
    chosen = {
        "backend": _backend(config, python, bool(gpus.gpus)),
        "dtype": _choose(
            "dtype", config.dtype or ("bfloat16" if gpus.gpus else "float32"), _DTYPES
        ),
    }
    flags = {"out": OUT, "device": "cuda" if gpus.gpus else "cpu", "page_size": config.page_size}
    flags |= chosen | shape | asdict(grid) | asdict(config.timing)
    argv = [python, str(_BUILT_IN), *common.flags(flags)]
    engine = sorted(_BUILT_IN.with_name("attention").glob("*.py"))
    return replace(
        _plan(config, argv, gpus, Attention("builtin", ".", grid)),
        sources=(*engine, *([source] if isinstance(source, Path) else [])),
        settled={**chosen, "shape": shape},
    )


def _require_one_gpu(names: str) -> list[str]:
    """Frontier takes no UUID."""
    if not re.fullmatch(r" *\d+ *", names):
        raise UsageError(
            f"Frontier needs exactly one GPU, by its number, and has '{names}'. "
            f"Set gpus=[N] or {visible.VARIABLE}."
        )
    return []


def _frontier_flags(
    config: AttentionConfig, grid: AttentionGrid, max_model_len: int
) -> dict[str, object]:
    given = {key for key, value in asdict(config.shape).items() if value} - {"max_model_len"}
    for key, differs in {
        "grid.prefill_lengths": config.grid.prefill_lengths is not None,
        "grid.mixed.max_batch": grid.mixed_max_batch != _FRONTIER_MAX_BATCH,
        "dtype": config.dtype is not None,
        **{f"shape.{key}": True for key in given},
    }.items():
        if differs:
            raise UsageError(f"Frontier decides {key} itself. Leave it out, or use engine=builtin.")
    if not (grid.decode_batches and grid.decode_kv_lengths):
        raise UsageError("Frontier always times decodes. Give grid.decode_batches and lengths.")
    if grid.decode_kv_lengths[-1] >= grid.max_seq_len:
        raise UsageError("Frontier needs grid.decode_kv_lengths under grid.max_seq_len. Raise it.")
    mixed = {
        "true_mixed_prefill_batch_sizes": grid.mixed_prefill_batches,
        "true_mixed_prefill_chunk_sizes": grid.mixed_prefill_lengths,
        "true_mixed_decode_batch_sizes": grid.mixed_decode_batches,
        "true_mixed_decode_kv_cache_sizes": grid.mixed_decode_kv_lengths,
    }
    cached = {"true_mixed_prefill_kv_cache_size": grid.mixed_prefill_kv_length}
    return {
        "disable_ray": [],
        "models": config.model,
        "num_gpus": 1,
        "max_model_len": max_model_len,
        "max_seq_len": grid.max_seq_len,
        "min_batch_size": grid.decode_batches[0],
        "max_batch_size": grid.decode_batches[-1],
        "batch_size_list": grid.decode_batches,
        "decode_kv_cache_size_list": grid.decode_kv_lengths,
        "num_tensor_parallel_workers": grid.tp,
        "attention_backend": (config.backend or "flashinfer").upper(),
        "block_size": config.page_size,
        **({"enable_true_mixed": [], **mixed, **cached} if all(mixed.values()) else {}),
        "profile_method": "cuda_event",
        "output_dir": f"{OUT}/profiles",
        "yes": [],
    }


def _frontier(config: AttentionConfig, grid: AttentionGrid) -> Plan:
    if not config.paths.get("frontier"):
        raise UsageError("engine=frontier needs its checkout. Set paths.frontier=FOLDER.")
    root = common.working_dir(config) / Path(str(config.paths["frontier"])).expanduser()
    main = root / f"{_FRONTIER_MAIN.replace('.', '/')}.py"
    if not (root / "pyproject.toml").is_file():
        raise UsageError(f"{root} is no checkout of Frontier. Correct paths.frontier.")
    source = root / "data" / "config" / "models" / f"{config.model}.json"
    shape = _shape(config, source, grid)
    flags = _frontier_flags(config, grid, shape["max_model_len"])
    if clash := flags.keys() & config.args:
        raise UsageError(f"mltrace sets args.{min(clash)} from the grid. See --help for its key.")
    flags |= {"max_pipeline_parallel_size": 1, "device": "gpu"} | config.args
    gpus = common.choose_gpus(config)
    names = gpus.variable
    if names is None:
        everything = ",".join(map(str, range(len(gpus.gpus))))
        names = common.environment(config).get(visible.VARIABLE, everything)
    argv = [common.interpreter(config), "-m", _FRONTIER_MAIN, *common.flags(flags)]
    inside = replace(config, cwd=str(root), env={"PYTHONPATH": str(root), **config.env})
    folder = f"profiles/compute/{text_of(flags['device'])}/{config.model}"
    return replace(
        _plan(inside, argv, replace(gpus, variable=names), Attention("frontier", folder, grid)),
        script=main if main.is_file() else None,
        sources=(source,),
        settled={"backend": config.backend or "flashinfer", "shape": shape, "timing": None},
        checks=(functools.partial(_require_one_gpu, names),),
    )


def plan(config: AttentionConfig) -> Plan:
    common.check(config)
    common.require_positive(page_size=config.page_size)
    grid = settle(config.grid, config.tp)
    if not coverage.expected(grid)[0]:
        raise UsageError("The grid has no shape within its limits. Check tp and grid.*.")
    engine = _choose("engine", config.engine, ("builtin", "frontier"))
    timing = _built_in(config, grid) if engine == "builtin" else _frontier(config, grid)
    return ncu_profiler.wrap(timing, config, ncu_profiler.chosen(config))
