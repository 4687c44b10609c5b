"""Decide whether two recordings show the same computation, and say where they first part."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from mltrace.comparison.view import Check, Sameness
from mltrace.features.check import data, distances, later, matching, settings
from mltrace.features.check.distances import FAULT_SIZE, Kind, Measure
from mltrace.features.check.pair import LONE_ERROR, Excess, Pair, percent
from mltrace.features.check.precisions import FP32, PRECISIONS
from mltrace.features.check.recording import Recording

_MIN_STEPS = 2
# A kernel of the job's own may use TF32 unseen, or approximate a function, and err this much.
_APPROXIMATION = 3e-3


def _explained(pair: Pair, excess: Excess) -> Check:
    """Return the verdict on a difference in the numbers, which may follow from an earlier one."""
    base, arm, step = pair.base, pair.arm, excess.step
    found = None if excess.is_of_update else data.difference(base, arm, step)
    if found and not base.parameters and data.may_be_fed_back(base, arm, step):
        earlier = pair.series(Measure(Kind.GRADIENT))[:step]
        if max(earlier, default=0) > distances.tolerance(excess.measure, {}, FP32):
            return Check.unknown(
                f"The outputs agree until step {step}. Then the inputs differ, as they do if "
                "rounding changes a generated token."
            )
    if found:
        return found
    theirs, own = ([each.draws for each in one.steps[: step + 1]] for one in (base, arm))
    if own != theirs and not excess.is_of_update:
        return Check.unknown(
            "The models draw different random numbers, as with a kernel's own dropout, so their "
            "results cannot be compared. Turn that randomness off in both."
        )
    if base.dropout != arm.dropout:
        return Check.different(f"At step 1, {_other_dropout(base, arm)}.")
    if not pair.noise:
        return Check.unknown(f"{pair.describe(excess)} But the job's own noise was not measured.")
    largest = max(pair.typical(each.measure) or each.error for each in pair.excesses)
    if largest < _APPROXIMATION and all(each.error < LONE_ERROR for each in pair.excesses):
        return Check.unknown(
            f"{pair.describe(excess)} That may be a small fault, or a kernel that approximates."
        )
    return Check.different(pair.describe(excess))


def _other_dropout(base: Recording, arm: Recording) -> str:
    rates = [", ".join(f"{rate:g}" for rate in each.dropout) or "none" for each in (arm, base)]
    return "its dropout rates are {} in place of {}".format(*rates)


def _doubts(pair: Pair) -> Iterator[str]:
    """Yield the reasons why agreement is not enough to call the arms the same."""
    base, arm = pair.base, pair.arm
    gradients = pair.series(Measure(Kind.GRADIENT))
    subject = "gradient" if base.parameters else "output"
    if not base.parameters and len(gradients) < len(pair.errors):
        yield "Their outputs have different shapes, so they cannot be compared."
    if len(gradients) < _MIN_STEPS:
        yield f"Fewer than {_MIN_STEPS} steps could be compared. Let the job run for longer."
    if not any(distances.norm(step.tensors) for step in base.steps):
        yield f"Every {subject} is 0, so there is nothing to compare."
    blurred = [
        base.parameters[key].name
        for key in base.parameters
        if pair.typical(Measure(Kind.GRADIENT, key)) > 2 * FAULT_SIZE
    ]
    if blurred or pair.is_blurred:
        losses = pair.series(Measure(Kind.LOSS))
        agreed = f"the losses agree within {percent(max(losses))}, and " if losses else ""
        where = "" if pair.is_blurred else f" of {blurred[0]}"
        yield (
            f"Rounding in {PRECISIONS[pair.bits]} alone changes the {subject}{where} as much as a "
            f"fault would. What could be compared is alike: {agreed}no setting differs."
        )
    if not base.parameters and (base.by_hand or arm.by_hand):
        yield "The outputs agree, but the job trains with torch.autograd.grad and no optimizer."
    yield from later.doubts(base, arm)
    if base.unseen or arm.unseen:
        yield f"The steps agree, but the optimizer of {(base.unseen or arm.unseen)[0]} took none."
    if base.parameters and len(pair.series(Measure(Kind.UPDATE_SIZE))) < _MIN_STEPS:
        why = "one has no optimizer" if base.by_hand != arm.by_hand else "steps were skipped"
        yield f"The gradients agree, but the updates could not be compared, as {why}."
    clips = [[clip for step in each.steps for clip in step.clips] for each in (base, arm)]
    has_no_effect = all(size <= limit for limit, size in clips[0] + clips[1])
    if bool(clips[0]) != bool(clips[1]) and has_no_effect:
        yield "The steps agree, but only one clips its gradient, which was too small to show that."
    if len(base.steps) != len(arm.steps):
        yield f"The steps agree, but it took {len(arm.steps)} in place of {len(base.steps)}."


def _judge(pair: Pair) -> Check:
    base, arm = pair.base, pair.arm
    if other_type := settings.other_type(base, arm):
        return Check.different(f"At step 1, {other_type}.")
    excess = next(iter(pair.excesses), None)
    step, setting = next(settings.differences(base, arm), (len(base.steps), ""))
    by_numbers = _explained(pair, excess) if excess else None
    # Within a step, the loss and the gradient come before the optimizer's settings.
    if (
        excess
        and by_numbers
        and by_numbers.is_different
        and excess.step + excess.is_of_update <= step
    ):
        return by_numbers
    if setting:
        return Check.different(f"At step {step + 1}, {setting}.")
    if found := data.later_difference(base, arm):
        return found
    if sentence := next(later.differences(base, arm), None):
        return Check.different(sentence)
    if by_numbers:
        return by_numbers
    if base.dropout != arm.dropout:
        return Check.different(f"From step 1 on, {_other_dropout(base, arm)}.")
    if doubt := next(_doubts(pair), None):
        return data.certain_difference(base, arm) or Check.unknown(doubt)
    gradients = pair.series(Measure(Kind.GRADIENT))
    subject = "gradients" if base.parameters else "outputs"
    agree = f"agree within {percent(max(gradients))}" if max(gradients) else "are identical"
    rest = ", and the updates agree too" if base.parameters else ""
    epochs = " The data agree across an epoch's end." if base.epochs[1:] and arm.epochs[1:] else ""
    return Check(Sameness.SAME, f"In {len(gradients)} steps, the {subject} {agree}{rest}.{epochs}")


def unrepeatable(base: Recording, again: Recording) -> str:
    """Return what differs between two passes of one job, if that rules out any comparison."""
    if base.seed != again.seed:
        return "seed"
    if len(matching.match(base, again)) < len(base.parameters):
        return "initial weights"
    pair = Pair(base, again, {}, FP32)
    if max(pair.series(Measure(Kind.GRADIENT)), default=0) > FAULT_SIZE:
        return "data" if data.difference(base, again, len(base.steps)) else "results"
    return ""


def judge(base: Recording, arm: Recording, others: Iterable[Recording] = ()) -> Check:
    """Compare an arm with its baseline. If neither knows the job's noise, one of `others` may."""
    for whose, each in (("The baseline", base), ("It", arm)):
        if each.problem:
            return Check.unknown(f"{whose} has no steps to compare: {each.problem}.")
    if bool(base.parameters) != bool(arm.parameters):
        return Check.unknown("Only one of the two updated its weights.")
    for whose, each in (("The baseline", base), ("It", arm)):
        if each.unrepeatable:
            return data.other_batch(base, arm) or Check.unknown(
                f"{whose} has other {each.unrepeatable} each time that it runs. Fix its seeds, and "
                "the order in which it reads its data."
            )
    if not all(math.isfinite(step.loss or 0) for step in base.steps):
        return Check.unknown("The baseline's own loss is not finite.")
    keys = matching.match(base, arm)
    verdict = matching.other_model(base, arm, keys)
    if base.seed != arm.seed and base.parameters and not (verdict and verdict.is_different):
        return Check.different(f"From step 1 on, its seed is {arm.seed} in place of {base.seed}.")
    if verdict:
        return verdict if verdict.is_different else data.other_batch(base, arm) or verdict
    bits = min(base.bits, arm.bits)
    noise = next(
        filter(None, (matching.noise_of(each, base, bits) for each in chain((base, arm), others))),
        {},
    )
    if base.parameters:
        return _judge(Pair(base, matching.with_keys(arm, keys), noise, bits))
    for whose, own, other in (("The baseline", base, arm), ("It", arm, base)):
        if data.may_be_warm_up(own, other):
            return Check.unknown(
                f"{whose} only warms up, traces or exports its model in the calls that were seen."
            )
    trimmed = [matching.without_warm_up(base, arm), matching.without_warm_up(arm, base)]
    if len(base.steps) == len(arm.steps):
        common = min(len(each.steps) for each in trimmed)
        trimmed = [replace(each, steps=each.steps[:common]) for each in trimmed]
    return _judge(Pair(trimmed[0], trimmed[1], noise, bits))
