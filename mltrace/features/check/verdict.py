"""Decide whether two recordings show the same computation, and say where they first part."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from statistics import median
from typing import NamedTuple

from mltrace.comparison.view import Check, Sameness
from mltrace.features.check import data, distances, matching
from mltrace.features.check.distances import FAULT_SIZE, Errors, Kind, Measure
from mltrace.features.check.recording import FP32, PRECISIONS, Recording

_MIN_STEPS = 2
# A ReLU that flips can spoil a step or two. A fault shows in this many steps or, in fewer, changes
# the whole model's gradient by this much.
_PERSISTENT_STEPS, _LONE_ERROR = 3, 0.05
# A kernel of the job's own may use TF32 unseen, or approximate a function, and err this much.
_APPROXIMATION = 3e-3
# A loss that is off by this share while its gradient is not was only scaled, or counted twice.
_SCALED = 0.3
# Settings may be stored in fp32. Weights of one distribution have norms within the second share.
_SAME_SETTING, _SAME_DISTRIBUTION = 1e-5, 0.1
_MIN_SIZE_FOR_DISTRIBUTION = 1000
_SUBJECTS = {
    Kind.LOSS: "the loss",
    Kind.GRADIENT: "the gradient",
    Kind.GRADIENT_SIZE: "the gradient's norm",
    Kind.UNCLIPPED_SIZE: "the gradient's norm before clipping",
    Kind.UPDATE_SIZE: "the update's size",
    Kind.UPDATE: "the update",
}


def different(reason: str) -> Check:
    return Check(Sameness.DIFFERENT, reason)


def unknown(reason: str) -> Check:
    return Check(Sameness.UNKNOWN, reason)


def _percent(share: float) -> str:
    return f"{100 * share:.{max(0, 1 - math.floor(math.log10(100 * share)))}f}%" if share else "0%"


class _Excess(NamedTuple):
    """A measure whose error rounding does not explain, at the first step where it does not."""

    step: int
    measure: Measure
    error: float


@dataclass(frozen=True)
class _Pair:
    """Two recordings with the same keys."""

    base: Recording
    arm: Recording
    noise: Mapping[str, float]
    bits: int

    @cached_property
    def errors(self) -> list[Errors]:
        return distances.errors(self.base, self.arm, self.bits)

    def tolerance(self, measure: Measure) -> float:
        return distances.tolerance(measure, self.noise, self.bits)

    def series(self, measure: Measure) -> list[float]:
        return [step[measure] for step in self.errors if measure in step]

    def typical(self, measure: Measure) -> float:
        return median(self.series(measure) or [0])

    @cached_property
    def excesses(self) -> list[_Excess]:
        """Return what differs, by step, and within a step in the order of its computation."""
        over = defaultdict(list)
        for number, step in enumerate(self.errors):
            for measure, error in step.items():
                if error > self.tolerance(measure):
                    over[measure].append(_Excess(number, measure, error))
        found = []
        for measure, excesses in over.items():
            least = max(2 * self.tolerance(measure), _LONE_ERROR)
            if (
                len(excesses) >= min(_PERSISTENT_STEPS, len(self.errors))
                or not self.base.parameters
            ):
                found.append(excesses[0])
            elif not measure.key and measure.kind is not Kind.LOSS:
                found += [each for each in excesses if each.error > least][:1]
        if [each.measure.kind for each in found] == [Kind.LOSS] and self._is_loss_only_scaled():
            return []
        return sorted(found, key=lambda each: (each.step, list(Kind).index(each.measure.kind)))

    def _is_loss_only_scaled(self) -> bool:
        """Return whether the job undoes a factor in its loss. Clipping would only hide one."""
        norms = [distances.norm(step.tensors) for step in self.base.steps]
        is_clipped = max(norms) < (1 + self.tolerance(Measure(Kind.LOSS))) * min(norms)
        shows_size = not is_clipped or bool(self.series(Measure(Kind.UNCLIPPED_SIZE)))
        is_exact = self.tolerance(Measure(Kind.GRADIENT_SIZE)) < _SCALED
        return shows_size and is_exact and self.typical(Measure(Kind.LOSS)) > _SCALED

    def place(self, step: int, kind: Kind) -> str:
        """Name the module that differs most, and say how far the difference has spread."""
        own = {m.key: e for m, e in self.errors[step].items() if m.kind is kind and m.key}
        keys = [key for key in own if own[key] > self.tolerance(Measure(kind, key))]
        if not keys:
            return ""
        worst = max(reversed(keys), key=lambda key: round(min(own[key], 1), 1))
        name = self.base.parameters[worst].name
        if len(keys) == 1:
            return f"in {name}"
        return f"in {len(keys)} of {len(self.base.parameters)} parameters, and most in {name}"

    def describe(self, excess: _Excess) -> str:
        step, measure, error = excess
        subject = _SUBJECTS[measure.kind] if self.base.parameters else "the output"
        if measure.kind is Kind.LOSS:
            losses = self.arm.steps[step].loss, self.base.steps[step].loss
            text = "the loss is {:.6g} in place of {:.6g}".format(*losses)
        elif math.isinf(error):
            text = f"{subject} is not finite in one of them"
        else:
            text = f"{subject} differs by {_percent(error)}"
            text += f", where rounding explains {_percent(self.tolerance(measure))}"
        is_update = measure.kind in (Kind.UPDATE, Kind.UPDATE_SIZE)
        place = self.place(step, Kind.UPDATE if is_update else Kind.GRADIENT)
        where = f". The {'update' if is_update else 'gradient'} differs {place}" if place else ""
        return f"At step {step + 1}, {text}{where}."


def _other_model(base: Recording, arm: Recording, keys: Mapping[str, str]) -> Check | None:
    """Return a verdict if the arms' parameters do not match."""
    extra = [arm.parameters[key] for key in matching.trained(arm) if key not in keys]
    lacking = [base.parameters[k] for k in matching.trained(base) if k not in keys.values()]
    if not (extra or lacking):
        return None
    if not (extra and lacking):
        has, others = ("also trains", extra) if extra else ("does not train", lacking)
        more = f" and {len(others) - 1} more" if others[1:] else ""
        return different(f"From step 1 on, it {has} {others[0].name}{more}.")
    sizes = [sum(each.size for each in r.parameters.values()) for r in (arm, base)]
    if [each.size for each in extra] == [each.size for each in lacking]:
        for own, other in zip(extra, lacking, strict=True):
            is_alike = math.isclose(own.weights[0], other.weights[0], rel_tol=_SAME_DISTRIBUTION)
            if not is_alike and (own.size >= _MIN_SIZE_FOR_DISTRIBUTION or not other.weights[0]):
                return different(f"At step 1, it starts from other weights in {own.name}.")
        return unknown(
            f"It draws other initial weights, as in {extra[0].name}, so no step can be compared. "
            "Build the model in the same way in both, or load the same checkpoint."
        )
    if math.isclose(*sizes, rel_tol=_APPROXIMATION):
        losses = " and ".join(f"{r.steps[0].loss:.6g}" for r in (arm, base) if r.steps[0].loss)
        return unknown(
            "Its parameters are fused, padded or sharded in another way, so no gradient can be "
            f"compared. The first losses are {losses or 'not known'}."
        )
    return different("It is another model: it trains {:,} weights in place of {:,}.".format(*sizes))


def _other_settings(pair: _Pair) -> Iterator[tuple[int, str]]:
    """Yield the differences that hold whatever the noise is, each with its step."""
    base, arm = pair.base, pair.arm
    for key in matching.trained(base):
        own, other = arm.parameters[key], base.parameters[key]
        if own.bits != other.bits:
            kept = f"{PRECISIONS[own.bits]} in place of {PRECISIONS[other.bits]}"
            kept = kept.replace("TF32 or ", "")
            yield 0, f"the update of {other.name} is rounded to weights in {kept}"
    for number, (a, b) in enumerate(zip(base.steps, arm.steps, strict=False)):
        limits = [[limit for limit, _ in step.clips] for step in (b, a)]
        if all(limits) and set(limits[0]) != set(limits[1]):
            yield (
                number,
                f"the gradient is clipped to {limits[0][0]:g} in place of {limits[1][0]:g}",
            )
        if distances.overflowed(a, base) != distances.overflowed(b, arm):
            return
        theirs = {key: settings for settings, keys in a.settings for key in keys}
        for settings, key in ((each, key) for each, keys in b.settings for key in keys):
            for name, values in theirs.get(key, {}).items() if key in a.tensors else ():
                pairs = zip(settings.get(name, values), values, strict=False)
                is_idle = name == "decoupled_weight_decay" and not any(settings["weight_decay"])
                if not (is_idle or all(math.isclose(*p, rel_tol=_SAME_SETTING) for p in pairs)):
                    shown = [", ".join(f"{x:g}" for x in v) for v in (settings[name], values)]
                    text = f"the update of {base.parameters[key].name} uses {name}"
                    yield number, f"{text} {shown[0]} in place of {shown[1]}"


def _explained(pair: _Pair, excess: _Excess) -> Check:
    """Return the verdict on a difference in the numbers, which may follow from an earlier one."""
    base, arm, step = pair.base, pair.arm, excess.step
    is_update = excess.measure.kind in (Kind.UPDATE, Kind.UPDATE_SIZE)
    found = None if is_update else data.difference(base, arm, step)
    if found and not base.parameters and data.may_be_fed_back(base, arm, step):
        earlier = pair.series(Measure(Kind.GRADIENT))[:step]
        if max(earlier, default=0) > distances.tolerance(excess.measure, {}, FP32):
            return unknown(
                f"The outputs agree until step {step}. Then the inputs differ, as they do if "
                "rounding changes a generated token."
            )
    if found:
        return found
    if not is_update and any(
        a.draws != b.draws for a, b in zip(base.steps, arm.steps, strict=False)
    ):
        return unknown(
            "The models draw different random numbers, as with a kernel's own dropout, so their "
            "results cannot be compared. Turn that randomness off in both."
        )
    if base.dropout != arm.dropout:
        return different(f"At step 1, {_other_dropout(base, arm)}.")
    if not pair.noise:
        return unknown(f"{pair.describe(excess)} But the job's own noise was not measured.")
    largest = max(pair.typical(each.measure) or each.error for each in pair.excesses)
    if largest < _APPROXIMATION and all(each.error < _LONE_ERROR for each in pair.excesses):
        return unknown(
            f"{pair.describe(excess)} That may be a small fault, or a kernel that approximates."
        )
    return different(pair.describe(excess))


def _other_dropout(base: Recording, arm: Recording) -> str:
    rates = [", ".join(f"{rate:g}" for rate in each.dropout) or "none" for each in (arm, base)]
    return "its dropout rates are {} in place of {}".format(*rates)


def _doubts(pair: _Pair) -> Iterator[str]:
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
    if blurred or pair.typical(Measure(Kind.GRADIENT)) > FAULT_SIZE:
        is_whole = pair.typical(Measure(Kind.GRADIENT)) > FAULT_SIZE
        losses = pair.series(Measure(Kind.LOSS))
        agreed = f"the losses agree within {_percent(max(losses))}, and " if losses else ""
        yield (
            f"Rounding in {PRECISIONS[pair.bits]} alone changes the {subject}"
            f"{'' if is_whole else f' of {blurred[0]}'} as much as a fault would. What could be "
            f"compared is alike: {agreed}no setting differs."
        )
    if base.unseen or arm.unseen:
        yield f"The steps agree, but the optimizer of {(base.unseen or arm.unseen)[0]} took none."
    if base.parameters and len(pair.series(Measure(Kind.UPDATE_SIZE))) < _MIN_STEPS:
        why = "one has no optimizer" if base.by_hand != arm.by_hand else "steps were skipped"
        yield f"The gradients agree, but the updates could not be compared, as {why}."
    clips = [[clip for step in each.steps for clip in step.clips] for each in (base, arm)]
    if bool(clips[0]) != bool(clips[1]) and all(
        size <= limit for limit, size in clips[0] + clips[1]
    ):
        yield "The steps agree, but only one clips its gradient, which was too small to show that."
    if base.parameters and len(base.steps) != len(arm.steps):
        yield f"The steps agree, but it took {len(arm.steps)} in place of {len(base.steps)}."


def _judge(pair: _Pair) -> Check:
    base, arm = pair.base, pair.arm
    excess = next(iter(pair.excesses), None)
    step, setting = next(_other_settings(pair), (0, ""))
    by_numbers = _explained(pair, excess) if excess else None
    if excess and by_numbers and by_numbers.verdict is Sameness.DIFFERENT:
        is_earlier = (excess.step, excess.measure.kind in (Kind.UPDATE, Kind.UPDATE_SIZE)) < (
            step,
            True,
        )
        if not setting or (
            is_earlier
            and base.parameters.keys()
            and all(base.parameters[k].bits == arm.parameters[k].bits for k in arm.parameters)
        ):
            return by_numbers
    if setting:
        return different(f"At step {step + 1}, {setting}.")
    if found := data.later_difference(base, arm):
        return found
    if by_numbers:
        return by_numbers
    if base.dropout != arm.dropout:
        return different(f"From step 1 on, {_other_dropout(base, arm)}.")
    if doubt := next(_doubts(pair), None):
        is_blurred = pair.typical(Measure(Kind.GRADIENT)) > FAULT_SIZE
        return (is_blurred and data.certain_difference(base, arm)) or unknown(doubt)
    gradients = pair.series(Measure(Kind.GRADIENT))
    subject = "gradients" if base.parameters else "outputs"
    agree = f"agree within {_percent(max(gradients))}" if max(gradients) else "are identical"
    rest = ", and the updates agree too" if base.parameters else ""
    epochs = " The data agree across an epoch's end." if base.epochs[1:] and arm.epochs[1:] else ""
    return Check(Sameness.SAME, f"In {len(gradients)} steps, the {subject} {agree}{rest}.{epochs}")


def unrepeatable(base: Recording, again: Recording) -> str:
    """Return what differs between two passes of one job, if that rules out any comparison."""
    if base.seed != again.seed:
        return "seed"
    if len(matching.match(base, again)) < len(base.parameters):
        return "initial weights"
    pair = _Pair(base, again, {}, FP32)
    if max(pair.series(Measure(Kind.GRADIENT)), default=0) > FAULT_SIZE:
        return "data" if data.difference(base, again, len(base.steps)) else "results"
    return ""


def judge(base: Recording, arm: Recording, others: Iterable[Recording] = ()) -> Check:
    """Compare an arm with its baseline. If neither knows the job's noise, one of `others` may."""
    for whose, each in (("The baseline", base), ("It", arm)):
        if each.problem:
            return unknown(f"{whose} has no steps to compare: {each.problem}.")
    if bool(base.parameters) != bool(arm.parameters):
        return unknown("Only one of the two updated its weights.")
    for whose, each in (("The baseline", base), ("It", arm)):
        if each.unrepeatable:
            return data.other_batch(base, arm) or unknown(
                f"{whose} has other {each.unrepeatable} each time that it runs. Fix its seeds, and "
                "the order in which it reads its data."
            )
    if not all(math.isfinite(step.loss or 0) for step in base.steps):
        return unknown("The baseline's own loss is not finite.")
    keys = matching.match(base, arm)
    verdict = _other_model(base, arm, keys)
    if base.seed != arm.seed and base.parameters and not (verdict and verdict.is_different):
        return different(f"From step 1 on, its seed is {arm.seed} in place of {base.seed}.")
    if verdict:
        return verdict if verdict.is_different else data.other_batch(base, arm) or verdict
    bits = min(base.bits, arm.bits)
    noise = next(
        filter(None, (_noise_of(each, base, bits) for each in chain((base, arm), others))), {}
    )
    if base.parameters:
        return _judge(_Pair(base, matching.with_keys(arm, keys), noise, bits))
    trimmed = matching.without_warm_up(base, arm), matching.without_warm_up(arm, base)
    return _judge(_Pair(*trimmed, noise, bits))


def _noise_of(recording: Recording, base: Recording, bits: int) -> dict[str, float]:
    """Return a recording's noise under the baseline's keys, if it is of the same model."""
    noise = recording.noise.get(str(bits))
    if not noise or recording is base:
        return noise or {}
    keys = matching.match(base, recording) | {"": ""}
    if not set(matching.trained(base)) <= set(keys.values()):
        return {}
    measures = ((name.partition(" "), value) for name, value in noise.items())
    return {
        str(Measure(Kind(k), keys[key])): value for (k, _, key), value in measures if key in keys
    }
