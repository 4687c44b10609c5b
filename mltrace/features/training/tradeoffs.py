"""Findings that need several arms: the largest batch, when compiling pays, speed against energy.

Each rule looks at one family of arms, which differ only in the config keys that the rule is about.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median

from mltrace.comparison.arms import Arm, differing_keys, families
from mltrace.comparison.confounders import Confounder, Kind
from mltrace.comparison.verdict import Difference, difference
from mltrace.comparison.view import Tradeoff
from mltrace.record import tag_names
from mltrace.record.model import Outcome

# The rest goes to the driver's reserve, and to fragmentation that small batches do not show.
_USABLE_MEMORY_PCT = 95
# A smaller growth between two batch sizes may be only the allocator's rounding.
_MIN_GROWTH_MIB = 256
_SINGLE_RUNS = "This is based on single runs, so add repeats."
# What to do if compiling shows no gain, by the verdict. After any other verdict it should stay off.
_NO_GAIN_ADVICE = {None: _SINGLE_RUNS, "inconclusive": "Add repeats."}
# The keys that may choose together how a job is compiled, and the values of `compile` for never.
_COMPILE_KEY = re.compile(r"compile|dynamo|inductor|fullgraph", re.IGNORECASE)
_EAGER = ("false", "null")
# mltrace's own key for the batch size, and the usual names of a script's flag for it.
BATCH_KEY = re.compile(
    r"((args|vars|env)\.)?(bs|((per.device.)?train.|micro.)?batch(.?size)?)", re.IGNORECASE
)
# Config keys that change how a job runs, but not how much work one sample is.
_SAME_WORK_KEY = re.compile(
    r"(bs|compile|nproc|gpus|steps|log_steps|lr|env\..*"
    r"|args\..*(worker|checkpointing|attn|accum|prefetch|pin_memory).*)"
)


def _batch_keys(arms: Sequence[Arm]) -> list[str]:
    """Return the config keys that hold a batch size, and differ between the arms."""
    return list(filter(BATCH_KEY.fullmatch, differing_keys([arm.config for arm in arms])))


def batch_sizes_differ(arms: Sequence[Arm]) -> bool:
    samples = {arm.metrics.get("samples_per_step") for arm in arms} - {None}
    return bool(_batch_keys(arms)) or len(samples) > 1


def _largest_batch(family: Sequence[Arm], key: str) -> Iterator[Tradeoff]:
    """Estimate the largest batch that fits, from the peak memory of the two largest that ran."""
    fitted, out_of_memory = {}, []
    for arm in family:
        if not arm.config.get(key, "").isdecimal():
            continue
        # On a shared GPU, the peak includes the other process's memory.
        alone = replace(arm, runs=[run for run in arm.good if "shared" not in run.findings])
        if alone.values("gpu/peak_memory_pct"):
            fitted[int(arm.config[key])] = alone
        if arm.outcome == Outcome.OOM:
            out_of_memory.append(int(arm.config[key]))
    # If the next size has run out of memory, there is nothing left to estimate.
    if len(fitted) < 2 or max(fitted) + 1 in out_of_memory:
        return
    small, large = sorted(fitted)[-2:]
    used_mib = fitted[large].metrics["gpu/peak_memory_mib"]
    growth_mib = used_mib - fitted[small].metrics["gpu/peak_memory_mib"]
    if growth_mib < _MIN_GROWTH_MIB:
        return
    used_pct = fitted[large].metrics["gpu/peak_memory_pct"]
    sample_mib = growth_mib / (large - small)
    free_mib = max(_USABLE_MEMORY_PCT * used_mib / used_pct - used_mib, 0)
    limits = [size - 1 for size in out_of_memory if size > large]
    estimate = min([large + int(free_mib / sample_mib), *limits])
    text = f"The largest batch is about {estimate}: {fitted[large].name} uses {used_pct:.0f}% of "
    text += f"the GPU's memory, and each sample adds {sample_mib:,.0f} MiB."
    brief = f"about {estimate}, from {fitted[large].name}"
    text += f" Try {key}={estimate} to be sure."
    figures = {"batch": estimate, "mib_per_sample": sample_mib}
    yield Tradeoff("largest_batch", text, brief, fitted[large].name, figures)


def _is_reduction(change: Difference, min_effect: float) -> bool:
    """Return whether a value fell by enough to matter, and no verdict says otherwise."""
    return change.verdict in ("better", None) and change.ratio * (1 + min_effect) <= 1


def _overheads_s(arm: Arm) -> list[float]:
    """Return the time that each run spent on neither steady steps nor pauses of its own."""
    return [
        m["wall_s"]
        - m["steps"] * m["step_time_s"]
        - (m.get("paused_s", 0) - m.get("paused/compilation_s", 0))
        for m in (run.metrics for run in arm.usual)
        if {"wall_s", "steps", "step_time_s"} <= m.keys()
    ]


def _is_eager_twin(other: Arm, arm: Arm, confounded: Collection[Arm]) -> bool:
    """Return whether two arms do the same work, and only the second compiles it."""
    keys = differing_keys([other.config, arm.config])
    facts = [
        (a.metrics.get("samples_per_step"), a.tags.get(tag_names.GPU), a.config.get("observe"))
        for a in (other, arm)
    ]
    is_one_switch = len(keys) < 2 and arm not in confounded and other not in confounded
    are_compile_keys = keys and all(map(_COMPILE_KEY.search, keys))
    if facts[0] != facts[1] or not (is_one_switch or are_compile_keys):
        return False
    if "compile" in keys:
        return other.config.get("compile") in _EAGER and arm.config.get("compile") not in _EAGER
    return bool(arm.values("torch/compile_s")) and not other.runs_with("torch/compile_s")


def _compile_payback(eager: Arm, arm: Arm, min_effect: float) -> Iterator[Tradeoff]:
    """Say after how many steps a compiled arm has saved the time that compiling took."""
    before, after = eager.values("step_time_s"), arm.values("step_time_s")
    steps = f"a step takes {1000 * fmean(after):.4g} ms instead of {1000 * fmean(before):.4g}"
    change = difference(before, after, "lower", min_effect)
    figures = {"step_time_s": fmean(after), "eager_step_time_s": fmean(before)}
    if not _is_reduction(change, min_effect):
        advice = _NO_GAIN_ADVICE.get(change.verdict, "Leave it off.")
        text = f"Compiling shows no gain in {arm.name}: {steps}. {advice}"
        yield Tradeoff("compile", text, f"no gain in {arm.name}", arm.name, figures)
        return
    # The median leaves out a first run that started slowly because its files were not cached.
    costs_s = [seconds - median(_overheads_s(eager)) for seconds in _overheads_s(arm)]
    # The first repeat fills the compiler's cache, and the later ones use it.
    warm_s, cold_s = min(costs_s), max(costs_s)
    if cold_s <= 0:
        # The start-ups' noise hides the cost, so torch's own count stands in.
        warm_s = cold_s = max(arm.values("torch/compile_s"), default=0)
    if not cold_s:
        return
    saved_s = fmean(before) - fmean(after)
    brief = f"pays back after about {cold_s / saved_s:,.0f} steps in {arm.name}"
    text = f"Compiling {brief}: it costs {cold_s:.1f} s, and then {steps}. "
    if {run.tags.get(tag_names.COMPILER_CACHE) for run in arm.good} == {tag_names.WARM}:
        text += "That is with its cache warm, and a first run takes longer. "
    elif 0 < warm_s < cold_s / 2:
        text += f"With its cache warm it takes {warm_s:.1f} s: {warm_s / saved_s:,.0f} steps. "
    text += "Compile for longer runs." if change.verdict else _SINGLE_RUNS
    figures |= {"cost_s": cold_s, "payback_steps": cold_s / saved_s}
    yield Tradeoff("compile", text, f"it {brief}", arm.name, figures)


def _compile_paybacks(
    arms: Sequence[Arm], min_effect: float, confounders: Sequence[Confounder]
) -> Iterator[Tradeoff]:
    resumed = {arm for c in confounders if c.kind is Kind.LOADED for arm in c.arms}
    confounded = {arm for c in confounders if c.kind is Kind.WORK for arm in c.arms}
    timed = [a for a in arms if a not in resumed and a.values("step_time_s") and _overheads_s(a)]
    for arm in timed:
        if arm.config.get("compile", "null") in _EAGER and not arm.values("torch/compile_s"):
            continue
        if twins := [other for other in timed if _is_eager_twin(other, arm, confounded)]:
            # One with the same code is better, if there is one.
            eager = max(twins, key=lambda other: other.environment == arm.environment)
            yield from _compile_payback(eager, arm, min_effect)


def _speed_against_energy(family: Sequence[Arm], min_effect: float) -> Iterator[Tradeoff]:
    """Say so if the fastest arm is not the one that needs the least energy per sample."""
    speed, energy = "samples_per_s", "gpu/joules_per_sample"
    measured = [arm for arm in family if arm.values(speed) and arm.values(energy)]
    if not measured:
        return
    fastest = max(measured, key=lambda arm: arm.metrics[speed])
    leanest = min(measured, key=lambda arm: arm.metrics[energy])
    change = difference(fastest.values(energy), leanest.values(energy), "lower", min_effect)
    if _is_reduction(change, min_effect):
        advice = "Choose it if power is your limit." if change.verdict else _SINGLE_RUNS
        slowdown = 1 - leanest.metrics[speed] / fastest.metrics[speed]
        text = f"{fastest.name} is the fastest, but {leanest.name} takes {1 - change.ratio:.0%} "
        text += f"less energy per sample and is {slowdown:.0%} slower."
        brief = f"{leanest.name} takes {1 - change.ratio:.0%} less than {fastest.name}"
        figures = {"energy_ratio": change.ratio, "speed_ratio": 1 - slowdown}
        yield Tradeoff("energy", f"{text} {advice}", brief, leanest.name, figures)


def find(
    arms: Sequence[Arm], min_effect: float, confounders: Sequence[Confounder] = ()
) -> list[Tradeoff]:
    """Apply every rule to the arms whose figures no profiler has distorted."""
    arms = [arm for arm in arms if not arm.profiler]
    found: list[Tradeoff] = []
    for key in _batch_keys(arms):
        for family in families(arms, key):
            found += _largest_batch(family, key)
    found += _compile_paybacks(arms, min_effect, confounders)
    if confounders:
        # The last rule names the fastest arm.
        return found
    same_work = {key for arm in arms for key in arm.config if _SAME_WORK_KEY.fullmatch(key)}
    for family in families(arms, *same_work):
        found += _speed_against_energy(family, min_effect)
    return found
