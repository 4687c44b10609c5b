"""A search chooses the points of a sweep. The simplest is the grid.

It is written as a plain loop, in a generator: `results = yield groups` has the groups run, and
gives one result for each of their points, in order. The groups of one `yield` may run in parallel.
A search never starts a job itself, so it works with every runner, and it can be resumed.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import asdict, replace
from typing import TypeVar

from mltrace.comparison.arms import in_common
from mltrace.config.compose import Composer
from mltrace.record import tag_names
from mltrace.record.model import SWEEP_KIND, Answer, Header, Hints
from mltrace.record.rundir import new_id
from mltrace.sweep.points import Point, PointGroup, points_in
from mltrace.sweep.runs import PointResult, RunRegistry

_T = TypeVar("_T")
# A search, or a part of one that is called with `yield from`.
Steps = Generator[list[PointGroup], list[PointResult], _T]
RunGroups = Callable[[list[PointGroup]], list[PointResult]]


class InterruptedSearchError(Exception):
    """A `yield` raises this if the sweep ends early. The search may catch it to give an answer."""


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
        hints=Hints(**asdict(first.config.compare)),
    )


class Search:
    """Runs a grid of points. Every other search is a subclass with its own `steps`."""

    # Whether resume=true can continue it. It must then decide only by the results that it gets.
    can_resume = True

    def __init__(self, groups: list[PointGroup], is_sweep: bool = True) -> None:
        # The groups that it begins with. They are checked before it starts, a dry run shows them,
        # and resume=true finds the earlier sweep by them.
        self.groups = groups
        # A point that has the settings of the whole sweep, such as its store.
        self.first = groups[0][0]
        # A single job has no sweep run. Of a job on several nodes, only node 0 has one.
        has_sweep_run = is_sweep and not self.first.plan.node_rank
        # With thousands of points this takes long. It is done here and not in `start`, because
        # here a signal still ends mltrace at once.
        self.header = sweep_header(points_in(groups)) if has_sweep_run else None

    def start(self, runs: RunRegistry) -> None:
        """Open the sweep's run, unless an earlier one is resumed."""
        if self.header:
            runs.open_sweep(self.header, self.first)

    def steps(self) -> Steps[Answer | None]:
        """Return what was found, or None if a comparison of the runs says it all."""
        yield self.groups
        return None

    def accepts(self, result: PointResult) -> bool:
        """Return whether the sweep may still succeed after a point has ended like this."""
        return result.acceptable


# Takes the groups of a command line, and returns None unless their config asks for its search.
SearchFactory = Callable[[Composer, list[PointGroup]], Search | None]


def drive(steps: Steps[_T], run: RunGroups) -> _T | None:
    """Take a search to its end, and return its answer. `run` may raise InterruptedSearchError."""
    try:
        groups = next(steps)
        while True:
            try:
                results = run(groups)
            except InterruptedSearchError as error:
                groups = steps.throw(error)
            else:
                groups = steps.send(results)
    except StopIteration as end:
        answer: _T = end.value
        return answer
    except InterruptedSearchError:
        return None
