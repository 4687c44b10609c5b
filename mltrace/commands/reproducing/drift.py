"""How the world differs now from the one that a run recorded."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from mltrace.analysis.kernels.ncu import listing
from mltrace.commands.reproducing.stored import Stored, read_facts
from mltrace.commands.reproducing.supplies import unaliased
from mltrace.probes import provenance
from mltrace.record import tag_names
from mltrace.record.run import NAMES
from mltrace.record.secrets.redact import MASK
from mltrace.runner.survey import surveyed
from mltrace.sweep.points import Point

_HARDWARE = {
    tag_names.GPU: "GPU",
    tag_names.DRIVER: "driver",
    tag_names.POWER_LIMIT_W: "power limit",
}


def _versions(path: Path | None) -> dict[str, str]:
    first, *lines = path.read_text().splitlines() if path and path.exists() else [""]
    python = {"Python": first.split()[2]} if first.startswith("# Python ") else {}
    return python | dict(line.partition("==")[::2] for line in lines)


def _of_environment(before: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    for name in (name for name, value in before.items() if MASK in value and name not in now):
        yield f"secret: set the variable {name} again"
    if changes := provenance.environment_changes(before, now):
        yield f"environment: {listing(changes)}"


def _of_inputs(before: Mapping[str, str], now: Mapping[str, str], point: Point) -> Iterator[str]:
    words = " ".join(point.plan.subject.words)
    if point.plan.stands_for:
        checkout, root = point.plan.stands_for
        words = words.replace(str(checkout), str(root))
    # One that a new setting has replaced is no longer an input. A pattern may stand for any.
    named = (name for name in before if name in words or "*" in words)
    for name in (name for name in named if before[name] != now.get(name)):
        yield f"input: {name} {'has changed' if name in now else 'is missing'}"


def drift(stored: Stored, point: Point) -> list[str]:
    with surveyed(point.plan, point.redactor) as (tags, artifacts):
        now, packages = read_facts(artifacts.provenance), _versions(artifacts.packages)
    before, found = stored.facts, []
    hashes = [
        [one and one["sha256"] for one in (f["script"], *f["sources"])] for f in (before, now)
    ]
    if hashes[0] != hashes[1]:
        found.append("code: the script is not the one that ran")
    if changes := provenance.changes(_versions(stored.run.artifact(NAMES.packages)), packages):
        found.append(f"packages: {listing(changes)}")
    for tag, label in _HARDWARE.items():
        if (old := stored.run.tags.get(tag, "none")) != tags.get(tag, "none"):
            found.append(f"{label}: {old} is now {tags.get(tag, 'none')}")
    if len(before["gpus"]) != len(now["gpus"]) and before["gpus"] and now["gpus"]:
        found.append(f"GPU: {len(before['gpus'])} are now {len(now['gpus'])}")
    recorded = {unaliased(name, stored.root): v for name, v in before.get("inputs", {}).items()}
    found += _of_inputs(recorded, now["inputs"], point)
    inherited = {k: v for k, v in before["env"].items() if k not in point.config.env}
    current = {k: v for k, v in now["env"].items() if k not in point.config.env}
    return [*found, *_of_environment(inherited, current)]
