"""`mltrace import`: log an old folder of results as runs."""

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from mltrace.commands.importing import evidence
from mltrace.commands.importing.build import Builder
from mltrace.commands.importing.destination import Destination, Stored
from mltrace.commands.importing.monitor_files import Options, Times
from mltrace.commands.importing.scan import scan
from mltrace.commands.importing.source import ID_PREFIX, Find, Skipped
from mltrace.errors import UsageError, describe
from mltrace.finalize.steps import finalize
from mltrace.formats.text import FormatError
from mltrace.record import tag_names
from mltrace.record.model import Result
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.report.console import say, show
from mltrace.tracking import address

_NAMES_LISTED = 5


class _Import:
    def __init__(self, args: argparse.Namespace, root: Path, options: Options) -> None:
        self._root, self._options, self._outputs = root, options, Path(OUTPUTS).resolve()
        self._experiment, self._chosen = args.experiment, address.configured(args.uri)
        self.store = Destination(self._chosen or address.default(Path.cwd()), args.experiment)
        self.added = self.known = 0
        self.unread_traces = False

    def shown(self, path: Path) -> str:
        inside = path != self._root and path.is_relative_to(self._root)
        return str(path.relative_to(self._root) if inside else path)

    def check_source_stays(self) -> None:
        for written in (self._outputs, address.sqlite_path(self.store.uri)):
            if written and written.resolve().is_relative_to(self._root):
                raise UsageError(
                    f"Importing would write {written} into {self._root}, which must not change. "
                    "Work, and keep the store, outside that folder, or name one of its subfolders."
                )

    def _local(self, run_id: str) -> RunDir | None:
        return next(iter(RunDir.all_under(self._outputs / run_id, damaged_too=True)), None)

    def _local_id(self, end: str) -> str | None:
        return min((path.name for path in self._outputs.glob(f"{ID_PREFIX}*{end}")), default=None)

    def preview(self, find: Find) -> None:
        own, ids = find.ids(self._local_id)
        state = " (already in outputs/)" if all(map(self._local, [own, *ids])) else ""
        names = ", ".join(source.name for source in find.sources)
        show(f"Would import {self._title(find)}: {names}{state}")
        self.added += len(ids)

    def _title(self, find: Find) -> str:
        return (
            f"{self.shown(find.folder if find.is_sweep else find.sources[0].path)} ({find.layout})"
        )

    def _is_due(self, run_id: str, stored: Stored | None) -> bool:
        """Whether the run is new, or the options supply what it lacked."""
        if local := self._local(run_id):
            return self._options.add_to(local.header.tags.get(tag_names.GPU_SAMPLE_TIMES))
        return not (stored and stored.closed) or self._options.add_to(stored.trace_times)

    def _is_outdated(self, own: str, ids: Sequence[str]) -> bool:
        """A kill can come between making a sweep's run and renewing its comparison."""
        sweep, points = self._local(own), filter(None, map(self._local, ids))
        changes = (point.journal.stat().st_mtime for point in points)
        return bool(sweep and max(changes, default=0) > sweep.journal.stat().st_mtime)

    def one(self, find: Find) -> None:
        own, ids = find.ids(lambda end: self._local_id(end) or self.store.id_ending_in(end))
        stored = {run_id: self.store.lookup(run_id) for run_id in dict.fromkeys([*ids, own])}
        due = [run_id for run_id in stored if self._is_due(run_id, stored[run_id])]
        self.known += len(set(ids) - set(due))
        if due or self._is_outdated(own, ids):
            show(f"Importing {self._title(find)}")
            self._build(find, own, stored, due)
        else:
            show(f"Already imported: {self._title(find)}, as {own}")
        runs = list(filter(None, map(self._local, stored)))
        for run in runs:
            finalize(run)
        self.store.upload(runs, stored)

    def _build(
        self, find: Find, own: str, stored: Mapping[str, Stored | None], due: Sequence[str]
    ) -> None:
        store, redactor = self._chosen, evidence.redactor_for(find.files)
        where = (self._outputs, self._experiment, store and address.public(store))
        builder = Builder(find, own, *where, self._options, redactor)
        runs = []
        for source, (run_id, twin) in zip(find.sources, stored.items(), strict=False):
            run = self._local(run_id)
            # The sweep's comparison needs on disk also the runs that only the store has.
            if run is None or run_id in due:
                started = twin.started if twin else run.header.created if run else None
                run = builder.run(source, run_id, started)
            result = finalize(run)
            runs.append(run)
            if run_id in due:
                self._report(run, result)
        if find.is_sweep:
            finalize(sweep := builder.sweep(runs))
            if sweep.artifacts.comparison.exists():
                show(f"\n{sweep.artifacts.comparison.read_text(errors='replace')}")

    def _report(self, run: RunDir, result: Result) -> None:
        self.added += 1
        self.unread_traces |= run.header.tags.get(tag_names.GPU_SAMPLE_TIMES) == Times.UNREAD
        cause = f" ({result.cause})" if result.cause else ""
        show(f"  {run.header.name} -> {OUTPUTS}/{run.header.id}: {result.outcome}{cause}")
        for note in result.notes:
            show(f"    {note}")

    def all(self, finds: Sequence[Find], dry_run: bool) -> list[Skipped]:
        """Returns those that could not be read."""
        failed = []
        for find in finds:
            try:
                (self.preview if dry_run else self.one)(find)
            except FormatError as error:
                failed.append(Skipped.of(find.sources[0].path, error))
            except OSError as error:
                if Path(error.filename or "") not in find.files or error.filename2:
                    raise
                failed.append(Skipped.of(find.folder, error))
        return failed

    def list_skipped(self, skipped: Sequence[Skipped]) -> None:
        alike: dict[tuple[Path, str], list[Path]] = {}
        for one in sorted(skipped, key=lambda one: one.path):
            alike.setdefault((one.path.parent, one.reason), []).append(one.path)
        for (_, reason), paths in alike.items():
            more = f" and {len(paths) - _NAMES_LISTED} more" * (len(paths) > _NAMES_LISTED)
            names = ", ".join(map(self.shown, paths[:_NAMES_LISTED]))
            show(f"Skipped {names}{more}: {reason.rstrip('.')}.")


def run(args: argparse.Namespace) -> int:
    """Returns the exit status. An old job's own failure is a result, and no failure of this."""
    root = args.folder.resolve()
    if not (root.is_dir() or root.is_file()) or not os.access(root, os.R_OK):
        raise UsageError(f"Cannot read {args.folder}. Name a folder of results, or one file.")
    options = Options(args.columns, args.interval)
    importing = _Import(args, root, options)
    if not args.dry_run:
        importing.check_source_stays()
    finds, skipped = scan(root, options)
    if args.dry_run or not finds:
        skipped += importing.all(finds, dry_run=True)
    else:
        try:
            with FileLock(Path(OUTPUTS, ".import.lock")):
                skipped += importing.all(finds, dry_run=False)
        except OSError as error:
            raise UsageError(
                f"Cannot write {OUTPUTS}/ ({describe(error)}). Make room or work elsewhere, and "
                "import again."
            ) from error
    importing.list_skipped(skipped)
    if not (importing.added or importing.known):
        raise UsageError(
            f"Nothing in {args.folder} could be imported. `mltrace inspect FILE` says why of one."
        )
    store = importing.store
    if not args.dry_run:
        show(f"Runs imported: {importing.added}. Already there: {importing.known}.")
        if store.left_behind:
            reason = f": {store.problem.rstrip('.')}" if store.problem else ""
            say(f"Not all is uploaded{reason}. It is kept in {OUTPUTS}/: run `mltrace sync`.")
        elif store.uri == address.OFFLINE:
            say(f"Recorded in {OUTPUTS}/ only. To upload, run `mltrace sync`.")
    failed = importing.unread_traces or any(one.is_failure for one in skipped)
    return 1 if failed or store.left_behind else 0
