"""What a feature adds to comparisons and reports. It lists its `View`s in the table of features."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mltrace import feature_table
from mltrace.comparison.arms import Arm
from mltrace.record.run import Run

if TYPE_CHECKING:
    from mltrace.comparison.compare import Comparison, Entry
    from mltrace.comparison.confounders import Confounder

# The metrics that give the speed of a job's steps, the best first. Each has a twin that includes
# the pauses which recur, and which is compared if those take over this share of any arm's loop.
WITH_PAUSES = {
    "tokens_per_s": "tokens_with_pauses_per_s",
    "samples_per_s": "samples_with_pauses_per_s",
    "step_time_s": "step_time_with_pauses_s",
}
SPEEDS = (*WITH_PAUSES, *WITH_PAUSES.values())
_LONG_PAUSES_SHARE = 0.25
# Each list of sentences, by its heading.
Sections = dict[str, list[str]]
# The metrics of each column, by its title. A cell shows the first of them that its arm has.
Columns = dict[str, list[str]]


class Change(NamedTuple):
    """How one detail of an arm, such as a counter, differs from the baseline's."""

    subject: str
    before: float
    after: float

    @property
    def ratio(self) -> float:
        return self.after / self.before


class Measurement:
    """The compared metric's value in each run. A subclass can derive it from the runs' files."""

    # Whether the values depend on which arms are compared, and so are not among their metrics.
    is_derived = False
    # Why no arm has a value although their runs are ok, if there is a special reason.
    why_empty = ""

    def __init__(self, values: dict[Arm, list[float]]) -> None:
        """`values` has only the arms that have the metric, in their order."""
        self.values = values

    def changes(self, baseline: Arm, arm: Arm) -> list[Change]:
        return [change for view in all_views() for change in view.changes(baseline, arm)]

    def warnings(self) -> Iterable[str]:
        return ()


class Explanation:
    """What a feature knows of how an arm differs from its baseline."""

    # Whether it only lists what else differs. A search leaves that out: its arms are meant to.
    is_guess = False

    def main_cause(self, metric: str | None) -> list[str]:
        """Return the sentences that follow the answer, if the answer names this arm."""
        return []

    def as_json(self) -> dict[str, object]:
        """Return the keys that it adds to the arm in `compare --json`."""
        return {}


class Sameness(StrEnum):
    SAME = "same"
    DIFFERENT = "different"
    UNKNOWN = "unknown"


class Check(NamedTuple):
    """Whether an arm computes what its baseline does, and the sentences that say why."""

    verdict: Sameness
    reason: str

    @classmethod
    def different(cls, reason: str) -> "Check":
        return cls(Sameness.DIFFERENT, reason)

    @classmethod
    def unknown(cls, reason: str) -> "Check":
        return cls(Sameness.UNKNOWN, reason)

    @property
    def is_different(self) -> bool:
        return self.verdict is Sameness.DIFFERENT


class Tradeoff(NamedTuple):
    """A finding about several arms: the name of its rule, and the text for the report."""

    name: str
    text: str
    # The finding in a few words, for when the report has given one of the same rule in full.
    brief: str
    # The arm that it is about, and its figures, each named with its unit.
    arm: str
    figures: Mapping[str, float]


class NotableTag(NamedTuple):
    """A tag that does not split runs into arms, but deserves a warning if arms differ in it."""

    tag: str
    label: str
    # The difference is expected if this config key was swept.
    follows_from: str | None = None


class Table(NamedTuple):
    """A table that follows the arms' own."""

    heading: str
    titles: list[str]
    rows: list[list[str]]
    # The row that the HTML page highlights.
    best: int | None = None
    # The first columns are text, and the others figures.
    text_columns: int = 2


class SideBySide(NamedTuple):
    """Figures with a column for each arm. The HTML page folds them away under their title."""

    title: str
    rows: dict[str, list[str]]
    # Whether each arm has the figures. A terminal shows only the columns of those that do.
    has_figures: list[bool]
    notes: list[str]


class View:
    """Override what the feature needs. Every view sees all arms, also those of other jobs."""

    # Views are asked, and shown, from the lowest rank up. Where only one can answer, the first
    # does. The speed of a job's steps has rank 50, and its wall time 80.
    rank = 40
    # Unless the user names a metric, the first of these that any arm has is compared.
    metrics: tuple[str, ...] = ()
    # The metrics that a table shows as whole numbers.
    counts: tuple[str, ...] = ()
    # The prefixes of the metrics that a profiler measures itself, and so does not distort.
    undistorted: tuple[str, ...] = ()
    # The findings that put a run's figures in doubt. A page shows them first.
    doubts: tuple[str, ...] = ()
    notable_tags: tuple[NotableTag, ...] = ()
    # The module whose list CHARTS has its `report.plots.ChartMaker`s. It is imported only when a
    # page is drawn, as it needs matplotlib.
    charts = ""
    # What a file that `run_of_file` takes is called. It is also the kind of that run.
    file_kind = ""

    def run_of_file(self, path: Path, scratch: Path) -> Run | None:
        """Return a run that stands for a file which the user named. It may write to `scratch`."""
        return None

    def implied_config(self, params: Mapping[str, str]) -> dict[str, str]:
        """Return the values that a job takes by itself for the keys that its params lack."""
        return {}

    def chose_code_of(self, run: Run) -> bool:
        """Return whether the feature chose the run's code, which then differs on purpose."""
        return False

    def own_baseline(self, arms: Sequence[Arm]) -> Arm | None:
        """Return the baseline of a search of the feature's, whose answer alone has the verdicts."""
        return None

    def default_metric(self, arms: Sequence[Arm]) -> str | None:
        known = (k for k in self.metrics if any(a.values(k) or a.is_partial(k) for a in arms))
        return next(known, None)

    def measure(self, arms: Sequence[Arm], metric: str) -> Measurement | None:
        """Measure the arms, if this view derives the metric."""
        return None

    def changes(self, baseline: Arm, arm: Arm) -> Iterable[Change]:
        """Return the details of two arms that go with any metric which is not derived."""
        return ()

    def explain(
        self, baseline: Arm, entry: "Entry", metric: str, min_effect: float
    ) -> Explanation | None:
        return None

    def check(self, baseline: Arm, arm: Arm, arms: Sequence[Arm]) -> Check | None:
        return None

    def tradeoffs(
        self, arms: Sequence[Arm], min_effect: float, confounders: Sequence["Confounder"]
    ) -> Iterable[Tradeoff]:
        return ()

    def warnings(self, arms: Sequence[Arm]) -> Iterable[str]:
        """Return the reasons why comparing these arms may mislead."""
        return ()

    def headline(self, run: Run) -> str | None:
        """Return a sentence that follows the outcome, in a report that compares nothing."""
        return None

    def columns(self, arms: Sequence[Arm]) -> Columns | None:
        """Return the columns of the arms' table, if the arms are of this view's kind."""
        return None

    def remarks(self, arms: Sequence[Arm]) -> Iterable[str]:
        """Return the lines under that table, which say how to read it."""
        return ()

    def side_by_side(self, arms: Sequence[Arm]) -> Iterable[SideBySide]:
        return ()

    def tables(self, arms: Sequence[Arm]) -> Iterable[Table]:
        return ()

    def sections(self, comparison: "Comparison") -> Sections:
        return {}

    def findings(self, comparison: "Comparison") -> dict[str, list[str]]:
        """Return lines that close the list of findings, in place of the runs' own of that name."""
        return {}

    def details(self, run: Run) -> str:
        """Return what `mltrace show` prints of one run, after its metrics."""
        return ""

    def has_charts(self, run: Run) -> bool:
        """Return whether a run has data for the view's charts, even if it has no series."""
        return False


def without_pauses(metric: str) -> str:
    return next((plain for plain, twin in WITH_PAUSES.items() if twin == metric), metric)


def has_long_pauses(arm: Arm) -> bool:
    whole_s = arm.metrics.get("step_time_with_pauses_s", 0)
    return arm.metrics.get("step_time_s", whole_s) < (1 - _LONG_PAUSES_SHARE) * whole_s


class _Steps(View):
    rank = 50
    metrics = tuple(WITH_PAUSES)

    def default_metric(self, arms: Sequence[Arm]) -> str | None:
        timed = [arm for arm in arms if arm.values("step_time_s")]

        def all_have(metric: str | None) -> bool:
            return bool(metric) and all(arm.values(metric or "") for arm in timed)

        metric = super().default_metric(arms)
        if metric == "tokens_per_s" and not all_have(metric) and all_have("samples_per_s"):
            metric = "samples_per_s"
        twin = WITH_PAUSES.get(metric or "")
        return twin if any(map(has_long_pauses, timed)) and all_have(twin) else metric


class _WallTime(View):
    rank = 80
    metrics = ("wall_s",)


@functools.cache
def all_views() -> list[View]:
    views = [*feature_table.parts("views"), _Steps(), _WallTime()]
    return sorted(views, key=lambda view: view.rank)
