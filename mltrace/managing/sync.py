"""Close the runs whose mltrace has died, and upload what is not uploaded yet."""

import functools
import shlex
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mltrace.console import say, show
from mltrace.errors import UsageError, describe
from mltrace.finalize import repair
from mltrace.finding import names
from mltrace.process.supervised import helper_command, helper_environment
from mltrace.record import annotations
from mltrace.record.files import make_ignored_folder
from mltrace.record.journal import append_events
from mltrace.record.model import Place
from mltrace.record.peers import peers
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.runner import liveness
from mltrace.sweep import summaries
from mltrace.tracking import address, notes
from mltrace.tracking.backlog import Backlog
from mltrace.tracking.cursor import Cursor, store_of
from mltrace.tracking.faults import SYNC, SchemaError, StoreError
from mltrace.tracking.store import Store
from mltrace.tracking.sync import Shipment
from mltrace.upload.uploader import may_write, report_rejected

# After this many transient failures in a row, a store is not tried again. Each further run would
# only wait for the same time-out.
_MAX_FAILURES = 2
# A run with this many bytes of samples takes longer to finalize than a process takes to start.
_LONG_RUN_BYTES = 16 << 20


class _Syncer:
    """Closes and uploads runs one by one. The first arguments are the command's flags."""

    def __init__(self, uri: str | None, again: bool, dead: bool, backlog: Backlog) -> None:
        self._backlog = backlog
        self._uri = address.configured(uri) if uri else None
        self._again = again
        self._dead = dead
        self._open_store = functools.cache(Store)
        # The transient failures of each store since its last success.
        self._failures: dict[str, list[StoreError]] = {}
        # The runs that were found to be still running.
        self._alive: set[Path] = set()
        self.uploaded = 0

    def sync_run(self, run: RunDir) -> None:
        with suppress(OSError):
            make_ignored_folder(run.path)
        # Skip a node that was merged into the run of node 0, or whose job runs on another node.
        if run.joined.exists() or any(peer.path in self._alive for _, peer in peers(run)):
            return
        if run.result() is None:
            try:
                self._close(run)
            except liveness.AliveError as error:
                show(f"{run.header.id}: {error}; left alone")
                self._alive.add(run.path)
                return
        run.forget_secrets()
        uri = store_of(run, self._uri)
        if not (self._uri or may_write(uri)):
            raise UsageError("a compute node writes no SQLite store; sync on the login node")
        if self._again:
            # Forget the progress, but keep the run in the experiment that `mlflow run` chose.
            old = Cursor.load(run, uri)
            Cursor(old.store, project_experiment=old.project_experiment).save(run)
        cursor = Cursor.load(run, uri)
        if cursor.done:
            if cursor.run_id and annotations.read(run).unsent(cursor.store):
                self._send_annotations(run, uri, cursor.run_id)
            return
        try:
            self._ship(run, uri)
        except SchemaError:
            # This is no error if the user has followed its advice, and sent the run elsewhere.
            if self._uri or not any(cursor.done for cursor in Cursor.all_of(run)):
                raise

    def _close(self, run: RunDir) -> None:
        """Finalize a run that has no result. Raises AliveError if it is still running."""
        # This imports NumPy and Arrow, which uploading does not need.
        from mltrace.finalize.steps import finalize

        with liveness.abandoned(run, self._dead):
            if run.header.is_sweep and any(p.path in self._alive for p in run.points()):
                raise liveness.AliveError("waiting for its points")
            if repair.restore_result(run):
                say(f"{run.header.id}: result.json was restored from summary.json.")
                return
            ended = liveness.slurm_ending(run)
            if ended:
                append_events(run.journal, [ended])
            self._upload_while_finalizing(run)
            result = finalize(run)
            if run.header.is_sweep:
                summaries.write(run)
            show(f"{run.header.id}: closed as {result.outcome}")
            if run.damaged_journal.exists():
                for note in result.notes:
                    say(f"{run.header.id}: {note}")

    def _upload_while_finalizing(self, run: RunDir) -> None:
        """Finalize a long run in another process, and upload its series as they are derived.

        This only saves time. If either part fails, the usual steps repeat it and report the error.
        """
        size = sum(path.stat().st_size for path in run.sample_files() if path.exists())
        if size < _LONG_RUN_BYTES or self._again:
            return
        uri = store_of(run, self._uri)
        if not may_write(uri):
            return
        repair.repair_open_journal(run)
        command = [*helper_command("finalize.steps"), str(run.path)]
        with (
            subprocess.Popen(
                command, env=helper_environment(), stderr=subprocess.DEVNULL
            ) as process,
            suppress(StoreError),
            self._using(uri) as store,
        ):
            while process.poll() is None:
                with run.lock("sync"):
                    Shipment(run, store, on_progress=lambda: None).ship_series()
                time.sleep(0.5)

    @contextmanager
    def _using(self, uri: str) -> Iterator[Store]:
        """Yield the store for one upload, unless it has failed too often."""
        failures = self._failures.setdefault(uri, [])
        if len(failures) >= _MAX_FAILURES:
            raise failures[-1]
        try:
            yield self._open_store(uri)
        except StoreError as error:
            if error.transient:
                failures.append(error)
            raise
        failures.clear()

    def _send_annotations(self, run: RunDir, uri: str, run_id: str) -> None:
        with self._using(uri) as store:
            if notes.send(run, store, run_id):
                self.uploaded += 1
                show(f"{run.header.id}: its notes and exclusion were sent to {store.name}")

    def _ship(self, run: RunDir, uri: str) -> None:
        with self._using(uri) as store, run.lock("sync"):
            note = repair.repair_final_journal(run)
            if note:
                say(f"{run.header.id}: {note}")
            shipment = Shipment(run, store, on_progress=lambda: None, backlog=self._backlog)
            shipment.ship()
        self.uploaded += 1
        show(f"{run.header.id}: uploaded to {address.public(uri)}")
        report_rejected(run, shipment.cursor)


def _order(run: RunDir) -> int:
    """Return the key by which runs are sorted before they are synced.

    Node 0 comes before the other nodes of its job, because it merges them into its own run. A
    sweep comes last, because it compares its points.
    """
    try:
        place = Place.of(run.header.tags)
    except (UsageError, OSError, ValueError, LookupError):
        # The header is damaged. That is reported when the run is synced.
        return 0
    if run.header.is_sweep:
        return 2
    return 1 if place and place.rank else 0


def _next_step(errors: list[Exception], arguments: list[str]) -> str:
    """Return advice that names the command which uploads the rest, with the user's `arguments`."""
    special_commands = {error.command for error in errors if isinstance(error, StoreError)} - {SYNC}
    command = " ".join([min(special_commands, default=SYNC), *map(shlex.quote, arguments)])
    if special_commands:
        return f"Run `{command}`."
    if all(isinstance(error, StoreError) and error.transient for error in errors):
        return f"Run `{command}` again once the problem is over."
    return f"Remove the cause, then run `{command}`."


def sync(
    folder: str | Path | None, uri: str | None, again: bool = False, dead: bool = False
) -> int:
    """Sync the runs in a folder, and return the exit status: 1 if any of them failed."""
    if uri == address.OFFLINE:
        raise UsageError(
            "`mltrace sync` uploads, so it needs a store. Leave out --uri, or name one."
        )
    arguments = [str(folder)] if folder else []
    arguments += ["--uri", address.public(uri)] if uri else []
    runs = names.local_folders(str(folder)) if folder else RunDir.all_under(Path(OUTPUTS), True)
    runs.sort(key=_order)
    folder = folder or OUTPUTS
    backlog = Backlog(run.path.name for run in runs if not (again or run.cursors.exists()))
    syncer = _Syncer(uri, again, dead, backlog)
    errors: list[Exception] = []
    for run in runs:
        try:
            syncer.sync_run(run)
        # Whatever is wrong with one run, the others must still be uploaded.
        except Exception as error:
            reason = str(error) if isinstance(error, StoreError) else describe(error)
            if errors and str(errors[-1]) == str(error):
                reason = "the same reason"
            say(f"Cannot sync {run.path.name}: {reason}.")
            errors.append(error)
    if errors:
        count = f"{len(errors)} of {len(runs)} runs in {folder} were not synced"
        say(f"{count}. {_next_step(errors, arguments)}")
    elif not syncer.uploaded:
        show(f"Nothing to upload: {len(runs)} runs in {folder}. --again would upload them again.")
    return 1 if errors else 0
