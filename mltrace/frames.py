"""Runs and their telemetry as pandas frames, for notebooks."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import pandas as pd

from mltrace.commands.selection import selected
from mltrace.errors import UsageError
from mltrace.record.run import NAMES

_ABOUT = ("id", "name", "kind", "sweep", "created", "outcome", "cause")


@contextmanager
def _as_guest() -> Iterator[None]:
    """Opening a store sets MLflow's environment and silences logging. The process is not ours."""
    environment, silenced = dict(os.environ), logging.root.manager.disable
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        logging.disable(silenced)


def load_runs(
    *runs: str | os.PathLike[str], filter: str | None = None, uri: str | None = None
) -> pd.DataFrame:
    """A row for each run, with its metrics by name and its config as `params.KEY`.

    `runs` are sweep ids, run ids or run directories, and `filter` is in MLflow's syntax. With
    neither, all of mltrace's runs in the store are loaded.
    """
    condition = "" if filter is None and not runs else filter
    with _as_guest(), selected([os.fspath(run) for run in runs], condition, uri) as selections:
        rows = [
            {key: getattr(run, key) for key in _ABOUT}
            | dict(run.metrics)
            | {f"params.{key}": value for key, value in run.params.items()}
            for selection in selections
            for run in selection
        ]
    frame = pd.DataFrame(rows) if rows else pd.DataFrame(columns=_ABOUT)
    return frame.assign(created=pd.to_datetime(frame["created"], unit="s", utc=True))


def load_telemetry(run: str | os.PathLike[str], *, uri: str | None = None) -> pd.DataFrame:
    """Every sample of one run: a row for each time and device."""
    with _as_guest(), selected([os.fspath(run)], None, uri) as (runs,):
        if len(runs) > 1:
            raise UsageError(f"{run} is {len(runs)} runs. Name one, such as {runs[0].id}.")
        path = runs[0].artifact(NAMES.telemetry)
        if path is None:
            raise UsageError(
                f"{run} has no intact telemetry. If it is not final, let it end or run "
                "`mltrace sync`."
            )
        return pd.read_parquet(path)
