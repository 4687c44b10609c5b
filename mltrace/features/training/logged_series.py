"""Collect the series that a script sent to its own loggers, such as TensorBoard."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, count

from mltrace.analysis.part import Part
from mltrace.analysis.series import StepSeries
from mltrace.finalize.evidence import Evidence
from mltrace.formats.logs.job_log import MAX_SERIES
from mltrace.formats.logs.observations import CSV_COLUMNS, Readings
from mltrace.formats.observer_files import read_scalars
from mltrace.record.files import replacing
from mltrace.record.journal import MetricPoint

_MAX_NAME_LENGTH = 200
# MLflow stores a step in 64 bits.
_MAX_STEP = 2**63 - 1


def _key(name: str, taken: Collection[str]) -> str:
    """Return a new key that MLflow accepts, with as much of the script's own name as possible."""
    parts = re.sub(r"[^\w\-. /]", "_", name[:_MAX_NAME_LENGTH]).split("/")
    # MLflow refuses a key that would mean something else as a path.
    key = "/".join(["logged", *(part if part.strip(".") else "_" for part in parts)])
    candidates = chain([key], (f"{key}_{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _readings(evidence: Evidence, notes: list[str]) -> Iterator[Readings]:
    """Yield each logged series once: from its lowest rank, and there from its first library."""
    files = []
    for path in evidence.run.observer.glob("*.jsonl"):
        first = next(read_scalars(path), None)
        if first:
            files.append((first.rank, first.time, path))
    # For each name: its key, and the rank and the library that it is taken from.
    keys: dict[str, str] = {}
    origins: dict[str, tuple[int, str]] = {}
    for rank, _, path in sorted(files):
        for scalars in read_scalars(path):
            for name, value in scalars.values.items():
                if name not in keys and len(keys) == MAX_SERIES:
                    notes[:] = [f"The job logged over {MAX_SERIES} series; later ones are lost."]
                    continue
                if name not in keys:
                    keys[name] = _key(evidence.redactor.text(name), set(keys.values()))
                    origins[name] = rank, scalars.source
                if origins[name] == (rank, scalars.source) and abs(scalars.step) < _MAX_STEP:
                    yield Readings({keys[name]: value}, scalars.step, scalars.time)


def collect(evidence: Evidence) -> Part:
    """Collect what the script sent to its own loggers. The artifact gets every value."""
    notes: list[str] = []
    readings = _readings(evidence, notes)
    first = next(readings, None)
    if first is None:
        return Part()
    series = StepSeries(evidence.history, first.time or 0)
    points: list[MetricPoint] = []
    with (
        replacing(evidence.artifacts.logged) as scratch,
        scratch.open("w", newline="", encoding="utf-8") as file,
    ):
        rows = csv.writer(file)
        rows.writerow(CSV_COLUMNS)
        for reading in chain([first], readings):
            rows.writerows(reading.rows())
            points += series.points([reading])
    # A step may have several values, but one that was logged again adds nothing.
    distinct = {(p.key, p.step, repr(p.value)): p for p in chain(points, series.close())}
    return Part(notes=notes, points=list(distinct.values()))
