"""The run directory and its paths. docs/metrics.md describes the files.

A run is "final" once it has a result. From then on its journal and artifacts no longer change.
"""

import fcntl
import glob
import gzip
import re
import secrets
import time
import warnings
import zlib
from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from mltrace.errors import DamageWarning, UsageError
from mltrace.record import owner, stored_result
from mltrace.record.artifacts import Artifacts
from mltrace.record.files import checked, make_ignored_folder, read_json, replacing, write_json
from mltrace.record.journal import read_history
from mltrace.record.model import FORMAT_VERSION, Header, Result
from mltrace.record.secrets.redact import Redactor

OUTPUTS = "outputs"
# The folder of the default store, and of the artifacts of a SQLite store beside it.
STORE_FOLDER = ".mltrace"
# In a command, this stands for the folder of the files that the job writes for mltrace.
OUT = "@OUT@"
NCU_EXPORT = f"{OUT}/report"
# With profiler.top, this stands for the kernels that the first pass finds.
TOP_KERNELS = "@TOP@"
ATTENTION_TABLES = ("attention.csv", "attention_true_mixed.csv", "attention_combined.csv")
HEADER = "mltrace.json"
RESULT = "result.json"
ANNOTATIONS = "annotations.json"
JOINED = "joined"
_RESERVE_BYTES = 16384
_AFTER_THE_SECOND = re.compile(r"(?<=^\d{8}-\d{6})-.*")


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def _parse_secrets(content: object) -> list[str]:
    if not (isinstance(content, list) and all(isinstance(value, str) for value in content)):
        raise TypeError("it is not a list of strings")
    return content


def readable(runs: Iterable["RunDir"]) -> list["RunDir"]:
    """Return the runs whose header and result can be read. Each other run draws a warning."""
    kept = []
    for run in runs:
        problem = run.damage()
        if problem:
            warnings.warn(f"{run.path.name} is left out: {problem}", DamageWarning, stacklevel=2)
        else:
            kept.append(run)
    return kept


def in_order(runs: Iterable["RunDir"]) -> list["RunDir"]:
    """Sort the runs whose ids have the same second by their start, and leave the others in place.

    The random ends of the ids would otherwise decide. A sweep's points stay together.
    """
    runs = list(runs)
    starts: dict[str, float] = {}
    for run in runs:
        starts.setdefault(run.header.sweep or run.header.id, run.header.created)
    ordered = []
    for _, tied in groupby(runs, key=lambda run: _AFTER_THE_SECOND.sub("", run.path.name)):
        ordered += sorted(tied, key=lambda run: starts[run.header.sweep or run.header.id])
    return ordered


class RunDir:
    """The paths in one run directory, and the reading and writing of its header and result."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.journal = self.path / "journal.jsonl"
        # Written when the run becomes final. gzip's checksum shows whether the copy is intact.
        self.journal_copy = self.path / "journal.jsonl.gz"
        self.damaged_journal = self.path / "journal.damaged"
        # The evidence as it was recorded. It may hold secrets, and is not uploaded.
        self.raw = self.path / "raw"
        self.log = self.raw / "job.log"
        self.arrivals = self.arrivals_of(self.log)
        self.client_log = self.raw / "client.log"
        self.out = self.raw / "out"
        self.ncu_report = self.out / "report.ncu-rep"
        self.attention_engine = self.out / "engine.json"
        self.gpu_samples = self.raw / "gpu.csv"
        self.host_samples = self.raw / "host.csv"
        self.host_memory = self.raw / "host_memory.json"
        # The observer's records, in one file for each of the job's processes.
        self.observer = self.raw / "observer"
        # With `until`: the step after which the observer holds the training, and an empty file
        # that says that the job has got its signal.
        self.stop_request = self.observer / "stop"
        self.stop_signalled = self.raw / "signalled"
        # With `until`: a byte for each time that the job has changed a file.
        self.file_changes = self.observer / "changes"
        # An empty file, if the job may have failed because the observer is in PYTHONPATH.
        self.path_was_set = self.observer / "path_was_set"
        # An empty file, if the command has something that can keep the observer out.
        self.may_be_isolated = self.observer / "may_be_isolated"
        # For a search: the user's files that its running trials have changed. For a trial: the
        # programs that come first in its PATH.
        self.originals = self.raw / "originals"
        self.shims = self.raw / "shims"
        # What the trials or a check's passes wrote in place of the user's files.
        self.written = self.raw / "written"
        # With check=true: the logs of the run's passes. A sweep notes here which arms have had one.
        self.check = self.raw / "check"
        # The traces that the observer or a server recorded with torch.profiler.
        self.traces = self.raw / "traces"
        # Requests for snapshots of where the job's processes are, and the snapshots.
        self.stacks = self.raw / "stacks"
        # In a job of several nodes: the Unix time of this node's last progress.
        self.last_progress = self.stacks / "last_progress"
        # With profiler.top: the files of the first pass, and the kernels that it chose.
        self.first_pass = self.raw / "first_pass"
        self.top_kernels = self.first_pass / "top.json"
        # The output folder and the log of the client's second run, in which a server is profiled.
        self.profiled_client = self.raw / "profiled_client"
        # One file for each store, which says how much has been uploaded to it.
        self.cursors = self.path / "sync"
        self.owner = self.path / "owner.json"
        # For a sweep on a cluster: submitit's scripts and logs.
        self.submitted = self.path / "submitit"
        # On a node other than node 0: the id of the run that this one was merged into.
        self.joined = self.path / JOINED
        # The notes and the exclusion that people have added.
        self.annotations = self.path / ANNOTATIONS
        # For a sweep: the results of its points.
        self.point_summaries = self.path / "points.json"
        # For a resumed sweep: the ids of the runs that were deleted or excluded when it went on.
        self.left_out = self.raw / "left_out.json"
        # For a search: its Answer.
        self.search_answer = self.raw / "search.json"
        # The records that MLflow refused.
        self.rejected = self.path / "rejected.jsonl"
        # Filler that is deleted just before the job's end is recorded, to make room on a full disk.
        self.reserve = self.raw / "reserve"
        self._header = self.path / HEADER
        self._result = self.path / RESULT
        self._secrets = self.raw / "secrets.json"

    @cached_property
    def artifacts(self) -> Artifacts:
        return Artifacts(self.path / "artifacts")

    @cached_property
    def preview(self) -> Artifacts:
        """Stand-ins for the final artifacts, uploaded while the job runs."""
        return Artifacts(self.path / "preview")

    @cached_property
    def withheld(self) -> Artifacts:
        """The uncommitted changes that are not uploaded, named as artifacts and unmasked."""
        return Artifacts(self.raw / "withheld")

    @classmethod
    def all_under(cls, folder: Path, damaged_too: bool = False) -> list["RunDir"]:
        """Return the folder itself if it is a run directory, or else the runs directly in it."""
        headers = [folder / HEADER]
        if not headers[0].exists():
            headers = sorted(folder.glob(f"*/{HEADER}"))
        runs = [cls(header.parent) for header in headers]
        return runs if damaged_too else readable(runs)

    @property
    def sweep_or_self(self) -> "RunDir":
        """Return the directory of the run's sweep, or its own if it is in none."""
        return RunDir(self.path.parent / (self.header.sweep or self.path.name))

    def points(self, damaged_too: bool = False) -> list["RunDir"]:
        """Return the runs of the sweep that this run represents, in their order.

        They are beside this directory, and are named SWEEP_ID.NUMBER.
        """
        try:
            sweep_id = self.header.id
        except (UsageError, OSError):
            sweep_id = self.path.name
        headers = self.path.parent.glob(f"{glob.escape(sweep_id)}.*/{HEADER}")
        # Sorting by length first puts number 10 after number 9.
        runs = [RunDir(h.parent) for h in sorted(headers, key=lambda h: (len(str(h)), h))]
        return runs if damaged_too else readable(runs)

    @property
    def is_gone(self) -> bool:
        """Return whether the directory was deleted or moved.

        This looks for the header, because a late write can create the folder itself again.
        """
        return not self._header.exists()

    def damage(self) -> str | None:
        """Return why its header or result cannot be read, or None if both can."""
        try:
            _ = self.header, self.result()
        except UsageError as error:
            return str(error)
        except OSError as error:
            return f"{error.filename} cannot be read ({error.strerror})."
        return None

    def create(self, header: Header, redactor: Redactor) -> BaseFileLock:
        """Create the directory, and return its owner's lock, already acquired.

        The run counts as alive for as long as that lock is held.
        """
        make_ignored_folder(self.path)
        self.raw.mkdir()
        lock = self.lock("owner")
        lock.acquire()
        self.reserve.write_bytes(secrets.token_bytes(_RESERVE_BYTES))
        # Whoever finalizes the run after a crash must know what to hide in its log.
        write_json(self._secrets, sorted(redactor.values), mode=0o600)
        owner.claim(self.owner)
        write_json(self._header, asdict(header))
        return lock

    def reopen(self, redactor: Redactor) -> None:
        """Make the run of a sweep unfinished again, so that the sweep can be resumed.

        Nothing is lost, because all that it holds is derived from the sweep's points.
        """
        self._result.unlink(missing_ok=True)
        self.journal.unlink(missing_ok=True)
        self.journal_copy.unlink(missing_ok=True)
        self.search_answer.unlink(missing_ok=True)
        write_json(self._secrets, sorted(redactor.values), mode=0o600)
        owner.claim(self.owner)

    @staticmethod
    def arrivals_of(log: Path) -> Path:
        return log.with_name(f"{log.name}.arrivals")

    def make_out(self) -> None:
        """Create the folder that @OUT@ stands for, with the subfolders that serve jobs use."""
        for folder in ("perf", "outputs"):
            (self.out / folder).mkdir(parents=True, exist_ok=True)

    def result_files(self) -> list[Path]:
        """Return the result files that a serving client wrote.

        The subfolder outputs/ is not searched. It holds the server's media, which are not uploaded.
        """
        patterns = ("*.json", "*.jsonl", "perf/*.json", "perf/*.jsonl")
        paths = [path for pattern in patterns for path in sorted(self.out.glob(pattern))]
        return [path for path in paths if path.is_file()]

    def samples_of_node(self, rank: int, own: Path) -> Path:
        """Return the path for another node's counterpart of this node's sample file `own`."""
        return self.raw / f"node{rank}.{own.name}"

    def snapshots(self, name: str) -> list[Path]:
        """Return the snapshots of the job's processes that have this name, one for each node."""
        return sorted(self.stacks.glob(f"{name}.*.json"))

    def sample_files(self) -> list[Path]:
        return [self.gpu_samples, self.host_samples, *sorted(self.raw.glob("node*.*.csv"))]

    def last_sign_of_life(self) -> float:
        """Return the Unix time at which the run last recorded anything."""
        files = [self.journal, self.log, self.gpu_samples, self.host_samples]
        files += self.check.glob("*/raw/observer/*")
        return max([self.header.created, *(p.stat().st_mtime for p in files if p.exists())])

    def lock(self, purpose: str) -> BaseFileLock:
        return FileLock(self.path / f".{purpose}.lock")

    def is_locked(self, purpose: str) -> bool:
        """Return whether a process holds a lock. This needs no permission to write."""
        try:
            with Path(self.lock(purpose).lock_file).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @property
    def working_dir(self) -> Path:
        """Return the folder in which mltrace was started, which holds outputs/."""
        return self.path.parent.parent

    @cached_property
    def header(self) -> Header:
        advice = f"Restore it, or move its folder out of {OUTPUTS}/."
        return read_json(self._header, self._parse_header, advice)

    def _parse_header(self, content: dict[str, Any]) -> Header:
        if content["format"] > FORMAT_VERSION:
            raise UsageError(
                f"{self.path} has format {content['format']}, and this mltrace reads up to "
                f"{FORMAT_VERSION}. Upgrade mltrace."
            )
        return checked(Header.from_json(content))

    def result(self) -> Result | None:
        """Return the result, or None if the run is not final yet."""
        advice = "Delete that file, and `mltrace sync` makes it again."
        try:
            return read_json(self._result, stored_result.parse_result, advice)
        except FileNotFoundError:
            return None

    @property
    def remembers_secrets(self) -> bool:
        """Return whether the job's secret values are on disk, as they are until it is final."""
        return self._secrets.exists()

    def redactor(self) -> Redactor:
        """Return a redactor for the job's secrets. Raises FileNotFoundError if the run is final."""
        advice = "Write the job's secret values there as a JSON list, or [] if it had none."
        return Redactor(read_json(self._secrets, _parse_secrets, advice))

    def read_journal_copy(self) -> bytes | None:
        """Return the content of the journal's copy, or None if that is missing or damaged."""
        try:
            # An empty file decompresses without an error.
            packed = self.journal_copy.read_bytes()
            return gzip.decompress(packed) if packed else None
        except (OSError, EOFError, zlib.error):
            return None

    def journal_is_damaged(self, result: Result) -> bool:
        """Return whether the journal of a final run has changed since the run ended."""
        if not self.journal.exists():
            return True
        content, copy = self.journal.read_bytes(), self.read_journal_copy()
        if copy is not None:
            return content != copy
        # With no copy to compare with, look for signs of damage in the journal itself.
        history = read_history(self.journal)
        is_cut = content[-1:] not in (b"", b"\n")
        # wall_s was computed from these two events, so the journal once had both.
        lacks_events = "wall_s" in result.metrics and not (history.started and history.ended)
        return bool(history.damaged_lines) or is_cut or lacks_events

    def remember_secrets(self, values: set[str]) -> None:
        """Add to the secret values that will be masked in the run's artifacts."""
        if values:
            write_json(self._secrets, sorted(self.redactor().values | values), mode=0o600)

    def write_result(self, result: Result) -> None:
        write_json(self._result, stored_result.as_json(result))

    def commit(self, result: Result) -> None:
        """Make the run final, and delete the files that it needed only until then."""
        with replacing(self.journal_copy) as scratch:
            scratch.write_bytes(gzip.compress(self.journal.read_bytes(), compresslevel=1))
        self.write_result(result)
        self.reserve.unlink(missing_ok=True)
        self.forget_secrets()

    def forget_secrets(self) -> None:
        """Delete the files that list the job's secret values or may contain them."""
        self._secrets.unlink(missing_ok=True)
        # submitit's pickles hold the points' configs.
        for pickle in self.submitted.glob("*.pkl"):
            pickle.unlink(missing_ok=True)
