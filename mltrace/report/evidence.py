"""What an arm's links lead to: the end of its log, its trace and its tables.

MLflow shows a report in a frame that a link cannot leave. So the page itself holds what it can,
and names each file both by its path and by its address in MLflow.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from mltrace.comparison.arms import Arm
from mltrace.comparison.view import Table, all_views
from mltrace.formats.logs.lines import file_lines
from mltrace.record import manifest
from mltrace.record.run import NAMES, Run
from mltrace.record.rundir import RunDir
from mltrace.report.layout import cell
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor

_TAIL_LINES, _MAX_LINE_LENGTH = 40, 400
_MAX_RUNS = 10


class Link(NamedTuple):
    text: str
    # The path from the report's folder, and the address in MLflow. Either may be unknown.
    path: str | None
    in_mlflow: str | None


class Evidence(NamedTuple):
    # The files of the arm's runs, by "log", "trace", "tables" and "report".
    links: dict[str, list[Link]]
    # The log is that of the first run that is not ok, or else of the first.
    log_of: str
    log: str
    tables: list[Table]


def _kind_of(name: str) -> str | None:
    if name == NAMES.report.name:
        return "report"
    if name.endswith(".ncu-rep") or (name.startswith(f"{NAMES.traces}/") and name.endswith(".gz")):
        return "trace"
    is_copy = Path(name).is_relative_to(NAMES.provenance.parent)
    return None if is_copy else {".log": "log", ".csv": "tables"}.get(Path(name).suffix)


def _files(run: Run, folder: Path) -> Iterator[tuple[str, str | None, str | None]]:
    """Yield the name of each of the run's artifacts, its path from `folder`, and its address."""
    page, names, prefix = run.mlflow_page, [], None
    if run.folder:
        local = RunDir(run.folder)
        names, prefix = list(local.artifacts.files()), os.path.relpath(local.artifacts.root, folder)
        page = next(filter(None, (cursor.page for cursor in Cursor.all_of(local))), None)
    elif listed := run.artifact(NAMES.manifest):
        names = list(manifest.listed_in(listed))
    for name in names:
        path = prefix and quote(os.fsencode(Path(prefix, name)))
        yield name, path, page and address.artifact_link(page, name)


def _figures(runs: Sequence[Run]) -> Iterator[Table]:
    keys = sorted({key for run in runs for key in run.metrics})
    if keys:
        rows = [
            [key, *(cell(run.metrics.get(key)).removesuffix(".00") for run in runs)] for key in keys
        ]
        yield Table("All figures", ["metric", *(run.id for run in runs)], rows, text_columns=1)


def of(arm: Arm, folder: Path, shown: Sequence[Table]) -> Evidence:
    """`folder` is where the report goes, and `shown` are the tables that it has already."""
    logged = next((run for run in arm.runs if run not in arm.good), arm.runs[0])
    runs = [run for n, run in enumerate(arm.runs) if n < _MAX_RUNS or run is logged]
    links: dict[str, list[Link]] = {kind: [] for kind in ("log", "trace", "tables", "report")}
    for run in runs:
        for name, path, in_mlflow in _files(run, folder):
            if kind := _kind_of(name):
                links[kind].append(Link(f"{run.id}/{name}", path, in_mlflow))
    log = logged.artifact(NAMES.log(logged.kind))
    tail = list(file_lines(log, last_bytes=1 << 16))[-_TAIL_LINES:] if log else []
    tables = [table for view in all_views() for table in view.tables([arm]) if table not in shown]
    text = "\n".join(line[:_MAX_LINE_LENGTH] for line in tail)
    return Evidence(links, logged.id, text, [*tables, *_figures(runs)])
