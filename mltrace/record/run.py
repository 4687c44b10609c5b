"""A run as comparisons and reports see it, whether it comes from a run directory or a store."""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mltrace import feature_table
from mltrace.errors import DamageWarning, UsageError
from mltrace.record import annotations, manifest, tag_names
from mltrace.record.artifacts import Artifacts
from mltrace.record.causes import Cause
from mltrace.record.journal import Event, Points, Tags, parse_event, read_events
from mltrace.record.model import SWEEP_KIND, Header, Result
from mltrace.record.rundir import RunDir
from mltrace.record.stored_result import cause_in, cause_tags

# The outcome of a run that has none yet.
UNFINISHED = "no result"
# The path of each artifact relative to a run's artifacts folder, as `Run.artifact` takes it.
NAMES = Artifacts(Path())
# The last value of a series describes the run only if the series is by training step, as the loss
# is. The core's other series are by time, or by line of the log.
_NOT_BY_STEP = re.compile("|".join(["system/", "by_line/", *feature_table.other_series()]))
_DATA_SUFFIXES = (".json", ".csv", ".parquet")
# Takes one of NAMES and returns the local file, or None if the run has no such artifact.
ArtifactSource = Callable[[Path], Path | None]


def run_metrics(latest: Mapping[str, float]) -> dict[str, float]:
    """From the latest value of every metric, keep those that describe the whole run."""
    return {k: v for k, v in latest.items() if math.isfinite(v) and not _NOT_BY_STEP.match(k)}


def _is_checked(name: Path) -> bool:
    """Return whether an artifact is checked against its hash when it is read.

    That goes for the data that serve to compare, draw and resume runs, all of which also works
    without them. The copies of the user's own files are not such data.
    """
    is_copy = name.is_relative_to(NAMES.untracked) or name.is_relative_to(NAMES.script_copies)
    return name == NAMES.packages or (name.suffix in _DATA_SUFFIXES and not is_copy)


def unless_damaged(source: ArtifactSource, run_id: str, tags: Mapping[str, str]) -> ArtifactSource:
    """Wrap a source, so that a damaged artifact draws a warning and counts as missing."""
    manifest_hash = tags.get(tag_names.MANIFEST_SHA256)

    def artifact(name: Path) -> Path | None:
        path = source(name)
        if not (path and manifest_hash and _is_checked(name)):
            return path
        hashes = source(NAMES.manifest)
        if not hashes or manifest.digest(hashes) != manifest_hash:
            # Without an intact manifest there is nothing to check against.
            return path
        if manifest.listed_in(hashes).get(name.as_posix()) == manifest.digest(path):
            return path
        text = f"{name} of {run_id} is damaged, and is left out. See `mltrace verify`."
        warnings.warn(text, DamageWarning, stacklevel=2)
        return None

    return artifact


def _trusted_events(folder: RunDir, result: Result | None) -> Iterable[Event | None]:
    """Return the journal's events. If it is damaged, use its copy, or else leave out its points."""
    events = (event for event, _ in read_events(folder.journal))
    # A result that lacks the manifest's hash is still being finalized.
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


def _added_tags(folder: RunDir) -> dict[str, str]:
    try:
        return {key: value for key, value in annotations.read(folder).tags.items() if value}
    except UsageError as error:
        text = f"The notes and any exclusion of {folder.path.name} are left out: {error}"
        warnings.warn(text, DamageWarning, stacklevel=3)
        return {}


def _file(artifacts: Artifacts, name: Path) -> Path | None:
    return artifacts.root / name if (artifacts.root / name).is_file() else None


def _nothing(_name: Path) -> None:
    return None


@dataclass(frozen=True)
class Run:
    """A read-only view of one run."""

    id: str
    name: str
    kind: str
    sweep: str | None
    created: float
    outcome: str = UNFINISHED
    params: Mapping[str, str] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    # For a run in a store, calling this may download the file.
    artifact: ArtifactSource = _nothing
    # Whether it was deleted in MLflow.
    deleted: bool = False
    # The uncommitted changes that were not uploaded. Only a run directory has them.
    withheld: ArtifactSource = _nothing
    # Its directory, if it was only listed. It then lacks its params, its artifacts and its journal.
    listed_from: str | None = None
    # Where it was read from: its directory, or else its page in MLflow's UI.
    folder: Path | None = None
    mlflow_page: str | None = None

    @property
    def is_sweep(self) -> bool:
        return self.kind == SWEEP_KIND

    def read_json(self, name: Path) -> dict[str, Any]:
        """Return the content of an artifact. A missing or damaged one is empty."""
        path = self.artifact(name)
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(path.read_bytes())) if path else {}
        return {}

    def has_tag(self, key: str, value: str) -> bool:
        """Return whether the run has a tag, here or once it is in a store."""
        of_upload = {tag_names.ID: self.id, tag_names.KIND: self.kind, tag_names.SWEEP: self.sweep}
        return (of_upload | {tag_names.OUTCOME: self.outcome, **self.tags}).get(key) == value

    @property
    def users_tags(self) -> dict[str, str]:
        return {k: v for k, v in self.tags.items() if not k.startswith(tag_names.OWN_PREFIXES)}

    @property
    def is_excluded(self) -> bool:
        return annotations.is_excluded(self.tags)

    @property
    def why_left_out(self) -> str | None:
        """Return why the run does not count in comparisons, or None if it does."""
        if self.deleted:
            return "deleted in MLflow"
        return "excluded with `mltrace exclude`" if self.is_excluded else None

    @property
    def cause(self) -> Cause | None:
        return cause_in(self.tags, self.outcome)

    @property
    def findings(self) -> dict[str, str]:
        """Return the text of each finding about the run, by the finding's name."""
        return {
            key.removeprefix(tag_names.FINDING_PREFIX): text
            for key, text in sorted(self.tags.items())
            if key.startswith(tag_names.FINDING_PREFIX)
        }

    @classmethod
    def of_header(cls, header: Header) -> "Run":
        return cls(header.id, header.name, header.kind, header.sweep, header.created)

    @classmethod
    def of(cls, folder: RunDir, result: Result | None) -> "Run":
        """Read a run directory. `result` is None if the run is not final yet."""
        header = folder.header
        tags = dict(header.tags)
        latest: dict[str, float] = {}
        for event in _trusted_events(folder, result):
            if isinstance(event, Tags):
                tags |= event.tags
            elif isinstance(event, Points) and not event.offsets:
                latest |= {point.key: point.value for point in event.points}
        if result:
            latest |= result.metrics
            tags |= result.tags | cause_tags(result.cause)
        tags |= _added_tags(folder)
        return replace(
            cls.of_header(header),
            outcome=str(result.outcome) if result else UNFINISHED,
            params=header.params,
            tags=tags,
            metrics=run_metrics(latest),
            artifact=unless_damaged(lambda name: _file(folder.artifacts, name), header.id, tags),
            withheld=lambda name: _file(folder.withheld, name),
            folder=folder.path,
        )
