"""Searches choose the points to run. This module has their interface and the simplest, the grid.

A new search is a subclass of Search, which commands/job.py selects. It then works with every
runner, as it never starts a job itself.
"""

from collections.abc import Sequence

from mltrace.sweep.points import Point, PointGroup, distinct_points
from mltrace.sweep.runs import PointResult, RunRegistry


class Search:
    """Chooses the next points from the results so far."""

    # A point that has the settings of the whole sweep, such as its store.
    first: Point
    # Whether resume=true can continue this search after an interruption.
    is_resumable = False

    def start(self, runs: RunRegistry) -> None:
        """Open the sweep's run. This is called once, before `propose`."""
        runs.open_sweep([self.first])

    def propose(self, results: Sequence[PointResult]) -> list[PointGroup]:
        """Return the next groups to run, or [] to end the search.

        `results` has all the points that were proposed so far, in that order. The groups of one
        call may run in parallel, and all of them end before the next call.
        """
        raise NotImplementedError

    def conclude(self, interrupted: bool) -> bool:
        """Say what the search found, after the table of results. Return False if it failed."""
        return True


def _representatives(groups: Sequence[PointGroup]) -> list[Point]:
    """Return a few points whose shared params and tags are those that all the points share."""
    chosen: list[Point] = []
    shared: set[tuple[str, str, str]] = set()
    for point in distinct_points(groups):
        header = point.header(None)
        items = {("param", *item) for item in header.params.items()}
        items |= {("tag", *item) for item in header.tags.items()}
        if not chosen or not shared <= items:
            shared = shared & items if chosen else items
            chosen.append(point)
    return chosen


class Grid(Search):
    """Points that are all known in advance. A single job is a grid without a sweep run."""

    is_resumable = True

    def __init__(self, groups: list[PointGroup], is_sweep: bool) -> None:
        self.first = groups[0][0]
        self._groups = groups
        # Of a job on several nodes, only node 0 has a sweep run.
        self._has_sweep_run = is_sweep and not self.first.plan.node_rank
        # With thousands of points this takes long. It is done here and not in `start`, because
        # here a signal still ends mltrace at once.
        self._representatives = _representatives(groups)

    def start(self, runs: RunRegistry) -> None:
        if self._has_sweep_run:
            runs.open_sweep(self._representatives)

    def propose(self, results: Sequence[PointResult]) -> list[PointGroup]:
        return [] if results else self._groups
