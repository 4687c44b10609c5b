"""A run as comparisons and reports see it, whether it lies in a folder or in a store."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from mltrace.record.journal import Points, Tags, read_events
from mltrace.record.model import Result
from mltrace.record.rundir import Artifacts, RunDir

# The outcome of a run that has none yet.
UNFINISHED = "no result"
FINDING_TAG = "mltrace.finding."
# The id of the run that this one reproduces; and those of the runs that it was resumed in place of.
REPRODUCES_TAG, REPLACES_TAG = "mltrace.reproduces", "mltrace.replaces"
# What an import knew of the times in an old GPU trace.
TRACE_TIMES_TAG = "mltrace.trace_times"
# Where each artifact lies, relative to a run's.
NAMES = Artifacts(Path())
_NO_FIGURES = re.compile(r"system/|by_line/|attention/.*/us_by_")


def figures(latest: Mapping[str, float]) -> dict[str, float]:
    """Of each metric's latest value. That stands for a series only if it is by training step."""
    return {k: v for k, v in latest.items() if math.isfinite(v) and not _NO_FIGURES.match(k)}


@dataclass(frozen=True)
class Run:
    id: str
    name: str
    kind: str
    sweep: str | None
    created: float
    outcome: str
    params: Mapping[str, str]
    tags: Mapping[str, str]
    metrics: Mapping[str, float]
    # Gives the file for one of NAMES, or None if the run has none. It may download.
    artifact: Callable[[Path], Path | None]

    @property
    def cause(self) -> str | None:
        return self.tags.get("mltrace.cause")

    @property
    def findings(self) -> dict[str, str]:
        return {
            key.removeprefix(FINDING_TAG): text
            for key, text in sorted(self.tags.items())
            if key.startswith(FINDING_TAG)
        }

    @classmethod
    def of(cls, folder: RunDir, result: Result | None) -> "Run":
        header, tags = folder.header, dict(folder.header.tags)
        latest: dict[str, float] = {}
        for event, _ in read_events(folder.journal):
            if isinstance(event, Tags):
                tags |= event.tags
            elif isinstance(event, Points) and not event.offsets:
                latest |= {point.key: point.value for point in event.points}
        if result:
            tags |= result.tags | ({"mltrace.cause": result.cause} if result.cause else {})

        def artifact(name: Path) -> Path | None:
            return path if (path := folder.artifacts.root / name).is_file() else None

        return cls(
            header.id,
            header.name,
            header.kind,
            header.sweep,
            header.created,
            str(result.outcome) if result else UNFINISHED,
            header.params,
            tags,
            figures(latest | (result.metrics if result else {})),
            artifact,
        )
