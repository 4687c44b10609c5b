"""Spare the upload of many new runs a search for each of them."""

import functools
import os
from collections.abc import Iterable

from mltrace.record import tag_names
from mltrace.record.model import Header
from mltrace.tracking.store import MAX_RUNS_FOUND, Store

# Finding a run costs about as much as searching in vain for this many.
_SEARCHES_PER_RUN_FOUND = 10


class Backlog:
    """Runs that were never uploaded. One search can show that a store lacks all of them."""

    def __init__(self, ids: Iterable[str] = ()) -> None:
        self._ids = set(ids)
        self._search = functools.cache(self._search_once)

    def _search_once(self, store: Store, experiment: str) -> tuple[str, set[str]]:
        experiment_id = store.experiment_id(experiment)
        limit = min(len(self._ids) // _SEARCHES_PER_RUN_FOUND + 1, MAX_RUNS_FOUND)
        pattern = os.path.commonprefix(list(self._ids)) + "%"  # noqa: RUF071
        found = store.runs_tagged([experiment_id], pattern, "LIKE", limit)
        lacking = self._ids - {run.data.tags[tag_names.ID] for run in found}
        return experiment_id, lacking if len(found) < limit else set()

    def take(self, header: Header, store: Store) -> str | None:
        """Return the id of the run's experiment, if that is known to lack the run."""
        if header.id not in self._ids:
            return None
        experiment_id, lacking = self._search(store, header.experiment)
        self._ids.remove(header.id)
        return experiment_id if header.id in lacking else None
