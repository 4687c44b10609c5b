"""The provenance that a plan would have if it ran now."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mltrace.probes import provenance
from mltrace.record import clock
from mltrace.record.model import Header
from mltrace.record.rundir import Artifacts, RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.runner.plan import Plan


@contextmanager
def surveyed(plan: Plan, redactor: Redactor) -> Iterator[tuple[dict[str, str], Artifacts]]:
    """Its tags, and its artifacts, which last until the block ends."""
    with tempfile.TemporaryDirectory(prefix="mltrace-") as scratch:
        run = RunDir(Path(scratch))
        run.create(Header("", plan.kind, "", clock.now(), "", None), redactor).release()
        yield provenance.record(plan.subject, run), run.artifacts
