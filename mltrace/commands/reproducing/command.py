"""`mltrace reproduce`."""

import argparse
import csv
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mltrace.analysis.comparison.arms import current
from mltrace.analysis.comparison.compare import compare
from mltrace.analysis.kernels.ncu import listing
from mltrace.commands.job import preflight
from mltrace.commands.reproducing import relocate
from mltrace.commands.reproducing.checkout import Checkout
from mltrace.commands.reproducing.drift import drift
from mltrace.commands.reproducing.stored import Stored
from mltrace.commands.selection import selected
from mltrace.config import compose
from mltrace.errors import UsageError
from mltrace.jobs.common import JobConfig
from mltrace.jobs.serve import ServeConfig
from mltrace.probes import inputs
from mltrace.record import tag_names
from mltrace.record.run import NAMES, Run
from mltrace.record.secrets.redact import MASK
from mltrace.report import forms
from mltrace.report.console import say, show
from mltrace.runner.plan import Plan
from mltrace.sweep.mlflow_project import Project
from mltrace.sweep.points import Point, PointGroup, prepare
from mltrace.sweep.serial import InTurn
from mltrace.sweep.session import Sweep
from mltrace.tracking import address
from mltrace.upload.locate import store_for_name


class _Preparation:
    """Stored runs become points. Runs of the same code share a checkout."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self._args, self._scratch = args, scratch
        self.checkouts: dict[object, Checkout] = {}
        self.drift: list[str] = []
        self.groups: list[PointGroup] = []
        self._surveyed: set[object] = set()

    def _checkout(self, stored: Stored) -> Checkout:
        key = (stored.root, stored.run.tags.get(tag_names.CODE_SHA256, stored.run.id))
        if key not in self.checkouts:
            path = self._scratch / str(len(self.checkouts)) / (stored.root.name or "code")
            self.checkouts[key] = checkout = Checkout(stored, path, self._args.repo)
            for name in self._args.link:
                if not (stored.root / name).exists():
                    raise UsageError(f"--link {name} is not in {stored.root}. Correct it.")
                checkout.bring(stored.root / name)
        return self.checkouts[key]

    def _store(self, stored: Stored) -> str:
        uri = self._args.uri
        if not uri and stored.config["tracking"]["uri"] == address.OFFLINE:
            return address.OFFLINE
        return uri or store_for_name(stored.run.id, None)

    def add(self, stored: Stored, with_its_sweep: bool) -> None:
        run, settings = stored.run, self._args.settings
        draft = compose.restore(run.kind, stored.as_input(self._store(stored)), settings)
        config, *others = draft.resolve().values()
        if others or config.parallel or config.resume or any("hydra" in s[:6] for s in settings):
            raise UsageError("A reproduction runs here, point by point. Leave that setting out.")
        if isinstance(config, ServeConfig):
            kept = ("replica", "replicas", "first_gpu")[: 3 if with_its_sweep else 1]
            config = replace(config, **{key: stored.config[key] for key in kept})
        checkout = self._checkout(stored)

        def planner(job: str, config: JobConfig) -> Plan:
            return relocate.plan(job, config, stored, checkout)

        repeats = [point for (point,) in prepare({draft: {None: config}}, planner)]
        point = self._named(repeats[0], run)
        if point.tags[tag_names.POINT] not in self._surveyed:
            self._surveyed.add(point.tags[tag_names.POINT])
            self.drift += [*checkout.drift, *checkout.lacking(), *drift(stored, point)]
            lacking = relocate.lacking_secrets(config)
            self.drift += [f"secret: give {key}=VALUE again" for key in lacking]
        if with_its_sweep and stored.config.get("replica") and self.groups:
            for group in self.groups[-len(repeats) :]:
                group.append(point)
        else:
            self.groups += [[point] for _ in repeats]

    def _named(self, point: Point, run: Run) -> Point:
        changed = [s for s in point.redactor.tree(self._args.settings) if MASK not in s]
        own = any(setting.startswith("name=") for setting in changed)
        name = point.name if own else " ".join([run.name, *changed])
        return replace(point, name=name, tags=point.tags | {tag_names.REPRODUCES: run.id})


def _preview(first: Stored, preparation: _Preparation) -> None:
    git = first.git
    code = f"commit {git['commit'][:12]}" if git else "no commit"
    if git.get("dirty") or git.get("untracked_code"):
        code += " with its uncommitted changes"
    show(f"Code: {code}, in a temporary checkout")
    for checkout in preparation.checkouts.values():
        for words, names in {
            f"Copied from {checkout.root}": checkout.copies,
            f"Linked, and so not safe from the job, in {checkout.root}": checkout.links,
        }.items():
            if names:
                show(f"{words}: {listing(names)}")
    recorded = first.facts.get("inputs", {})
    if unchecked := [name for name, value in recorded.items() if value == inputs.UNCHECKED]:
        show(f"Too large to check for changes: {listing(unchecked)}")
    points = (point for group in preparation.groups for point in group)
    for text in dict.fromkeys(f"# {' '.join(p.name.split())}\n{p.commands()}" for p in points):
        show(text)
    lines = "".join(f"\n- {line}" for line in dict.fromkeys(preparation.drift))
    show(f"Drift:{lines or ' none found'}")


def _losses(run: Run) -> dict[str, str]:
    if not (path := run.artifact(NAMES.series)):
        return {}
    with path.open(newline="") as file:
        return {r["step"]: r["value"] for r in csv.DictReader(file) if r["key"] == "train/loss"}


def _agreement(old: Run, new: Run) -> str | None:
    before, after = _losses(old), _losses(new)
    if not (steps := [step for step in before if step in after]):
        return None
    unequal = [step for step in steps if before[step] != after[step]]
    if not unequal:
        if len(steps) < len(before):
            return f"Only {len(steps)} of the {len(before)} losses were logged again; those agree."
        return f"The losses are identical at all {len(steps)} steps that the original logged."
    first = unequal[0]
    return (
        f"The losses differ at {len(unequal)} of {len(steps)} steps, from step {first} on: "
        f"{before[first]} was, and {after[first]} is."
    )


def _comparison(old: Sequence[Run], new: Sequence[Run], point: Point) -> str:
    by_id = {run.id: run for run in old}
    pairs = [(by_id[run.tags[tag_names.REPRODUCES]], run) for run in new]
    lines = [
        f"{before.name}: {text}" if len(old) > 1 else text
        for before, after in pairs
        if (text := _agreement(before, after))
    ]
    if len(old) == 1:
        old, new = [replace(old[0], name="original")], [replace(r, name="again") for r in new]
    else:
        new = [replace(after, name=before.name) for before, after in pairs]
    comparison = compare([old, new], point.hints.min_effect_pct / 100, point.hints.metric)
    return "\n".join(["", forms.as_text(comparison), *dict.fromkeys(lines)])


def _reproduce(
    args: argparse.Namespace, old: list[Run], scratch: Path, project: Project | None
) -> int:
    preparation, stored = _Preparation(args, scratch), list(map(Stored.of, old))
    for one in stored:
        preparation.add(one, with_its_sweep=len(old) > 1)
    _preview(stored[0], preparation)
    points = [point for group in preparation.groups for point in group]
    if args.strict and preparation.drift:
        say("Nothing was run, as --strict allows no drift. Mend it, or drop --strict.")
        return 1
    if args.dry_run or points[0].config.dry_run:
        return 0
    if any(MASK in word for point in points for c in point.plan.commands for word in c.argv):
        raise UsageError("The command holds a masked secret. Give the key that the drift names.")
    preflight(preparation.groups)

    def table() -> None:
        if new := [Run.of(done.run, done.result) for done in sweep.done if done.run]:
            show(_comparison(old, new, points[0]))

    with Sweep(InTurn(), project) as sweep:
        sweep.open(points, is_sweep=len(points) > 1)
        sweep.run(preparation.groups)
        return sweep.close_up(table)


def run(args: argparse.Namespace) -> int:
    """Returns the exit status."""
    for word in args.settings:
        if "=" not in word and not word.startswith("~"):
            raise UsageError(f"'{word}' is not KEY=VALUE. Name one run or sweep, then settings.")
    project = Project.find()
    source = None if args.uri == address.OFFLINE else args.uri
    scratch = Path(tempfile.mkdtemp(prefix="mltrace-")).resolve()
    try:
        with selected([args.run], None, source) as (runs,):
            # A point that never started has no code to check out.
            started = [run for run in current(runs) if tag_names.HOST in run.tags]
            return _reproduce(args, started or runs, scratch, project)
    finally:
        if args.keep:
            say(f"The checkout is kept in {scratch}.")
        else:
            shutil.rmtree(scratch, ignore_errors=True)
