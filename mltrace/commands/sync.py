"""`mltrace sync`: close the runs whose mltrace has died, and upload what is not uploaded yet."""

import shlex
from pathlib import Path

from mltrace.errors import UsageError, describe
from mltrace.finalize import nodes, repair
from mltrace.finalize.steps import finalize
from mltrace.record.journal import append_events
from mltrace.record.model import Place
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.report.console import say, show
from mltrace.runner import liveness
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor
from mltrace.tracking.faults import SYNC, SchemaError, StoreError
from mltrace.tracking.store import Store
from mltrace.tracking.sync import Shipment
from mltrace.upload.locate import store_of
from mltrace.upload.uploader import may_write, report_rejected


class _Sync:
    def __init__(self, uri: str | None, again: bool, dead: bool) -> None:
        self._uri = uri
        self._again = again
        self._dead = dead
        self._stores: dict[str, Store] = {}
        # After a failure, each further run would wait for the same time-out.
        self._failures: dict[str, list[StoreError]] = {}
        self._alive: set[Path] = set()
        self.uploaded = 0

    def one(self, run: RunDir) -> None:
        if run.joined.exists() or any(p.path in self._alive for _, p in nodes.peers(run)):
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
            old = Cursor.load(run, uri)
            Cursor(old.store, project_experiment=old.project_experiment).save(run)
        if Cursor.load(run, uri).done:
            return
        try:
            self._ship(run, uri)
        except SchemaError:
            # The user may have followed our advice, and sent the run to another store.
            if self._uri or not any(cursor.done for cursor in Cursor.all_of(run)):
                raise

    def _close(self, run: RunDir) -> None:
        with liveness.abandoned(run, self._dead):
            if run.header.is_sweep and any(p.path in self._alive for p in run.points()):
                raise liveness.AliveError("waiting for its points")
            if repair.restore_result(run):
                say(f"{run.header.id}: result.json was restored from summary.json.")
                return
            if ended := liveness.slurm_ending(run):
                append_events(run.journal, [ended])
            result = finalize(run)
            show(f"{run.header.id}: closed as {result.outcome}")
            if run.damaged_journal.exists():
                for note in result.notes:
                    say(f"{run.header.id}: {note}")

    def _ship(self, run: RunDir, uri: str) -> None:
        failures = self._failures.setdefault(uri, [])
        if len(failures) >= 2:
            raise failures[-1]
        if uri not in self._stores:
            self._stores[uri] = Store(uri)
        with run.lock("sync"):
            note = repair.repair_final_journal(run)
            if note:
                say(f"{run.header.id}: {note}")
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


def _turn(run: RunDir) -> int:
    """Node 0 takes in the other nodes, and a sweep compares its points."""
    try:
        place = Place.of(run.header.tags)
    except (UsageError, OSError, ValueError, LookupError):
        return 0
    return 2 if run.header.is_sweep else 1 if place and place.rank else 0


def _next_step(errors: list[Exception], arguments: list[str]) -> str:
    """Name the command that uploads the rest, with the arguments that this one was given."""
    others = {error.command for error in errors if isinstance(error, StoreError)} - {SYNC}
    command = " ".join([min(others, default=SYNC), *map(shlex.quote, arguments)])
    if others:
        return f"Run `{command}`."
    if all(isinstance(error, StoreError) and error.transient for error in errors):
        return f"Run `{command}` again once that has passed."
    return f"Remove the cause, then run `{command}`."


def sync(folder: Path | None, uri: str | None, again: bool, dead: bool = False) -> int:
    """Returns the exit status."""
    if uri == address.OFFLINE:
        raise UsageError(
            "`mltrace sync` uploads, so it needs a store. Leave out --uri, or name one."
        )
    if folder and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Name a run directory, or a folder of them.")
    arguments = [str(folder)] if folder else []
    arguments += ["--uri", address.public(uri)] if uri else []
    folder = folder or Path(OUTPUTS)
    runs = sorted(RunDir.all_under(folder, damaged_too=True), key=_turn)
    syncing, errors = _Sync(uri and address.configured(uri), again, dead), list[Exception]()
    for run in runs:
        try:
            syncing.one(run)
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
    elif not syncing.uploaded:
        show(f"Nothing to upload: {len(runs)} runs in {folder}. --again would send them anew.")
    return 1 if errors else 0
