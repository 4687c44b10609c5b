"""`resume=true`: find the sweep to go on with, and the points that it still lacks."""

import json
import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from mltrace.analysis.comparison.arms import current
from mltrace.errors import UsageError
from mltrace.probes import inputs, provenance
from mltrace.record import owner, tag_names
from mltrace.record.model import Outcome
from mltrace.record.run import NAMES, Run
from mltrace.record.rundir import RunDir
from mltrace.report.console import say
from mltrace.runner import liveness
from mltrace.runner.survey import surveyed
from mltrace.sweep.desk import Desk
from mltrace.sweep.points import Point, PointGroup

# These follow from the config and the code. The others may be the machine's doing.
_SETTLED = (Outcome.OK, Outcome.OOM, Outcome.DIVERGED)


class Resumption:
    def __init__(self, groups: list[PointGroup]) -> None:
        self._groups = groups
        self._points = {point.tags[tag_names.POINT]: point for group in groups for point in group}
        self._said: set[str] = set()
        self._code: dict[object, str | None] = {}

    def _code_of(self, point: Point) -> str | None:
        key = (point.plan.code_dir, point.plan.script, point.plan.sources)
        if key not in self._code:
            with surveyed(replace(point.plan, python=None), point.redactor) as (tags, _):
                self._code[key] = tags.get(tag_names.CODE_SHA256)
        return self._code[key]

    def _matching(self, sweep: RunDir) -> list[Run]:
        """Its runs of these points and this code. One that never started has no code."""
        own = (
            run for run in sweep.points() if run.header.tags.get(tag_names.POINT) in self._points
        )
        runs = [Run.of(run, run.result()) for run in own]
        return [
            run
            for run in runs
            if run.tags.get(tag_names.CODE_SHA256)
            == self._code_of(self._points[run.tags[tag_names.POINT]])
            or (tag_names.CODE_SHA256 not in run.tags and run.outcome not in _SETTLED)
        ]

    def _overlap(self, sweep: RunDir) -> int:
        """How many of the points it has, be they only submitted."""
        queued = () if sweep.result() else owner.read(sweep.owner).points.values()
        return len(
            self._points.keys()
            & {*queued, *(r.tags[tag_names.POINT] for r in self._matching(sweep))}
        )

    def find(self, outputs: Path) -> RunDir | None:
        """The sweep that has the most of the points; of those, the latest."""
        sweeps = [r for r in RunDir.all_under(outputs) if not r.path.suffix and r.header.sweep]
        ranks = {sweep: (self._overlap(sweep), sweep.header.created) for sweep in sweeps}
        if (best := max(ranks, key=ranks.__getitem__, default=None)) and ranks[best][0]:
            return best
        say(f"No sweep in {outputs}/ has these points with this code, so a new one begins.")
        return None

    def take_over(self, sweep: RunDir, desk: Desk, owning: ExitStack) -> list[PointGroup]:
        """Close what was left open, and return the groups that have yet to run."""
        try:
            owning.enter_context(liveness.abandoned(sweep))
            for run in sweep.points():
                if run.result() is None:
                    with liveness.abandoned(run):
                        desk.close(run, liveness.slurm_ending(run))
        except liveness.AliveError as error:
            raise UsageError(
                f"Sweep {sweep.header.id} is {error}. Wait for it, or drop resume=true."
            ) from None
        return self._left_of(sweep, "Resuming")

    def preview(self, sweep: RunDir) -> list[PointGroup]:
        """Return the groups that have yet to run, and change nothing."""
        if unfinished := sum(run.result() is None for run in sweep.points()):
            say(f"{unfinished} of the sweep's runs have no result yet, and count as not done.")
        return self._left_of(sweep, "This would resume")

    def _left_of(self, sweep: RunDir, action: str) -> list[PointGroup]:
        left = self._lacking(self._matching(sweep))
        skipped = sum(map(len, self._groups)) - sum(map(len, left))
        say(f"{action} sweep {sweep.header.id}: {skipped} of its points can be skipped.")
        return left

    def _holds(self, run: Run) -> bool:
        """Not if an input has changed since. Another environment only draws a warning."""
        if not (path := run.artifact(NAMES.provenance)):
            return False
        facts, point = json.loads(path.read_bytes()), self._points[run.tags[tag_names.POINT]]
        cwd = Path(facts["cwd"])
        now = inputs.fingerprints(list(facts["inputs"]), cwd, math.inf)
        # A folder that the run wrote to is where the sweep keeps its checkpoints or caches.
        own = {name for name in facts.get("written", ()) if (cwd / name).is_dir()}
        if changed := [
            n for n, old in facts["inputs"].items() if now.get(n) != old and n not in own
        ]:
            say(f"{run.name} runs again, as {changed[0]} has changed.")
            return False
        # A compute node's variables are not known here.
        if not point.draft.launcher:
            for change in provenance.environment_changes(facts["env"], point.plan.subject.env):
                if change not in self._said:
                    self._said.add(change)
                    say(f"Take care: since {run.name} ran, {change}.")
        return True

    def _lacking(self, runs: list[Run]) -> list[PointGroup]:
        results: Counter[str] = Counter()
        failures: dict[str, list[str]] = {}
        names = {run.tags[tag_names.POINT]: run.name for run in runs}
        for run in current(runs):
            key = run.tags[tag_names.POINT]
            if run.outcome in (*_SETTLED, *self._points[key].plan.allow) and self._holds(run):
                results[key] += 1
            else:
                failures.setdefault(key, []).append(run.id)

        def again(point: Point) -> Point:
            key, tags = point.tags[tag_names.POINT], dict(point.tags)
            if key in failures:
                tags[tag_names.REPLACES] = ",".join(failures.pop(key))
            return replace(point, name=names.get(key, point.name), tags=tags)

        left = []
        for group in self._groups:
            keys = [point.tags[tag_names.POINT] for point in group]
            # Replicas bear on each other, so they run again together.
            if not all(results[key] > 0 for key in keys):
                left.append(list(map(again, group)))
            results.subtract(keys)
        return left
