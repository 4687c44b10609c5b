"""Tag a run with its check against the first run of its sweep, for MLflow's table."""

from mltrace.analysis.part import Part
from mltrace.features.check import checks, verdict
from mltrace.features.check.recording import Recording
from mltrace.finalize.collector import STEPPED, Collector
from mltrace.finalize.evidence import Evidence
from mltrace.record import tag_names


def _collect(evidence: Evidence) -> Part:
    run = evidence.run
    if run.artifacts.check.exists() and any(
        p.has_optimizer and p.steps for p in evidence.processes
    ):
        recording = checks.read(run.artifacts.check)
        if recording.steps and not recording.parameters:
            problem = "its pass saw only what the job does before it trains"
            Recording(problem=problem).write(run.artifacts.check)
    if run.header.params.get("check") != "true" or not run.header.sweep:
        return Part()
    points = run.sweep_or_self.points()
    identity = run.header.tags[tag_names.POINT]
    repeats = (point for point in points if point.header.tags[tag_names.POINT] == identity)
    first, own = (
        points[0],
        next((point for point in repeats if point.artifacts.check.exists()), None),
    )
    # In a parallel sweep, the baseline's passes may not have ended.
    if own is None or own is first or not first.artifacts.check.exists():
        return Part()
    found = verdict.judge(checks.read(first.artifacts.check), checks.read(own.artifacts.check))
    reason = evidence.redactor.text(found.reason)
    return Part(tags={tag_names.CHECK: found.verdict.value, tag_names.CHECK_REASON: reason})


COLLECTORS = [Collector("checking what the job computes", _collect, kinds=STEPPED)]
