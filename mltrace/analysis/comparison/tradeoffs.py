"""Findings that take several arms: the largest batch, compilation's pay-back, speed and energy."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

from mltrace.analysis.comparison.arms import Arm, families
from mltrace.analysis.comparison.verdict import difference
from mltrace.record import tag_names
from mltrace.record.model import Outcome

# The rest goes to the driver's reserve, and to fragmentation that small batches do not show.
_USABLE_MEMORY = 0.95
# Less than this is within the allocator's rounding.
_MIN_GROWTH_MIB = 256
_UNSURE = "That is from single runs: add repeats."
# Arms that differ only in such keys do the same work for a sample.
_HOW_NOT_WHAT = re.compile(
    r"(bs|compile|nproc|gpus|steps|log_steps|lr|env\..*"
    r"|args\..*(worker|checkpointing|attn|accum|prefetch|pin_memory).*)"
)


class Finding(NamedTuple):
    name: str
    text: str


def _largest_batch(family: Sequence[Arm]) -> Iterator[Finding]:
    sized = [(int(a.config["bs"]), a) for a in family if a.config.get("bs", "").isdecimal()]
    alone = (
        (bs, replace(a, runs=[r for r in a.good if "shared" not in r.findings])) for bs, a in sized
    )
    fitted = {bs: arm for bs, arm in alone if arm.values("gpu/peak_memory_pct")}
    if len(fitted) < 2:
        return
    small, large = sorted(fitted)[-2:]
    low, high = (fitted[bs].metrics["gpu/peak_memory_mib"] for bs in (small, large))
    if high - low < _MIN_GROWTH_MIB:
        return
    share, each = fitted[large].metrics["gpu/peak_memory_pct"], (high - low) / (large - small)
    room = max(_USABLE_MEMORY * 100 * high / share - high, 0)
    too_large = [bs - 1 for bs, arm in sized if arm.outcome == Outcome.OOM and bs > large]
    estimate = min([large + int(room / each), *too_large])
    yield Finding(
        "largest_batch",
        f"The largest batch is about {estimate}: {fitted[large].name} takes {share:.0f}% of the "
        f"GPU's memory, and each sample {each:,.0f} MiB more. Try bs={estimate} to be sure.",
    )


def _overheads_s(arm: Arm) -> list[float]:
    """What each run took beyond its steps at their steady pace."""
    return [
        m["wall_s"] - m["steps"] * m["step_time_s"] - m.get("paused_s", 0)
        for m in (run.metrics for run in arm.good)
        if {"wall_s", "steps", "step_time_s"} <= m.keys()
    ]


def _compile_payback(family: Sequence[Arm], min_effect: float) -> Iterator[Finding]:
    timed = [arm for arm in family if _overheads_s(arm)]
    plain = [arm for arm in timed if arm.config.get("compile") in ("false", "null")]
    for arm in (arm for arm in timed if plain and arm not in plain):
        before, after = plain[0].values("step_time_s"), arm.values("step_time_s")
        saving_s = fmean(before) - fmean(after)
        steps = f"{1000 * fmean(after):.4g} ms a step against {1000 * fmean(before):.4g}"
        change = difference(before, after, "lower", min_effect)
        if change.verdict not in ("better", None) or change.ratio * (1 + min_effect) > 1:
            advice = {None: _UNSURE, "inconclusive": "Add repeats."}.get(
                change.verdict, "Leave it off."
            )
            yield Finding("compile", f"Compiling shows no gain in {arm.name}: {steps}. {advice}")
            continue
        # A first run often starts slowly for other reasons, such as files that are not cached.
        costs = [seconds - median(_overheads_s(plain[0])) for seconds in _overheads_s(arm)]
        least, most = min(costs), max(costs)
        if most <= 0:
            continue
        cached = ""
        if 0 < least < most / 2:
            cached = f" With its cache warm it takes {least:.1f} s: {least / saving_s:,.0f} steps."
        advice = "Compile for longer runs." if change.verdict else _UNSURE
        yield Finding(
            "compile",
            f"Compiling pays back after about {most / saving_s:,.0f} steps in {arm.name}: it "
            f"takes {most:.1f} s, for {steps}.{cached} {advice}",
        )


def _energy(arms: Sequence[Arm], min_effect: float) -> Iterator[Finding]:
    speed, energy = "samples_per_s", "gpu/joules_per_sample"
    measured = [arm for arm in arms if arm.values(speed) and arm.values(energy)]
    if not measured:
        return
    fastest = max(measured, key=lambda arm: arm.metrics[speed])
    leanest = min(measured, key=lambda arm: arm.metrics[energy])
    saving = difference(fastest.values(energy), leanest.values(energy), "lower", min_effect)
    if saving.verdict in ("better", None) and saving.ratio * (1 + min_effect) <= 1:
        advice = "Choose it where power is the limit." if saving.verdict else _UNSURE
        slower = 1 - leanest.metrics[speed] / fastest.metrics[speed]
        yield Finding(
            "energy",
            f"{fastest.name} is the fastest, but {leanest.name} takes {1 - saving.ratio:.0%} less "
            f"energy a sample at {slower:.0%} less speed. {advice}",
        )


def find(arms: Sequence[Arm], min_effect: float) -> list[Finding]:
    arms = [arm for arm in arms if tag_names.TIMED_UNDER not in arm.tags]
    findings = [f for family in families(arms, "bs") for f in _largest_batch(family)]
    for family in families(arms, "compile"):
        findings += _compile_payback(family, min_effect)
    free = {key for arm in arms for key in arm.config if _HOW_NOT_WHAT.fullmatch(key)}
    for family in families(arms, *free):
        findings += _energy(family, min_effect)
    return findings
