"""The run directory. This class owns every path in it; docs/run-directory.md is the format."""

import glob
import gzip
import json
import secrets
import time
import warnings
import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from filelock import BaseFileLock, FileLock

from mltrace.errors import DamageWarning, UsageError
from mltrace.record import owner
from mltrace.record.files import PARTIAL_SUFFIX, checked, replacing, write_json
from mltrace.record.journal import read_history
from mltrace.record.model import FORMAT_VERSION, Header, Hints, Outcome, Result
from mltrace.record.secrets.redact import Redactor

OUTPUTS = "outputs"
MANIFEST = "SHA256SUMS"
# In a command, this stands for the folder of the files that the job writes for mltrace.
OUT = "@OUT@"
NCU_EXPORT = f"{OUT}/report"
ATTENTION_TABLES = ("attention.csv", "attention_true_mixed.csv", "attention_combined.csv")
_HEADER = "mltrace.json"
_RESERVE_BYTES = 16384
_Parsed = TypeVar("_Parsed")


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def parse_result(content: dict[str, Any]) -> Result:
    return checked(Result(**{**content, "outcome": Outcome(content["outcome"])}))


def _parse_secrets(content: object) -> list[str]:
    if not (isinstance(content, list) and all(isinstance(value, str) for value in content)):
        raise TypeError("it is not a list of strings")
    return content


def _read(path: Path, parse: Callable[[Any], _Parsed], advice: str) -> _Parsed:
    try:
        return parse(json.loads(path.read_bytes()))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise UsageError(f"{path} is damaged ({reason}). {advice}") from error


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


class Artifacts:
    """A folder of what is uploaded. Nothing enters it unredacted."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.client_log = root / "client.log"
        self.results = root / "results"
        # The files that an imported run was made from.
        self.imported = root / "imported"
        self.ncu_report = root / "ncu" / "report.ncu-rep"
        self.ncu_raw = root / "ncu" / "raw.csv"
        self.ncu_details = root / "ncu" / "details.csv"
        self.ncu_metrics = root / "ncu" / "metrics.csv"
        self.ncu_shapes = root / "ncu" / "shapes.txt"
        self.ncu_advice = root / "ncu" / "advice.txt"
        self.attention = root / "attention"
        self.coverage = self.attention / "coverage.json"
        self.command = root / "command.txt"
        self.config = root / "config.yaml"
        self.telemetry = root / "telemetry.parquet"
        self.series = root / "series.csv"
        self.profile = root / "profile.txt"
        self.summary = root / "summary.json"
        self.snapshots = root / "gpu_snapshots.json"
        self.comparison = root / "comparison.txt"
        self.timeline = root / "timeline.json"
        self.report = root / "report.html"
        self.manifest = root / MANIFEST
        self.provenance = root / "provenance" / "provenance.json"
        self.diff = root / "provenance" / "uncommitted.diff.txt"
        self.packages = root / "provenance" / "packages.txt"
        self.topology = root / "provenance" / "topology.txt"
        self.script_copies = root / "provenance" / "script"
        self.untracked = root / "provenance" / "untracked"

    def of_node(self, rank: int) -> "Artifacts":
        return Artifacts(self.root / f"node{rank}")

    def log(self, kind: str) -> Path:
        return self.root / ("server.log" if kind == "serve" else "job.log")

    def files(self) -> dict[str, Path]:
        """Every finished file, by its name in MLflow."""
        return {
            path.relative_to(self.root).as_posix(): path
            for path in sorted(self.root.rglob("*"))
            if path.suffix != PARTIAL_SUFFIX and path.is_file()
        }


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.journal = self.path / "journal.jsonl"
        # Written when the run becomes final. gzip's checksum shows whether the copy is intact.
        self.journal_copy = self.path / "journal.jsonl.gz"
        self.damaged_journal = self.path / "journal.damaged"
        self.raw = self.path / "raw"
        self.log = self.raw / "job.log"
        self.arrivals = self.arrivals_of(self.log)
        self.client_log = self.raw / "client.log"
        self.out = self.raw / "out"
        self.ncu_report = self.out / "report.ncu-rep"
        self.attention_engine = self.out / "engine.json"
        self.gpu_samples = self.raw / "gpu.csv"
        self.host_samples = self.raw / "host.csv"
        self.artifacts = Artifacts(self.path / "artifacts")
        # Stand-ins for the final artifacts, uploaded while the job runs.
        self.preview = Artifacts(self.path / "preview")
        self.cursors = self.path / "sync"
        self.owner = self.path / "owner.json"
        # Of a sweep on a cluster: submitit's scripts and logs.
        self.submitted = self.path / "submitit"
        # In the directory of a node other than 0: the id of the run that has taken it in.
        self.joined = self.path / "joined"
        self.rejected = self.path / "rejected.jsonl"
        self._header = self.path / _HEADER
        self._result = self.path / "result.json"
        self.reserve = self.raw / "reserve"
        self._secrets = self.raw / "secrets.json"

    @classmethod
    def all_under(cls, folder: Path, damaged_too: bool = False) -> list["RunDir"]:
        headers = [folder / _HEADER]
        if not headers[0].exists():
            headers = sorted(folder.glob(f"*/{_HEADER}"))
        runs = [cls(header.parent) for header in headers]
        return runs if damaged_too else readable(runs)

    def points(self, damaged_too: bool = False) -> list["RunDir"]:
        """Of a sweep's own run: the runs beside it that are the sweep's, in their order."""
        try:
            sweep_id = self.header.id
        except (UsageError, OSError):
            sweep_id = self.path.name
        headers = self.path.parent.glob(f"{glob.escape(sweep_id)}.*/{_HEADER}")
        runs = [RunDir(h.parent) for h in sorted(headers, key=lambda h: (len(str(h)), h))]
        return runs if damaged_too else readable(runs)

    @property
    def is_gone(self) -> bool:
        """Whether it was deleted or moved. A late write can make the bare folder again."""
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
        """Make the directory and return its owner's lock, held: while it is, the run is alive."""
        self.raw.mkdir(parents=True)
        lock = self.lock("owner")
        lock.acquire()
        # Given up just before the job's end is recorded, so that a full disk has room for that.
        self.reserve.write_bytes(secrets.token_bytes(_RESERVE_BYTES))
        # Whoever finalizes the run after a crash must know what to hide in its log.
        write_json(self._secrets, sorted(redactor.values), mode=0o600)
        owner.claim(self.owner)
        write_json(self._header, asdict(header))
        return lock

    def reopen(self, redactor: Redactor) -> None:
        """For a sweep's own run, which holds nothing that is not derived from its points."""
        self._result.unlink(missing_ok=True)
        self.journal.unlink(missing_ok=True)
        self.journal_copy.unlink(missing_ok=True)
        write_json(self._secrets, sorted(redactor.values), mode=0o600)
        owner.claim(self.owner)

    @staticmethod
    def arrivals_of(log: Path) -> Path:
        return log.with_name(f"{log.name}.arrivals")

    def make_out(self) -> None:
        for folder in ("perf", "outputs"):
            (self.out / folder).mkdir(parents=True, exist_ok=True)

    def result_files(self) -> list[Path]:
        """What a serving client left. outputs/ is for the server's media, which stay here."""
        patterns = (f"{folder}*.{end}" for folder in ("", "perf/") for end in ("json", "jsonl"))
        return [
            path
            for pattern in patterns
            for path in sorted(self.out.glob(pattern))
            if path.is_file()
        ]

    def samples_of_node(self, rank: int, own: Path) -> Path:
        """Where another node's copy of one of the sample files lies."""
        return self.raw / f"node{rank}.{own.name}"

    def sample_files(self) -> list[Path]:
        return [self.gpu_samples, self.host_samples, *sorted(self.raw.glob("node*.*.csv"))]

    def last_sign_of_life(self) -> float:
        files = (self.journal, self.log, self.gpu_samples, self.host_samples)
        return max([self.header.created, *(p.stat().st_mtime for p in files if p.exists())])

    def lock(self, purpose: str) -> BaseFileLock:
        return FileLock(self.path / f".{purpose}.lock")

    @property
    def working_dir(self) -> Path:
        """Where mltrace was started: the folder that holds outputs/."""
        return self.path.parent.parent

    @cached_property
    def header(self) -> Header:
        advice = f"Restore it, or move its folder out of {OUTPUTS}/."
        return _read(self._header, self._parse_header, advice)

    def _parse_header(self, content: dict[str, Any]) -> Header:
        if content["format"] > FORMAT_VERSION:
            raise UsageError(
                f"{self.path} has format {content['format']}, and this mltrace reads up to "
                f"{FORMAT_VERSION}. Upgrade mltrace."
            )
        return checked(Header(**{**content, "hints": Hints.from_json(content["hints"])}))

    def result(self) -> Result | None:
        advice = "Delete that file, and `mltrace sync` makes it again."
        try:
            return _read(self._result, parse_result, advice)
        except FileNotFoundError:
            return None

    @property
    def remembers_secrets(self) -> bool:
        """True from its creation until it is final."""
        return self._secrets.exists()

    def redactor(self) -> Redactor:
        """Raises FileNotFoundError once the run is final."""
        advice = "Write the job's secret values there as a JSON list, or [] if it had none."
        return Redactor(_read(self._secrets, _parse_secrets, advice))

    def read_journal_copy(self) -> bytes | None:
        """Return None if the copy is missing or damaged."""
        try:
            # An empty file decompresses without an error.
            packed = self.journal_copy.read_bytes()
            return gzip.decompress(packed) if packed else None
        except (OSError, EOFError, zlib.error):
            return None

    def journal_is_damaged(self, result: Result) -> bool:
        """For a final run, whose journal no longer changes."""
        if not self.journal.exists():
            return True
        content, copy = self.journal.read_bytes(), self.read_journal_copy()
        if copy is not None:
            return content != copy
        history = read_history(self.journal)
        is_cut = content[-1:] not in (b"", b"\n")
        lacks_an_end = "wall_s" in result.metrics and not (history.started and history.ended)
        return bool(history.damaged_lines) or is_cut or lacks_an_end

    def remember_secrets(self, values: set[str]) -> None:
        if values:
            write_json(self._secrets, sorted(self.redactor().values | values), mode=0o600)

    def write_result(self, result: Result) -> None:
        write_json(self._result, asdict(result))

    def commit(self, result: Result) -> None:
        with replacing(self.journal_copy) as scratch:
            scratch.write_bytes(gzip.compress(self.journal.read_bytes(), compresslevel=1))
        self.write_result(result)
        self.reserve.unlink(missing_ok=True)
        self.forget_secrets()

    def forget_secrets(self) -> None:
        self._secrets.unlink(missing_ok=True)
        # These hold the points' configs.
        for pickle in self.submitted.glob("*.pkl"):
            pickle.unlink(missing_ok=True)
