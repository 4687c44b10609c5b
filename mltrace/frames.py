"""Load runs and their data as pandas data frames, for use in notebooks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from mltrace.errors import UsageError
from mltrace.finding.listing import FIELDS, fields_of
from mltrace.finding.selection import selected
from mltrace.record.run import NAMES, UNFINISHED

_Name = str | os.PathLike[str]
_TRACE_IT = "Run it with profiler=timeline."


def load_runs(*runs: _Name, filter: str | None = None, uri: str | None = None) -> pd.DataFrame:
    """Return a row for each run, with its metrics by name, `params.KEY` and `tags.KEY`.

    `runs` are named as on the command line, and `filter` is in MLflow's syntax. With neither, all
    runs in outputs/ and in the store are loaded. Runs that were deleted in MLflow are left out.
    """
    with selected([os.fspath(run) for run in runs], filter, uri) as (groups, _):
        rows = [
            fields_of(run)
            | {"excluded": run.is_excluded}
            | dict(run.metrics)
            | {f"params.{key}": value for key, value in run.params.items()}
            | {f"tags.{key}": value for key, value in run.tags.items()}
            for group in groups
            for run in group
            if not run.deleted
        ]
    frame = pd.DataFrame(rows) if rows else pd.DataFrame(columns=[*FIELDS, "excluded"])
    return frame.assign(created=pd.to_datetime(frame["created"], unit="s", utc=True))


@contextmanager
def _files(
    run: _Name, uri: str | None, names: Sequence[Path], what: str, advice: str = ""
) -> Iterator[list[Path]]:
    """Yield those of the artifacts that one run has, which must be at least one."""
    with selected([os.fspath(run)], None, uri) as ((runs,), _):
        if len(runs) > 1:
            raise UsageError(f"{run} is {len(runs)} runs. Name one, such as {runs[0].id}.")
        paths = [path for name in names if (path := runs[0].artifact(name))]
        if not paths:
            if runs[0].outcome == UNFINISHED:
                advice = "It is not final: let it end, or run `mltrace sync`."
            raise UsageError(f"{run} has no intact {what}. {advice}".strip())
        yield paths


def _read_csv(path: Path, *text_columns: str) -> pd.DataFrame:
    # pandas would take a name such as "0" for a number, and "" or "NA" for a missing value.
    missing = {"value": ["nan"], "time": [""]}
    types = dict.fromkeys(text_columns, str)
    return pd.read_csv(path, dtype=types, keep_default_na=False, na_values=missing)


def load_telemetry(run: _Name, *, uri: str | None = None) -> pd.DataFrame:
    """Return every sample of one run, with a row for each time and device."""
    with _files(run, uri, [NAMES.telemetry], "telemetry") as (path,):
        return pd.read_parquet(path)


def load_series(run: _Name, *, uri: str | None = None) -> pd.DataFrame:
    """Return every value that a job printed or logged, as `key`, `value`, `step` and `time`."""
    advice = "See docs/training.md for what is read from a log."
    with _files(run, uri, [NAMES.series, NAMES.logged], "series", advice) as paths:
        frame = pd.concat([_read_csv(path, "key") for path in paths], ignore_index=True)
    return frame.assign(time=pd.to_datetime(frame["time"], unit="s", utc=True))


def load_operators(run: _Name, *, uri: str | None = None) -> pd.DataFrame:
    """Return a row for each operator of a traced run, with its calls and its time in a step."""
    with _files(run, uri, [NAMES.operator_table], "table of operators", _TRACE_IT) as (path,):
        return _read_csv(path, "operator", "class")


def load_modules(run: _Name, *, uri: str | None = None) -> pd.DataFrame:
    """Return a row for each module of a traced run, with its own forward and backward time."""
    with _files(run, uri, [NAMES.module_table], "table of modules", _TRACE_IT) as (path,):
        return _read_csv(path, "module", "class")
