"""What differs between arms besides what was meant to, and what else may mislead."""

from collections.abc import Iterator, Sequence

from mltrace.analysis.comparison.arms import Arm, differing, short
from mltrace.analysis.kernels.ncu import listing
from mltrace.record import tag_names
from mltrace.record.run import NAMES

_DISTURBED = {"throttled": "was throttled", "shared": "shared its GPU with another process"}
_TAGGED = {
    tag_names.HOST: "host",
    tag_names.KERNEL: "kernel",
    tag_names.KERNEL_GRID: "kernel's grid",
    tag_names.KV_PAGES: "layout of KV pages",
}


def _packages(first: Arm, second: Arm) -> str:
    paths = [arm.runs[0].artifact(NAMES.packages) for arm in (first, second)]
    before, after = (set(path.read_text().splitlines()) if path else set() for path in paths)
    if not (before and after):
        return "they are not recorded for all"
    return (
        f"{listing(sorted(before - after)) or '-'} against {listing(sorted(after - before)) or '-'}"
    )


def _differences(arms: Sequence[Arm]) -> Iterator[str]:
    facts = [
        {**arm.setting, **{label: arm.tags[t] for t, label in _TAGGED.items() if t in arm.tags}}
        for arm in arms
    ]
    for label in differing(facts):
        first_with = {
            one.get(label, "none"): arm for one, arm in zip(facts[::-1], arms[::-1], strict=True)
        }
        values = list(dict.fromkeys(one.get(label, "none") for one in facts))
        if label == "packages":
            first, second = (first_with[value] for value in values[:2])
            detail = f"{first.name} and {second.name}: {_packages(first, second)}"
        else:
            detail = listing([f"{short(value)} ({first_with[value].name})" for value in values])
        yield f"The arms differ in {label}: {detail}."
    named = {word.partition("=")[0] for arm in arms for word in arm.name.split()}
    if keys := [k for k in differing([a.config for a in arms]) if k not in named]:
        yield f"The arms' configs differ in {listing(keys)}."


def warnings(arms: Sequence[Arm], metric: str | None) -> list[str]:
    if len(arms) < 2:
        return []
    found = list(_differences(arms))
    for name, what in _DISTURBED.items():
        if hit := [arm.name for arm in arms if any(name in run.findings for run in arm.runs)]:
            found.append(f"A run {what}, in {listing(hit)}.")
    doubtful = [arm.name for arm in arms if any(tag_names.ROOFLINE in run.tags for run in arm.runs)]
    if doubtful:
        found.append(f"A run has impossible rates, so its times may be wrong: {listing(doubtful)}.")
    profiled = [arm.name for arm in arms if tag_names.TIMED_UNDER in arm.tags]
    if profiled and not (metric or "").startswith("kernel/"):
        found.append(
            f"Times were taken under a profiler, and are not the job's: {listing(profiled)}."
        )
    if zeros := [
        a.name for a in arms if metric in a.metrics and not a.values(metric or "") and a.good
    ]:
        found.append(f"A run's {metric} is 0 or less, which gives no ratio, in {listing(zeros)}.")
    sizes = {arm.metrics.get("samples_per_step") or arm.config.get("bs") for arm in arms}
    if metric in ("step_time_s", "wall_s") and len(sizes) > 1:
        found.append(f"The arms' batches differ, so a lower {metric} need not be the faster.")
    return found
