"""Why an arm has no value of the metric that is being compared."""

import json
import re

from mltrace.analysis.comparison.arms import Arm
from mltrace.record.model import Outcome
from mltrace.record.run import NAMES, Run

_STEP_TIME = "step_time_s"
# These are measured over the steady phase, so they are missing whenever the step time is.
_NEEDS_STEP_TIME = re.compile(r"^(samples|tokens)_per_s$|per_sample$|steady|^warmup_s$")


def _notes(run: Run) -> list[str]:
    path = run.artifact(NAMES.summary)
    try:
        return [str(note) for note in json.loads(path.read_bytes())["notes"]] if path else []
    except (OSError, ValueError, KeyError, TypeError):
        # A damaged summary costs only this explanation, and not the comparison.
        return []


def in_short(arm: Arm, metric: str) -> str:
    """Return a clause that follows the arm's name, such as "ended as oom"."""
    if not arm.good:
        finished = arm.outcome in list(Outcome)
        return f"ended as {arm.outcome}" if finished else "has no result yet"
    if metric in arm.metrics and not arm.values(metric):
        return f"has a {metric} of 0 or less"
    return f"has no {metric}"


def evidence(arm: Arm, metric: str) -> str:
    """Return the cause of the arm's failure, or its note on the metric. It may have neither."""
    if not arm.good:
        failed = next((run for run in arm.runs if run.cause), None)
        return f"Its outcome is {failed.outcome}: {failed.cause}" if failed else ""
    run = arm.good[0]
    if metric in arm.metrics:
        return ""
    lacks_step_time = _STEP_TIME not in run.metrics and _NEEDS_STEP_TIME.search(metric)
    subject = _STEP_TIME if lacks_step_time else metric
    return " ".join(note for note in _notes(run) if subject in note)


def explanation(arm: Arm, metric: str) -> str:
    """Return all that is known, in whole sentences."""
    return f"{arm.name} {in_short(arm, metric)}. {evidence(arm, metric)}".strip()
