"""Tag a run with its check against its sweep's baseline, for MLflow's table."""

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
    # In a parallel sweep, the baseline's passes may not have ended.
    if not points[0].artifacts.check.exists():
        return Part()
    checked = (point for point in points if point.artifacts.check.exists())
    passes = {point.header.tags[tag_names.POINT]: point.artifacts.check for point in checked}
    # If the first arm has failed, the next stands in.
    baseline = next((path for path in passes.values() if not checks.read(path).problem), None)
    baseline = baseline or points[0].artifacts.check
    own = passes.get(run.header.tags[tag_names.POINT])
    if own is None or own == baseline:
        return Part()
    found = verdict.judge(checks.read(baseline), checks.read(own))
    reason = evidence.redactor.text(found.reason)
    return Part(tags={tag_names.CHECK: found.verdict.value, tag_names.CHECK_REASON: reason})


COLLECTORS = [Collector("checking what the job computes", _collect, kinds=STEPPED)]
