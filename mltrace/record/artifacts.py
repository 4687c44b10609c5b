"""The paths of a run's artifacts, which are the files that are uploaded to MLflow."""

from pathlib import Path

from mltrace.record.files import PARTIAL_SUFFIX

MANIFEST = "SHA256SUMS"
# The stored name of the log, for the kinds of job where it is not job.log.
_LOG_NAMES = {"serve": "server.log"}


class Artifacts:
    """A folder of files to upload. Secrets are masked in everything that is written to it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.client_log = root / "client.log"
        self.results = root / "results"
        # The figures of each stage of load, and the record of every request in them.
        self.stages = root / "load" / "stages.json"
        self.requests = root / "load" / "requests.jsonl"
        # The files that an imported run was made from.
        self.imported = root / "imported"
        self.ncu_report = root / "ncu" / "report.ncu-rep"
        self.ncu_raw = root / "ncu" / "raw.csv"
        self.ncu_details = root / "ncu" / "details.csv"
        self.ncu_metrics = root / "ncu" / "metrics.csv"
        self.ncu_shapes = root / "ncu" / "shapes.txt"
        self.ncu_advice = root / "ncu" / "advice.txt"
        self.ncu_top = root / "ncu" / "top.csv"
        # The files of torch.profiler, and what one step consists of according to them.
        self.traces = root / "traces"
        self.kernel_table = self.traces / "kernels.csv"
        self.operator_table = self.traces / "operators.csv"
        self.module_table = self.traces / "modules.csv"
        self.shape_table = self.traces / "shapes.csv"
        self.step_profile = self.traces / "step.json"
        self.attention = root / "attention"
        self.coverage = self.attention / "coverage.json"
        # The evidence of why a job hung or died. The report opens with its .txt files.
        self.postmortem = root / "postmortem"
        self.stacks = self.postmortem / "stacks.txt"
        self.stacks_json = self.postmortem / "stacks.json"
        # torch.compile's graph breaks and recompilations, with its whole messages.
        self.compiling = root / "compile.txt"
        # With check=true: sketches of what the job computes in its first steps.
        self.check = root / "check.json"
        self.command = root / "command.txt"
        self.config = root / "config.yaml"
        # The config's values that were written with ${...}, as they were written.
        self.references = root / "references.yaml"
        self.telemetry = root / "telemetry.parquet"
        self.series = root / "series.csv"
        # Every value that the script sent to its own loggers.
        self.logged = root / "logged.csv"
        self.profile = root / "profile.txt"
        self.summary = root / "summary.json"
        self.snapshots = root / "gpu_snapshots.json"
        self.comparison = root / "comparison.txt"
        # The run's overview: a picture of it, second by second.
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
        """Return the subfolder for the artifacts of another node of the same job."""
        return Artifacts(self.root / f"node{rank}")

    def log(self, kind: str) -> Path:
        return self.root / _LOG_NAMES.get(kind, "job.log")

    def files(self) -> dict[str, Path]:
        """Return every completely written file, by its name in MLflow."""
        return {
            path.relative_to(self.root).as_posix(): path
            for path in sorted(self.root.rglob("*"))
            if path.suffix != PARTIAL_SUFFIX and path.is_file()
        }
