"""List runs, the newest first."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from mltrace.comparison.arms import shorten_hash
from mltrace.errors import UsageError
from mltrace.finding import listing, names
from mltrace.finding.finder import Finder, finding
from mltrace.finding.listing import RUNNING
from mltrace.record import annotations, tag_names
from mltrace.record.run import UNFINISHED, Run
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.report.layout import SPEED_COLUMNS, aligned, cell, local_time
from mltrace.sweep import summaries

_MAX_REMARK = 80


def _with_state(runs: Iterable[Run]) -> Iterator[Run]:
    """Show a run that has no result and no directory here as running."""
    return (replace(run, outcome=RUNNING) if run.outcome == UNFINISHED else run for run in runs)


def _with_summarised_points(runs: list[Run]) -> list[Run]:
    """Add the points of each sweep whose folder was copied without theirs."""
    complete = {run.sweep for run in runs if not run.is_sweep}
    alone = [run.listed_from for run in runs if run.is_sweep and run.id not in complete]
    points = [run for path in alone if path for run in summaries.read(RunDir(Path(path)))]
    return listing.newest_first([*runs, *_with_state(points)])


def _all_runs(
    finder: Finder, name: str | None, tag: tuple[str, str] | None
) -> tuple[Iterable[Run], str]:
    """Return the runs, and the name of the place that has them."""
    if name:
        if finder.uri or not names.is_folder(name):
            raise UsageError(
                f"Cannot list {name}. Give a folder of runs, or --uri, or --sweep NAME."
            )
        folder = RunDir(Path(name))
        if folder.is_gone:
            runs = listing.runs_in(folder.path)
        else:
            # It is one run, or a sweep, whose points lie beside it.
            own = {str(run.path) for run in names.local_folders(name)}
            runs = [run for run in listing.runs_in(folder.path.parent) if run.listed_from in own]
        return _with_summarised_points(runs), str(folder.path)
    if finder.local_runs or not finder.has_store:
        return finder.local_runs, f"{OUTPUTS}/"
    return _with_state(finder.reader.newest_first(tag)), finder.reader.name


def _sweep_id(name: str, finder: Finder) -> str:
    target = finder.resolve(name)
    runs = RunDir.all_under(Path(target)) if names.is_folder(target) else []
    return runs[0].header.sweep or runs[0].header.id if len(runs) == 1 else Path(target).name


def list_runs(
    folder: str | None,
    uri: str | None,
    *,
    sweep: str | None,
    tags: Sequence[str],
    outcomes: Sequence[str],
    whole_sweeps: bool,
    limit: int | None,
) -> tuple[list[Run], str]:
    """Return the runs that pass the filters, and the name of the place that has them.

    `whole_sweeps` lists each sweep's own run in place of its points.
    """
    wanted = [names.parse_tag(text) for text in tags]
    with finding(uri) as finder:
        sweep_id = _sweep_id(sweep, finder) if sweep else None
        runs, place = _all_runs(finder, folder, next(iter(wanted), None))
        matching = (
            run
            for run in runs
            if ((run.is_sweep or not run.sweep) if whole_sweeps else not run.is_sweep)
            and sweep_id in (None, run.sweep or run.id)
            and (not outcomes or run.outcome in outcomes)
            and all(listing.has_tag(run, *tag) for tag in wanted)
        )
        return list(islice(matching, limit or None)), place


def as_json(runs: list[Run]) -> str:
    return "[" + ",\n ".join(json.dumps(listing.as_document(run)) for run in runs) + "]"


def _remark(run: Run) -> str:
    """Return whether the run is excluded, its latest note, and the cause of its failure."""
    excluded = "excluded" if run.is_excluded else None
    cause = run.tags.get(tag_names.CAUSE)
    return _cut("; ".join(filter(None, [excluded, *annotations.notes_in(run.tags)[-1:], cause])))


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_REMARK else f"{text[: _MAX_REMARK - 3]}..."


def as_table(runs: list[Run]) -> str:
    columns = {
        "id": [run.id for run in runs],
        "started": [local_time(run.created) for run in runs],
        "kind": [run.kind for run in runs],
        "name": [run.name for run in runs],
        "outcome": [run.outcome for run in runs],
    }
    described = len(columns)
    for title, key in (SPEED_COLUMNS | {"wall s": "wall_s"}).items():
        values = [run.metrics.get(key) for run in runs]
        texts = [cell(value if isinstance(value, int | float) else None) for value in values]
        if set(texts) != {"-"}:
            columns[title] = texts
    figures = range(described, len(columns))
    optional = {
        "commit": [shorten_hash(listing.commit_of(run) or "") for run in runs],
        "tags": [_cut(" ".join(map("=".join, run.users_tags.items()))) for run in runs],
        "remarks": [_remark(run) for run in runs],
    }
    columns |= {title: texts for title, texts in optional.items() if any(texts)}
    return aligned([list(columns), *zip(*columns.values(), strict=True)], figures)
