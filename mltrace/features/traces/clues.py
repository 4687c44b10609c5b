"""Say what is known about a difference in speed between two arms that were not traced."""

import json
from collections.abc import Iterator
from pathlib import Path

from mltrace.comparison.arms import Arm, shorten_hash
from mltrace.comparison.caveats import package_changes, peaks_are_comparable
from mltrace.probes.code import commits_between
from mltrace.record import tag_names
from mltrace.record.run import NAMES
from mltrace.wording import listing

# The metrics that may explain a difference: each one's words, and the smallest change worth saying.
_FIGURES = {
    "gpu/steady_sm_clock_mhz": ("The GPU's clock is {:,.0f} MHz, against {:,.0f}.", 0.03),
    "gpu/steady_util_pct": ("The GPU is busy for {:.0f}% of the time, against {:.0f}%.", 0.1),
    "torch/peak_allocated_mib": ("Tensors take {:,.0f} MiB at the peak, against {:,.0f}.", 0.1),
    "gpu/peak_memory_mib": ("The GPU's memory peaks at {:,.0f} MiB, against {:,.0f}.", 0.1),
}
# The wait for data is mentioned if it changes by this share of a step.
_NOTABLE_WAIT = 0.02


def _data_wait(baseline: Arm, arm: Arm) -> Iterator[str]:
    if not all({"input_wait_pct", "step_time_s"} <= a.metrics.keys() for a in (baseline, arm)):
        return
    before_s, after_s = (
        a.metrics["input_wait_pct"] / 100 * a.metrics["step_time_s"] for a in (baseline, arm)
    )
    if abs(after_s - before_s) >= _NOTABLE_WAIT * baseline.metrics["step_time_s"]:
        yield f"A step waits {1000 * after_s:,.1f} ms for data, against {1000 * before_s:,.1f}."


def _figures(baseline: Arm, arm: Arm) -> Iterator[str]:
    for key, (words, notable) in _FIGURES.items():
        before, after = baseline.metrics.get(key), arm.metrics.get(key)
        if key == "gpu/peak_memory_mib" and "torch/peak_allocated_mib" in arm.metrics:
            continue
        if "peak" in key and not peaks_are_comparable(baseline.usual + arm.usual):
            continue
        if before and after and abs(after / before - 1) >= notable:
            yield words.format(after, before)


def _packages(baseline: Arm, arm: Arm) -> Iterator[str]:
    if baseline.tags.get(tag_names.PACKAGES_SHA256) == arm.tags.get(tag_names.PACKAGES_SHA256):
        return
    yield f"Its packages differ: {package_changes(arm, baseline)}."


def _repository(arm: Arm) -> Path:
    """Return the folder of the arm's repository if it is on this machine, or else this folder."""
    path = arm.representative.artifact(NAMES.provenance)
    git = json.loads(path.read_bytes()).get("git") if path else None
    return Path(git["root"]) if git and Path(git["root"]).is_dir() else Path()


def _commits(baseline: Arm, arm: Arm) -> Iterator[str]:
    before, after = (each.tags.get(tag_names.COMMIT) for each in (baseline, arm))
    if not (before and after) or before == after or tag_names.BISECTS in arm.tags:
        return
    repository = _repository(arm)
    added = commits_between(repository, before, after)
    lacking = commits_between(repository, after, before)
    if added:
        yield f"It adds these commits: {listing(added)}."
    if lacking:
        yield f"It lacks these commits: {listing(lacking)}."
    if not (added or lacking):
        span = f"{shorten_hash(before)}...{shorten_hash(after)}"
        yield f"Its commit differs. In the job's repository, `git log {span}` lists what changed."


def find(baseline: Arm, arm: Arm) -> list[str]:
    """Return a sentence for each measured difference that may explain the arm's speed."""
    return [
        text for rule in (_data_wait, _figures, _packages, _commits) for text in rule(baseline, arm)
    ]
