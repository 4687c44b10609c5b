"""The run directory. This class owns every path in it; docs/run-directory.md is the format."""

import glob
import json
import secrets
import time
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from mltrace.errors import UsageError
from mltrace.record import owner
from mltrace.record.files import PARTIAL_SUFFIX, write_json
from mltrace.record.model import FORMAT_VERSION, Header, Hints, Outcome, Result
from mltrace.record.redact import Redactor

OUTPUTS = "outputs"
MANIFEST = "SHA256SUMS"
# In a command, this stands for the folder of the files that the job writes for mltrace.
OUT = "@OUT@"
NCU_EXPORT = f"{OUT}/report"
ATTENTION_TABLES = ("attention.csv", "attention_true_mixed.csv", "attention_combined.csv")
_HEADER = "mltrace.json"
_RESERVE_BYTES = 16384


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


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
    def all_under(cls, folder: Path) -> list["RunDir"]:
        if (folder / _HEADER).exists():
            return [cls(folder)]
        return [cls(header.parent) for header in sorted(folder.glob(f"*/{_HEADER}"))]

    def points(self) -> list["RunDir"]:
        """Of a sweep's own run: the runs beside it that are the sweep's, in their order."""
        headers = self.path.parent.glob(f"{glob.escape(self.header.id)}.*/{_HEADER}")
        return [RunDir(h.parent) for h in sorted(headers, key=lambda h: (len(str(h)), h))]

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
        fields = self._read(self._header)
        if not isinstance(fields.get("format"), int) or fields["format"] > FORMAT_VERSION:
            raise UsageError(
                f"{self.path} has format {fields.get('format')}, and this mltrace reads up to "
                f"{FORMAT_VERSION}. Upgrade mltrace."
            )
        return Header(**{**fields, "hints": Hints.from_json(fields["hints"])})

    def result(self) -> Result | None:
        if not self._result.exists():
            return None
        fields = self._read(self._result)
        return Result(**{**fields, "outcome": Outcome(fields["outcome"])})

    def redactor(self) -> Redactor:
        """Raises FileNotFoundError once the run is final."""
        return Redactor(json.loads(self._secrets.read_bytes()))

    def remember_secrets(self, values: set[str]) -> None:
        if values:
            write_json(self._secrets, sorted(self.redactor().values | values), mode=0o600)

    def commit(self, result: Result) -> None:
        write_json(self._result, asdict(result))
        self.reserve.unlink(missing_ok=True)
        self.forget_secrets()

    def forget_secrets(self) -> None:
        self._secrets.unlink(missing_ok=True)
        # These hold the points' configs.
        for pickle in self.submitted.glob("*.pkl"):
            pickle.unlink(missing_ok=True)

    @staticmethod
    def _read(path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"{path} is damaged ({error}). Restore it, or move its folder out of {OUTPUTS}/."
            ) from error
