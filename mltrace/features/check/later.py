"""Compare what no gradient of the first steps shows: schedules, averages and the next epoch."""

import math
from collections.abc import Iterator

from mltrace.features.check import distances
from mltrace.features.check.recording import Recording
from mltrace.features.check.settings import shown

# A run that is only a step longer changes its schedule by less than this share.
_SAME_SHARE = 0.05


def _differ(a: float | None, b: float | None) -> bool:
    """A value that is missing or 0 is no evidence."""
    return bool(a and b and math.isfinite(a) and not math.isclose(a, b, rel_tol=_SAME_SHARE))


def differences(base: Recording, arm: Recording) -> Iterator[str]:
    a, b = base.later, arm.later
    if a.momentums and b.momentums and a.momentums != b.momentums:
        momentums = f"{shown(b.momentums)} in place of {shown(a.momentums)}"
        yield f"From step 1 on, its running statistics have the momentum {momentums}."
    if a.steps_in_first_epoch and b.steps_in_first_epoch and a.stays_in_eval != b.stays_in_eval:
        whose = "its" if b.stays_in_eval else "the baseline's"
        yield f"From epoch 2 on, only {whose} model trains in eval mode."
    skips = [[distances.overflowed(step, each) for step in each.steps] for each in (base, arm)]
    if skips[0] != skips[1]:
        return
    if _differ(a.average_moved, b.average_moved):
        pace = b.average_moved / a.average_moved
        yield f"From step 1 on, its average of the weights moves at {pace:.3g} times the pace."
    if a.steps_in_first_epoch == b.steps_in_first_epoch and _differ(a.next_rate, b.next_rate):
        yield f"In epoch 2, the update uses lr {b.next_rate:g} in place of {a.next_rate:g}."
    unit = "steps" if a.schedule_is_per_step else "epochs"
    for n, (theirs, own) in enumerate(zip(a.schedule or (), b.schedule or (), strict=False)):
        if a.schedule_is_per_step == b.schedule_is_per_step and _differ(theirs, own):
            when = f"from {2**n:,} to {2 ** (n + 1):,} {unit} later"
            yield f"Its schedule differs: {when}, lr averages {own:.3g} in place of {theirs:.3g}."


def doubts(base: Recording, arm: Recording) -> Iterator[str]:
    """Yield what only one arm is seen to do. The other may do the same by hand."""
    a, b = base.later, arm.later
    if a.schedule is None or b.schedule is None:
        return
    kinds = {(bool(each.schedule), each.schedule_is_per_step) for each in (a, b)}
    if (a.schedule or b.schedule) and len(kinds) > 1:
        yield "The steps agree, but only one has a scheduler that changes the learning rate later."
    if bool(a.average_moved) != bool(b.average_moved):
        yield "The steps agree, but only one is seen to keep an average of the weights."
