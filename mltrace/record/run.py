"""A run as comparisons and reports see it, whether it lies in a folder or in a store."""

import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from mltrace.errors import DamageWarning
from mltrace.record import manifest, tag_names
from mltrace.record.journal import Event, Points, Tags, parse_event, read_events
from mltrace.record.model import Result
from mltrace.record.rundir import ATTENTION_TABLES, Artifacts, RunDir

# The outcome of a run that has none yet.
UNFINISHED = "no result"
# Where each artifact lies, relative to a run's.
NAMES = Artifacts(Path())
_NO_FIGURES = re.compile(r"system/|by_line/|attention/.*/us_by_")
# These are read to compare, draw and resume runs, all of which can do without them.
_CHECKED = {
    *(NAMES.summary, NAMES.timeline, NAMES.telemetry, NAMES.provenance, NAMES.packages),
    *(NAMES.attention / name for name in ATTENTION_TABLES),
}
ArtifactSource = Callable[[Path], Path | None]


def figures(latest: Mapping[str, float]) -> dict[str, float]:
    """Of each metric's latest value. That stands for a series only if it is by training step."""
    return {k: v for k, v in latest.items() if math.isfinite(v) and not _NO_FIGURES.match(k)}


def unless_damaged(source: ArtifactSource, run_id: str, seal: str | None) -> ArtifactSource:
    """Treat an artifact that no longer has its recorded hash as missing, and warn of it."""

    def artifact(name: Path) -> Path | None:
        path = source(name)
        hashes = source(NAMES.manifest) if path and seal and name in _CHECKED else None
        if not (path and hashes and manifest.digest(hashes) == seal):
            return path
        if manifest.listed_in(hashes).get(name.as_posix()) == manifest.digest(path):
            return path
        text = f"{name} of {run_id} is damaged, and is left out. See `mltrace verify`."
        warnings.warn(text, DamageWarning, stacklevel=2)
        return None

    return artifact


def _trusted_events(folder: RunDir, result: Result | None) -> Iterable[Event | None]:
    events = (event for event, _ in read_events(folder.journal))
    # A result without a seal is still being finalized.
    if result is None or tag_names.MANIFEST_SHA256 not in result.tags:
        return events
    if folder.is_gone or not folder.journal_is_damaged(result):
        return events
    copy = folder.read_journal_copy()
    if copy is not None:
        return map(parse_event, copy.splitlines())
    text = (
        f"{folder.journal} is damaged, so the last values of its series are left out. "
        f"`mltrace sync --again {folder.path}` derives them again."
    )
    warnings.warn(text, DamageWarning, stacklevel=3)
    return (event for event in events if not isinstance(event, Points))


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
    artifact: ArtifactSource

    @property
    def cause(self) -> str | None:
        return self.tags.get(tag_names.CAUSE)

    @property
    def findings(self) -> dict[str, str]:
        return {
            key.removeprefix(tag_names.FINDING_PREFIX): text
            for key, text in sorted(self.tags.items())
            if key.startswith(tag_names.FINDING_PREFIX)
        }

    @classmethod
    def of(cls, folder: RunDir, result: Result | None) -> "Run":
        header, tags = folder.header, dict(folder.header.tags)
        latest: dict[str, float] = {}
        for event in _trusted_events(folder, result):
            if isinstance(event, Tags):
                tags |= event.tags
            elif isinstance(event, Points) and not event.offsets:
                latest |= {point.key: point.value for point in event.points}
        if result:
            tags |= result.tags | ({tag_names.CAUSE: result.cause} if result.cause else {})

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
            unless_damaged(artifact, header.id, tags.get(tag_names.MANIFEST_SHA256)),
        )
