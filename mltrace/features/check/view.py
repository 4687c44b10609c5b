"""Give each arm of a comparison its check."""

from collections.abc import Sequence

from mltrace.comparison.arms import Arm
from mltrace.comparison.view import Check, View
from mltrace.features.check import checks


class _Checks(View):
    def check(self, baseline: Arm, arm: Arm, arms: Sequence[Arm]) -> Check | None:
        # Within a sweep, an arm without the key was meant to go unchecked, as a tuning's trial is.
        sweep = arm.runs[0].sweep
        asked = arm.runs if sweep and sweep == baseline.runs[0].sweep else baseline.runs + arm.runs
        if not any(run.params.get("check") == "true" for run in asked):
            return None
        return checks.check(baseline.runs, arm.runs, (each.runs[0] for each in arms))


VIEWS = [_Checks()]
