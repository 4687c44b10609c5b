"""`resume=true`: find the sweep to continue, and propose only the points that it still lacks."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from mltrace.analysis.comparison.arms import without_replaced
from mltrace.errors import UsageError
from mltrace.probes import inputs, provenance
from mltrace.record import owner, tag_names
from mltrace.record.model import Outcome
from mltrace.record.run import NAMES, Run
from mltrace.record.rundir import RunDir
from mltrace.report.console import say
from mltrace.runner import liveness
from mltrace.sweep.points import Point, PointGroup, points_in
from mltrace.sweep.runs import RunRegistry
from mltrace.sweep.session import Grid

# These outcomes follow from the config and the code, so another run would end the same way. The
# machine may have caused any other.
_REPEATABLE = (Outcome.OK, Outcome.OOM, Outcome.DIVERGED)


def _changed_input(facts: provenance.Provenance) -> str | None:
    """Return the name of an input that has changed since the run, if there is one."""
    cwd = Path(facts["cwd"])
    now = inputs.fingerprints(list(facts["inputs"]), cwd, math.inf)
    for name, fingerprint in facts["inputs"].items():
        # A folder that the run wrote to is where the sweep keeps its checkpoints or caches.
        is_work_folder = name in facts.get("written", ()) and (cwd / name).is_dir()
        if now.get(name) != fingerprint and not is_work_folder:
            return name
    return None


class ResumedGrid(Grid):
    """A grid without the points for which an earlier sweep already has a valid result."""

    def __init__(self, groups: list[PointGroup], chosen: RunDir | None = None) -> None:
        """`chosen` is the sweep to continue. Without it, the best match is searched for."""
        super().__init__(groups, is_sweep=True)
        self._chosen = chosen
        self._points = {point.identity: point for point in points_in(groups)}
        self._reported_changes: set[str] = set()
        self._code_hashes: dict[object, str | None] = {}

    def start(self, runs: RunRegistry) -> None:
        """Take the earlier sweep over, and close the runs that it left open."""
        if self.first.plan.place:
            raise UsageError("Nodes cannot agree on what to resume. Use hydra/launcher=slurm.")
        sweep = self._find_sweep(runs.outputs)
        if sweep is None:
            super().start(runs)
            return
        try:
            runs.sweep_lock.enter_context(liveness.abandoned(sweep))
            for run in sweep.points():
                if run.result() is None:
                    with liveness.abandoned(run):
                        runs.finalize(run, liveness.slurm_ending(run))
        except liveness.AliveError as error:
            raise UsageError(
                f"Sweep {sweep.header.id} is {error}. Wait for it, or drop resume=true."
            ) from None
        self._groups = self._remaining(sweep, "Resuming")
        runs.reopen_sweep(sweep, self.first)

    def preview(self, outputs: Path) -> list[PointGroup]:
        """Return the groups that would run, and change nothing. This is for a dry run."""
        sweep = self._find_sweep(outputs)
        if sweep is None:
            return self._groups
        unfinished = sum(run.result() is None for run in sweep.points())
        if unfinished:
            say(f"{unfinished} of the sweep's runs have no result yet, and count as not done.")
        return self._remaining(sweep, "This would resume")

    def _find_sweep(self, outputs: Path) -> RunDir | None:
        """Return the sweep that has the most of these points. Of several, return the latest."""
        if self._chosen:
            if not self._count_points(self._chosen):
                raise UsageError(
                    f"Sweep {self._chosen.header.id} has none of these points with this code. "
                    "Repeat its own command, or drop resume."
                )
            return self._chosen
        # The folders of a sweep's points have a suffix, such as .000.
        sweeps = [run for run in RunDir.all_under(outputs) if run.header.sweep]
        counts = {run: self._count_points(run) for run in sweeps if not run.path.suffix}
        if not any(counts.values()):
            say(f"No sweep in {outputs}/ has these points with this code, so a new one begins.")
            return None
        return max(counts, key=lambda sweep: (counts[sweep], sweep.header.created))

    def _count_points(self, sweep: RunDir) -> int:
        """Return how many of these points the sweep has run, or has submitted to Slurm."""
        identities = {run.tags[tag_names.POINT] for run in self._matching_runs(sweep)}
        if not sweep.result():
            identities.update(owner.read(sweep.owner).points.values())
        return len(identities & self._points.keys())

    def _code_hash(self, point: Point) -> str | None:
        """Return the hash that the point's code has now."""
        key = (point.plan.code_dir, point.plan.script, point.plan.sources)
        if key not in self._code_hashes:
            # Without an interpreter the packages are not listed, which saves time.
            subject = replace(point.plan.subject, python=None)
            with provenance.trial_record(subject, point.redactor) as (tags, _):
                self._code_hashes[key] = tags.get(tag_names.CODE_SHA256)
        return self._code_hashes[key]

    def _matching_runs(self, sweep: RunDir) -> list[Run]:
        """Return the sweep's runs that have one of these configs and today's code."""
        matching = []
        for folder in sweep.points():
            point = self._points.get(folder.header.tags.get(tag_names.POINT, ""))
            if point:
                run = Run.of(folder, folder.result())
                code_hash = run.tags.get(tag_names.CODE_SHA256)
                never_started = code_hash is None and run.outcome not in _REPEATABLE
                if never_started or code_hash == self._code_hash(point):
                    matching.append(run)
        return matching

    def _is_valid(self, run: Run, point: Point) -> bool:
        """Return whether the run's result can be kept.

        It cannot if an input has changed since. A changed environment only causes a warning.
        """
        if run.is_excluded or run.outcome not in (*_REPEATABLE, *point.plan.allow):
            return False
        path = run.artifact(NAMES.provenance)
        if not path:
            return False
        facts = provenance.parse(path.read_bytes())
        if changed := _changed_input(facts):
            say(f"{run.name} runs again, as {changed} has changed.")
            return False
        # The variables that a compute node will have are not known here.
        if not point.draft.launcher:
            for change in provenance.environment_changes(facts["env"], point.plan.subject.env):
                if change not in self._reported_changes:
                    self._reported_changes.add(change)
                    say(f"Warning: since {run.name} ran, {change}.")
        return True

    def _remaining(self, sweep: RunDir, action: str) -> list[PointGroup]:
        """Return the groups that the sweep lacks, and say how many points are skipped."""
        runs = self._matching_runs(sweep)
        # All three are by the point's identity.
        names = {run.tags[tag_names.POINT]: run.name for run in runs}
        valid_runs: Counter[str] = Counter()
        invalid_ids = defaultdict(list)
        for run in without_replaced(runs):
            identity = run.tags[tag_names.POINT]
            if self._is_valid(run, self._points[identity]):
                valid_runs[identity] += 1
            else:
                invalid_ids[identity].append(run.id)

        def rerun(point: Point) -> Point:
            """Give the point its earlier name. Its first new run replaces the invalid ones."""
            tags = dict(point.tags)
            if point.identity in invalid_ids:
                tags[tag_names.REPLACES] = ",".join(invalid_ids.pop(point.identity))
            return replace(point, name=names.get(point.identity, point.name), tags=tags)

        remaining = []
        for group in self._groups:
            # Replicas affect each other, so if one lacks a result, all of them run again.
            if any(valid_runs[point.identity] <= 0 for point in group):
                remaining.append([rerun(point) for point in group])
            # A valid run stands for only one of the point's repeats.
            valid_runs.subtract(point.identity for point in group)
        skipped = len(points_in(self._groups)) - len(points_in(remaining))
        say(f"{action} sweep {sweep.header.id}: {skipped} of its points can be skipped.")
        return remaining
