"""`mltrace reproduce`: prepare the runs, show their drift, run them, and compare the results.

The drift is how code, packages, hardware, inputs and environment differ from the original run's.
"""

import argparse
import csv
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from mltrace.comparison.compare import Comparison, compare
from mltrace.config import arguments, compose
from mltrace.console import say, show, stdout_to_stderr
from mltrace.errors import UsageError
from mltrace.features.reproducing import relocate, untracked
from mltrace.features.reproducing.checkout import RunCheckout
from mltrace.features.reproducing.inputs import without_aliases
from mltrace.features.reproducing.stored import OriginalRun, runs_to_reproduce
from mltrace.finding import names
from mltrace.finding.selection import selected
from mltrace.options import add_store_option
from mltrace.probes import inputs, provenance
from mltrace.probes.output_names import Use
from mltrace.record import tag_names
from mltrace.record.model import Hints, Outcome
from mltrace.record.run import NAMES, Run
from mltrace.record.secrets.redact import MASK
from mltrace.report import forms
from mltrace.sweep.launch import dry_run_text
from mltrace.sweep.mlflow_project import Project
from mltrace.sweep.own_folders import files_to_copy
from mltrace.sweep.points import Point, PointGroup, own_folders_note, plan_configs, points_in
from mltrace.sweep.search import Search
from mltrace.sweep.session import SweepSession
from mltrace.tracking import address
from mltrace.tracking.cursor import store_for_name
from mltrace.wording import listing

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


def _find_drift(original: OriginalRun, point: Point) -> Iterator[str]:
    """Yield a line for each difference between the original and the point, if it started now."""
    with provenance.trial_record(point.plan.subject, point.redactor) as (tags, artifacts):
        now = provenance.parse_moved(artifacts.provenance.read_text())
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


class _Reproduction:
    """Turns stored runs into points, and collects their drift."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.groups: list[PointGroup] = []
        self.drift: list[str] = []
        # Whether a job could change one of the original's outputs, without the user's consent.
        self.may_overwrite = False
        self._args = args
        self._scratch = scratch
        self._checkouts: dict[object, RunCheckout] = {}
        # The identities of the points whose drift is known. Their repeats have the same.
        self._checked: set[str] = set()

    def _checkout(self, original: OriginalRun) -> RunCheckout:
        """Return a checkout of the run's code. Runs of the same code share one."""
        root, run = original.root, original.run
        key = (root, run.tags.get(tag_names.CODE_SHA256, run.id))
        if key not in self._checkouts:
            path = self._scratch / str(len(self._checkouts)) / (root.name or "code")
            self._checkouts[key] = RunCheckout(original, path, self._args.repo)
            untracked.link(self._checkouts[key], self._args.link, root)
        return self._checkouts[key]

    def _store(self, original: OriginalRun) -> str:
        """Return where to record the new run: at --uri, or else where the original is."""
        if not self._args.uri and original.config["tracking"]["uri"] == address.OFFLINE:
            return address.OFFLINE
        return self._args.uri or store_for_name(original.run.id, None)

    def add(self, original: OriginalRun, with_its_sweep: bool) -> None:
        """Add the point for one run. A whole sweep's replicas run together again."""
        settings = self._args.settings
        keys = [setting.partition("=")[0].lstrip("+~") for setting in settings]
        stored = original.config_to_compose(self._store(original), keys)
        draft = compose.restore(original.run.kind, stored, original.profiler, settings)
        config, *other_replicas = draft.resolve().values()
        sets_hydra = any("hydra" in setting[:6] for setting in settings)
        if other_replicas or config.parallel or config.resume or config.is_adaptive or sets_hydra:
            raise UsageError("A reproduction runs here, point by point. Leave that setting out.")
        original.check_nothing_is_stale(keys, asdict(config))
        if "replica" in original.config:
            # It was composed as a lone replica, and now gets its place among the others back.
            place = ("replica", "replicas", "first_gpu") if with_its_sweep else ("replica",)
            config = replace(config, **{key: original.config[key] for key in place})
        checkout = self._checkout(original)
        planner = partial(relocate.plan_in_checkout, original, checkout)
        repeats = plan_configs({draft: {None: config}}, planner)
        point = self._linked_to(original.run, repeats[0][0])
        point = replace(point, references=original.kept_references(keys) | point.references)
        point = self._with_outputs_protected(point, checkout)
        if point.identity not in self._checked:
            self._checked.add(point.identity)
            self.drift += [
                *checkout.drift,
                *checkout.missing_files(),
                *_find_drift(original, point),
            ]
            for key in relocate.missing_secrets(config):
                self.drift.append(f"secret: give {key}=VALUE again")
        if with_its_sweep and original.config.get("replica") and self.groups:
            # A replica other than the first joins the groups that the first one began.
            for group in self.groups[-len(repeats) :]:
                group.append(point)
        else:
            self.groups += [[point] for _ in repeats]

    def _with_outputs_protected(self, point: Point, checkout: RunCheckout) -> Point:
        """Tell the point of the original's outputs. Note as drift those that it cannot avoid."""
        exposed, checkout.exposed = checkout.exposed, {}
        # The job needs a copy of what the original both read and wrote.
        known = {
            path: use
            for path, use in exposed.items()
            if use is Use.OUTPUT or files_to_copy(path) is not None
        }
        point = replace(point, known_outputs=known)
        outputs = point.outputs()
        for path in exposed:
            if point.config.shared_output or not outputs.covers(path):
                self.drift.append(f"output: the job may overwrite {path}; give it another path")
                self.may_overwrite = not point.config.shared_output
        return point

    def _linked_to(self, run: Run, point: Point) -> Point:
        """Tag the point with the original's id, and name it after that run and the new settings."""
        settings = [word for word in point.redactor.tree(self._args.settings) if MASK not in word]
        is_renamed = any(setting.startswith("name=") for setting in settings)
        name = point.name if is_renamed else " ".join([run.name, *settings])
        return replace(point, name=name, tags=point.tags | {tag_names.REPRODUCES: run.id})

    def show_preview(self, first: OriginalRun) -> None:
        """Show which code and inputs will be used, the commands, and the drift."""
        git = first.provenance["git"]
        code = f"commit {git['commit'][:12]}" if git else "no commit"
        if git and (git["dirty"] or git.get("untracked_code")):
            code += " with its uncommitted changes"
        show(f"Code: {code}, in a temporary checkout")
        for checkout in self._checkouts.values():
            if checkout.copies:
                show(f"Copied from {checkout.root}: {listing(checkout.copies)}")
            if checkout.links:
                links = listing(checkout.links)
                show(f"Linked from {checkout.root}: {links}")
        fingerprints = first.provenance.get("inputs", {})
        unchecked = [
            name for name, value in fingerprints.items() if value == inputs.TOO_LARGE_TO_CHECK
        ]
        if unchecked:
            show(f"Too large to check for changes: {listing(unchecked)}")
        show("\n".join(dict.fromkeys(dry_run_text([[p]]) for p in points_in(self.groups))))
        if note := own_folders_note(self.groups):
            show(note)
        lines = "".join(f"\n- {line}" for line in dict.fromkeys(self.drift))
        show(f"Drift:{lines or ' none found'}")
        self.suggest_links()

    def suggest_links(self) -> None:
        sentences = [untracked.advice(each, each.root) for each in self._checkouts.values()]
        for advice in dict.fromkeys(filter(None, sentences)):
            show(advice)


def _losses(run: Run) -> dict[str, str]:
    """Return the training losses by step. They stay text, so that they are compared exactly."""
    path = run.artifact(NAMES.series)
    if not path:
        return {}
    with path.open(newline="") as file:
        rows = csv.DictReader(file)
        return {row["step"]: row["value"] for row in rows if row["key"] == "train/loss"}


def _compare_losses(old: Run, new: Run) -> str | None:
    """Return a sentence on whether the losses agree, or None if the runs share no logged step."""
    before, after = _losses(old), _losses(new)
    steps = [step for step in before if step in after]
    if not steps:
        return None
    unequal = [step for step in steps if before[step] != after[step]]
    if unequal:
        first = unequal[0]
        return (
            f"The losses differ at {len(unequal)} of {len(steps)} steps, from step {first} on: "
            f"it was {before[first]}, and is now {after[first]}."
        )
    if len(steps) < len(before):
        return f"Only {len(steps)} of the {len(before)} losses were logged again; those agree."
    return f"The losses are identical at all {len(steps)} steps that the original logged."


def _compared(old: Sequence[Run], hints: Hints, new: Sequence[Run]) -> tuple[Comparison, list[str]]:
    """Compare the new runs with the originals, and say how their losses agree."""
    by_id = {run.id: run for run in old}
    pairs = [(by_id[run.tags[tag_names.REPRODUCES]], run) for run in new]
    lines = []
    for before, after in pairs:
        if sentence := _compare_losses(before, after):
            lines.append(f"{before.name}: {sentence}" if len(old) > 1 else sentence)
    if len(old) == 1:
        old = [replace(old[0], name="original")]
        new = [replace(run, name="again") for run in new]
    else:
        # Two sweeps are compared arm by arm, and the arms are matched by name.
        new = [replace(after, name=before.name) for before, after in pairs]
    comparison = compare([old, new], hints.min_effect_pct / 100, hints.metric, better=hints.better)
    return comparison, list(dict.fromkeys(lines))


def _comparison_text(old: Sequence[Run], hints: Hints, new: Sequence[Run]) -> str:
    comparison, losses = _compared(old, hints, new)
    return "\n".join([forms.as_text(comparison), *losses])


def _reproduce(
    args: argparse.Namespace, old: list[Run], scratch: Path, project: Project | None
) -> tuple[int, Comparison | None]:
    """Return the exit status, and the comparison with the originals if anything was run."""
    originals = [OriginalRun.load(run) for run in old]
    if len({run.tags.get(tag_names.MASKED_VALUES) for run in old} - {None}) > 1:
        raise UsageError(
            "The runs of this sweep differ in a masked value. Reproduce them one by one, and give "
            "each its value."
        )
    reproduction = _Reproduction(args, scratch)
    for original in originals:
        reproduction.add(original, with_its_sweep=len(old) > 1)
    reproduction.show_preview(originals[0])
    points = points_in(reproduction.groups)
    if args.strict and reproduction.drift:
        say("Nothing was run, as --strict allows no drift. Fix it, or drop --strict.")
        return 1, None
    if args.dry_run or points[0].config.dry_run:
        return 0, None
    commands = [command for point in points for command in point.plan.commands]
    if any(MASK in word for command in commands for word in command.argv):
        raise UsageError("The command holds a masked secret. Give the key that the drift names.")
    if reproduction.may_overwrite:
        raise UsageError(
            "The job may overwrite the output that the drift names. Give it another path, or "
            "allow that with shared_output=true."
        )
    session = SweepSession(Search(reproduction.groups, is_sweep=len(points) > 1), project)
    status = session.run(table=partial(_comparison_text, old, points[0].hints))
    # The job's own output has pushed the first suggestion off the screen.
    if any(result.outcome == Outcome.FAILED for result in session.runs.results):
        reproduction.suggest_links()
    new = session.runs.all_runs()
    return status, _compared(old, points[0].hints, new)[0] if new else None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help=f"a run or a sweep: {names.HELP}")
    add("settings", nargs="*", metavar="KEY=VALUE", help="changes to the stored config")
    add_store_option(parser, default="the run's own store, else MLFLOW_TRACKING_URI or ./mlflow.db")
    add("--repo", metavar="URL", help="git repository (default: original folder, ./, or remote)")
    link = "link this path of the run's original folder into the checkout, e.g. git-ignored data"
    add("--link", action="append", default=[], metavar="PATH", help=link)
    add("--strict", action="store_true", help="run nothing if anything differs from the original")
    add("--dry-run", action="store_true", help="only show the command and what differs")
    add("--json", action="store_true", help="print the comparison as JSON, and all else to stderr")
    add("--keep", action="store_true", help="keep the temporary checkout and the job's files in it")


def run(args: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    arguments.check_settings(args.settings, "Name one run or sweep, then settings.")
    project = Project.find()
    source = None if args.uri == address.OFFLINE else args.uri
    scratch = Path(tempfile.mkdtemp(prefix="mltrace-")).resolve()
    try:
        with selected([args.run], None, source) as ((runs,), _):
            with stdout_to_stderr(args.json):
                status, comparison = _reproduce(args, runs_to_reproduce(runs), scratch, project)
            if args.json and comparison:
                show(forms.as_json(comparison))
            return status
    finally:
        if args.keep:
            say(f"The checkout is kept in {scratch}.")
        else:
            shutil.rmtree(scratch, ignore_errors=True)
