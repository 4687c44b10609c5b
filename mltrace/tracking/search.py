"""Find runs in a store, and read them. An artifact is downloaded only when it is asked for."""

import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mltrace.errors import UsageError
from mltrace.record import tag_names
from mltrace.record.run import UNFINISHED, Run, run_metrics, unless_damaged
from mltrace.tracking import address
from mltrace.tracking.address import ID_PATTERN
from mltrace.tracking.faults import RejectedError
from mltrace.tracking.store import Store, client_environment, transfer_timeout

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

# How many runs one request asks for.
_PAGE = 1000


def _all_pages(search: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[Any]:
    """Yield every result of one of MLflow's searches, which return them a page at a time."""
    page = search(*arguments, **options)
    yield from page
    while page.token:
        page = search(*arguments, **options, page_token=page.token)
        yield from page


def _is_deleted(stored: "MlflowRun") -> bool:
    return bool(stored.info.lifecycle_stage != "active")


class StoreReader:
    """Reads runs from a store, and downloads their artifacts into the folder `scratch`.

    It is also used in notebooks and by `mltrace reproduce`, which starts jobs. Their environment
    must stay as it is, so each call to the store has its own `client_environment()`.
    """

    @client_environment()
    def __init__(self, uri: str, scratch: Path) -> None:
        database = address.sqlite_path(uri)
        if database and not database.exists():
            raise UsageError(
                f"There is no {database}. Name run directories, or a store with --uri."
            )
        self._store = Store(uri, read_only=True)
        self._scratch = scratch
        self.name = self._store.name
        # What the store last said of each run, by mltrace's id.
        self._found: dict[str, MlflowRun] = {}
        with self._store.session() as client:
            self._experiments = [e.experiment_id for e in _all_pages(client.search_experiments)]

    def matching(self, condition: str) -> list[Run]:
        """Return mltrace's jobs that pass a filter in MLflow's syntax, the oldest first."""
        conditions = filter(None, [condition.strip(), address.JOBS_ONLY])
        try:
            return self._search(" and ".join(conditions))
        except RejectedError as error:
            example = "params.bs = '32' and metrics.samples_per_s > 100"
            raise UsageError(
                f'MLflow cannot use the filter ({error}). Write it as "{example}".'
            ) from error

    def run(self, name: str) -> Run | None:
        """Return the run that has this id, which is mltrace's or MLflow's. It may be deleted."""
        if not ID_PATTERN.fullmatch(name):
            return None
        found = self._search(f"tags.`{tag_names.ID}` = '{name}'", deleted_too=True)
        found = found or self._search(f"attributes.run_id = '{name}'", deleted_too=True)
        return found[0] if found else None

    def points(self, sweep: str) -> list[Run]:
        """Return the jobs of a sweep, with the deleted ones."""
        if not ID_PATTERN.fullmatch(sweep):
            return []
        jobs = f"{address.sweep_filter(sweep)} and {address.JOBS_ONLY}"
        return self._search(jobs, deleted_too=True)

    def newest_first(self, tag: tuple[str, str] | None = None) -> Iterator[Run]:
        """Yield the jobs and the sweeps' own runs. Each page is fetched only when it is reached.

        `tag` only saves time, and the caller must still check it: a filter cannot hold all text.
        """
        condition = f"tags.`{tag_names.KIND}` LIKE '%'"
        if tag and all(map(ID_PATTERN.fullmatch, tag)):
            condition += " and tags.`{}` = '{}'".format(*tag)
        newest = _all_pages(self._page, condition, order_by=["attributes.start_time DESC"])
        return map(self._as_run, newest)

    def mlflow_id(self, run: Run) -> str:
        """Return MLflow's own id of a run that this reader has found."""
        return str(self._found[run.id].info.run_id)

    def is_open(self, run: Run) -> bool:
        """Return whether a run was still running or being uploaded when this reader found it."""
        return bool(self._found[run.id].info.status == "RUNNING")

    def download_all(self, run: Run) -> Path:
        """Download every artifact of a run that this reader has found, and return their folder."""
        folder = tempfile.mkdtemp(dir=self._scratch)
        with client_environment(), self._store.session() as client:
            for entry in client.list_artifacts(self.mlflow_id(run)):
                client.download_artifacts(self.mlflow_id(run), entry.path, folder)
        return Path(folder)

    def forget_downloads(self) -> None:
        """Have artifacts downloaded again, as those of an open run change."""
        for stored in self._found.values():
            shutil.rmtree(self._scratch / stored.info.run_id, ignore_errors=True)

    def _page(self, *arguments: Any, **options: Any) -> Any:
        with client_environment(), self._store.session() as client:
            return client.search_runs(self._experiments, *arguments, **options)

    def _search(self, condition: str, deleted_too: bool = False) -> list[Run]:
        from mlflow.entities import ViewType

        view = ViewType.ALL if deleted_too else ViewType.ACTIVE_ONLY
        options = {"max_results": _PAGE, "order_by": ["attributes.start_time ASC"]}
        found = list(_all_pages(self._page, condition, view, **options))
        # An upload that timed out can leave a deleted twin beside the real run.
        active = {r.data.tags.get(tag_names.ID) for r in found if not _is_deleted(r)}
        found = [
            r for r in found if not (_is_deleted(r) and r.data.tags.get(tag_names.ID) in active)
        ]
        runs = [self._as_run(stored) for stored in found if tag_names.KIND in stored.data.tags]
        return sorted(runs, key=lambda run: (run.created, run.id))

    def _as_run(self, stored: "MlflowRun") -> Run:
        info, tags = stored.info, stored.data.tags
        run_id = tags.get(tag_names.ID, info.run_id)
        self._found[run_id] = stored
        return Run(
            id=run_id,
            name=info.run_name,
            kind=tags[tag_names.KIND],
            sweep=tags.get(tag_names.SWEEP),
            created=info.start_time / 1000,
            outcome=tags.get(tag_names.OUTCOME, UNFINISHED),
            params=stored.data.params,
            tags=tags,
            metrics=run_metrics(stored.data.metrics),
            artifact=unless_damaged(functools.partial(self._artifact, info.run_id), run_id, tags),
            deleted=_is_deleted(stored),
            mlflow_page=address.run_page(self._store.uri, info.experiment_id, info.run_id),
        )

    def _artifact(self, run_id: str, name: Path) -> Path | None:
        """Download an artifact, unless that was done before. Return None if the run lacks it."""
        target = self._scratch / run_id / name
        if target.exists():
            return target
        parent = name.parent.as_posix()
        with client_environment(), self._store.session() as client:
            listed = client.list_artifacts(run_id, None if parent == "." else parent)
            if name.as_posix() not in (entry.path for entry in listed):
                return None
            target.parent.mkdir(parents=True, exist_ok=True)
            # Where MLflow puts the file within this folder depends on the kind of artifact store.
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder, transfer_timeout():
                downloaded = client.download_artifacts(run_id, name.as_posix(), folder)
                return Path(downloaded).rename(target)
