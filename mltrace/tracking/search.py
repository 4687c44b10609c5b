"""Read runs from a store. An artifact is downloaded only when it is asked for."""

import functools
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from mltrace.errors import UsageError
from mltrace.record import tag_names
from mltrace.record.run import UNFINISHED, Run, run_metrics, unless_damaged
from mltrace.tracking import address
from mltrace.tracking.faults import RejectedError
from mltrace.tracking.store import Store

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

_PAGE = 1000
_JOBS_ONLY = f"tags.`{tag_names.KIND}` != 'sweep'"


class Reader:
    def __init__(self, uri: str, scratch: Path) -> None:
        database = address.sqlite_path(uri)
        if database and not database.exists():
            raise UsageError(
                f"There is no {database}. Name run directories, or a store with --uri."
            )
        self._store, self._scratch = Store(uri, read_only=True), scratch
        self.name = self._store.name
        self._experiments: list[str] = []
        with self._store.session(exclusive=False) as client:
            token = None
            while True:
                page = client.search_experiments(page_token=token)
                self._experiments += [experiment.experiment_id for experiment in page]
                if not (token := page.token):
                    break

    def _artifact(self, run_id: str, name: Path) -> Path | None:
        folder, parent = self._scratch / run_id, name.parent.as_posix()
        if not (folder / name).exists():
            with self._store.session(exclusive=False) as client:
                listed = client.list_artifacts(run_id, None if parent == "." else parent)
                if name.as_posix() not in (entry.path for entry in listed):
                    return None
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                # Where in the folder it lands depends on the kind of artifact store.
                with tempfile.TemporaryDirectory(dir=folder) as landing:
                    landed = client.download_artifacts(run_id, name.as_posix(), landing)
                    Path(landed).rename(folder / name)
        return folder / name

    def _run(self, stored: "MlflowRun") -> Run:
        info, tags = stored.info, stored.data.tags
        run_id = tags.get(tag_names.ID, info.run_id)
        artifact = functools.partial(self._artifact, info.run_id)
        return Run(
            run_id,
            info.run_name,
            tags[tag_names.KIND],
            tags.get(tag_names.SWEEP),
            info.start_time / 1000,
            tags.get(tag_names.OUTCOME, UNFINISHED),
            stored.data.params,
            tags,
            run_metrics(stored.data.metrics),
            unless_damaged(artifact, run_id, tags),
        )

    def _search(self, condition: str) -> list[Run]:
        runs: list[Run] = []
        token, order = None, ["attributes.start_time ASC"]
        while True:
            with self._store.session(exclusive=False) as client:
                page = client.search_runs(
                    self._experiments,
                    condition,
                    max_results=_PAGE,
                    order_by=order,
                    page_token=token,
                )
            runs += [self._run(stored) for stored in page if tag_names.KIND in stored.data.tags]
            if not (token := page.token):
                break
        return sorted(runs, key=lambda run: (run.created, run.id))

    def matching(self, condition: str) -> list[Run]:
        """mltrace's jobs that pass a filter in MLflow's syntax, the oldest first."""
        try:
            return self._search(" and ".join(filter(None, [condition.strip(), _JOBS_ONLY])))
        except RejectedError as error:
            example = "params.bs = '32' and metrics.samples_per_s > 100"
            raise UsageError(
                f'MLflow cannot use the filter ({error}). Write it as "{example}".'
            ) from error

    def named(self, name: str) -> tuple[list[Run], bool]:
        """By mltrace's id or MLflow's; and whether that is a sweep's, which stands for its runs."""
        if not re.fullmatch(r"[\w.\-]+", name):
            return [], False
        found = self._search(f"tags.`{tag_names.ID}` = '{name}'")
        found = found or self._search(f"attributes.run_id = '{name}'")
        if found and found[0].kind != "sweep":
            return found[:1], False
        return self._search(address.sweep_filter(found[0].id if found else name)), True
