"""`mltrace sync`: close the runs whose mltrace has died, and upload what is not uploaded yet."""

from pathlib import Path

from filelock import Timeout

from mltrace.errors import UsageError
from mltrace.process.supervised import await_abandoned
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.report.console import say, show
from mltrace.runner.faults import describe
from mltrace.runner.finalize import finalize
from mltrace.runner.uploader import report_rejected
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor
from mltrace.tracking.faults import StoreError
from mltrace.tracking.locate import store_of
from mltrace.tracking.store import Store
from mltrace.tracking.sync import Shipment


class _Sync:
    def __init__(self, uri: str | None, again: bool) -> None:
        self._uri = uri
        self._again = again
        self._stores: dict[str, Store] = {}
        # After a failure, each further run would wait for the same time-out.
        self._failures: dict[str, list[StoreError]] = {}
        self.uploaded = 0

    def one(self, run: RunDir) -> None:
        if run.result() is None:
            try:
                with run.lock("owner").acquire(timeout=0):
                    await_abandoned(run)
                    show(f"{run.header.id}: closed as {finalize(run).outcome}")
            except Timeout:
                show(f"{run.header.id}: still running; left alone")
                return
        run.forget_secrets()
        uri = store_of(run, self._uri)
        if self._again:
            Cursor(address.public(uri)).save(run)
        if not Cursor.load(run, uri).done:
            self._ship(run, uri)

    def _ship(self, run: RunDir, uri: str) -> None:
        failures = self._failures.setdefault(uri, [])
        if len(failures) >= 2:
            raise failures[-1]
        if uri not in self._stores:
            self._stores[uri] = Store(uri)
        with run.lock("sync"):
            shipment = Shipment(run, self._stores[uri], lambda: None)
            try:
                shipment.ship()
            except StoreError as error:
                if error.transient:
                    failures.append(error)
                raise
        failures.clear()
        self.uploaded += 1
        show(f"{run.header.id}: uploaded to {address.public(uri)}")
        report_rejected(run, shipment.cursor)


def sync(folder: Path | None, uri: str | None, again: bool) -> int:
    """Returns the exit status."""
    if uri == address.OFFLINE:
        raise UsageError(
            "`mltrace sync` uploads, so it needs a store. Leave out --uri, or name one."
        )
    if folder and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Name a run directory, or a folder of them.")
    folder = folder or Path(OUTPUTS)
    # A sweep's id has no dot. It comes last, as it compares its points.
    runs = sorted(RunDir.all_under(folder), key=lambda run: "." not in run.path.name)
    syncing, failed = _Sync(uri and address.configured(uri), again), 0
    for run in runs:
        try:
            syncing.one(run)
        except (StoreError, UsageError, OSError) as error:
            failed += 1
            reason = describe(error) if isinstance(error, OSError) else str(error).rstrip(".")
            say(f"{run.path.name} is not uploaded: {reason}.")
    if failed:
        say(f"{failed} of {len(runs)} runs are kept in {folder}. Run `mltrace sync` again later.")
    elif not syncing.uploaded:
        show(f"Nothing to upload: {len(runs)} runs in {folder}. --again would send them anew.")
    return 1 if failed else 0
