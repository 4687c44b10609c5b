"""Searches choose the points to run. This module has their interface and the simplest, the grid.

A new search is a subclass of Search, which commands/job.py selects. It makes its points with
`Composer.trial` and `plan_drafts`. It works with every runner, as it never starts a job itself.
"""

from collections.abc import Sequence
from dataclasses import replace

from mltrace.analysis.comparison.arms import in_common
from mltrace.record import tag_names
from mltrace.record.model import SWEEP_KIND, Header, Hints
from mltrace.record.rundir import new_id
from mltrace.sweep.points import Point, PointGroup, points_in
from mltrace.sweep.runs import PointResult, RunRegistry


def sweep_header(points: Sequence[Point]) -> Header:
    """Return the header of a new sweep's run, with the params and tags that the points share."""
    first, sweep_id = points[0], new_id()
    # Repeats are the same object, so they are looked at only once.
    headers = [point.header(sweep_id) for point in dict.fromkeys(points)]
    tags = in_common([header.tags for header in headers])
    return replace(
        headers[0],
        id=sweep_id,
        kind=SWEEP_KIND,
        name=f"sweep {sweep_id}",
        params=in_common([header.params for header in headers]),
        tags={k: v for k, v in tags.items() if k not in (tag_names.POINT, *first.plan.tags)},
        hints=Hints(metric=first.hints.metric, min_effect_pct=first.hints.min_effect_pct),
    )


class Search:
    """Chooses the next points from the results so far."""

    # A point that has the settings of the whole sweep, such as its store.
    first: Point

    def start(self, runs: RunRegistry) -> None:
        """Open the sweep's run. This is called once, before `propose`."""
        runs.open_sweep(sweep_header([self.first]), self.first)

    def propose(self, results: Sequence[PointResult]) -> list[PointGroup]:
        """Return the next groups to run, or [] to end the search.

        `results` has all the points that were proposed so far, in that order. The groups of one
        call may run in parallel, and all of them end before the next call.
        """
        raise NotImplementedError

    def conclude(self, interrupted: bool) -> bool:
        """Say what the search found, after the table of results. Return False if it failed."""
        return True


class Grid(Search):
    """Points that are all known in advance. A single job is a grid without a sweep run."""

    def __init__(self, groups: list[PointGroup], is_sweep: bool) -> None:
        self.first = groups[0][0]
        self._groups = groups
        # Of a job on several nodes, only node 0 has a sweep run.
        has_sweep_run = is_sweep and not self.first.plan.node_rank
        # With thousands of points this takes long. It is done here and not in `start`, because
        # here a signal still ends mltrace at once.
        self._header = sweep_header(points_in(groups)) if has_sweep_run else None

    def start(self, runs: RunRegistry) -> None:
        if self._header:
            runs.open_sweep(self._header, self.first)

    def propose(self, results: Sequence[PointResult]) -> list[PointGroup]:
        return [] if results else self._groups
