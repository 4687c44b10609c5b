"""Find the drift: how code, packages, hardware, inputs and environment differ from the run's."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from mltrace.analysis.kernels.ncu import listing
from mltrace.commands.reproducing.inputs import without_aliases
from mltrace.commands.reproducing.stored import OriginalRun, read_provenance
from mltrace.probes import provenance
from mltrace.record import tag_names
from mltrace.record.run import NAMES
from mltrace.record.secrets.redact import MASK
from mltrace.sweep.points import Point

_HARDWARE_LABELS = {
    tag_names.GPU: "GPU",
    tag_names.DRIVER: "driver",
    tag_names.POWER_LIMIT_W: "power limit",
}


def _versions(path: Path | None) -> dict[str, str]:
    """Return the versions in a packages.txt, whose first line is "# Python VERSION PATH"."""
    if not (path and path.exists()):
        return {}
    heading, *lines = path.read_text().splitlines()
    python = {"Python": heading.split()[2]} if heading.startswith("# Python ") else {}
    return python | dict(line.partition("==")[::2] for line in lines)


def _environment_drift(
    before: Mapping[str, str], now: Mapping[str, str], point: Point
) -> Iterator[str]:
    """Compare only the inherited variables. The config restores those that it sets."""
    before = {name: value for name, value in before.items() if name not in point.config.env}
    now = {name: value for name, value in now.items() if name not in point.config.env}
    for name, value in before.items():
        if MASK in value and name not in now:
            yield f"secret: set the variable {name} again"
    if changes := provenance.environment_changes(before, now):
        yield f"environment: {listing(changes)}"


def _input_drift(original: OriginalRun, now: Mapping[str, str], point: Point) -> Iterator[str]:
    command = " ".join(point.plan.subject.words)
    if point.plan.stands_for:
        checkout, root = point.plan.stands_for
        command = command.replace(str(checkout), str(root))
    for word, fingerprint in original.provenance.get("inputs", {}).items():
        name = without_aliases(word, original.root)
        # A new setting may have replaced the input. A glob pattern could stand for any input.
        is_still_used = name in command or "*" in command
        if is_still_used and fingerprint != now.get(name):
            yield f"input: {name} {'has changed' if name in now else 'is missing'}"


def find_drift(original: OriginalRun, point: Point) -> Iterator[str]:
    """Yield a line for each difference between the original and the point, if it started now."""
    with provenance.trial_record(point.plan.subject, point.redactor) as (tags, artifacts):
        now = read_provenance(artifacts.provenance)
        packages = _versions(artifacts.packages)
    before = original.provenance
    if provenance.script_hashes(before) != provenance.script_hashes(now):
        yield "code: the script is not the one that ran"
    if changes := provenance.changes(_versions(original.run.artifact(NAMES.packages)), packages):
        yield f"packages: {listing(changes)}"
    for tag, label in _HARDWARE_LABELS.items():
        old, new = original.run.tags.get(tag, "none"), tags.get(tag, "none")
        if old != new:
            yield f"{label}: {old} is now {new}"
    if before["gpus"] and now["gpus"] and len(before["gpus"]) != len(now["gpus"]):
        yield f"GPU: {len(before['gpus'])} are now {len(now['gpus'])}"
    yield from _input_drift(original, now["inputs"], point)
    yield from _environment_drift(before["env"], now["env"], point)
