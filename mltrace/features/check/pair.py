"""Find the measures in which two recordings are further apart than rounding explains."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import NamedTuple

from mltrace.features.check import distances
from mltrace.features.check.distances import FAULT_SIZE, Errors, Kind, Measure
from mltrace.features.check.recording import Recording

# A ReLU that flips can spoil a step or two. A fault shows in this many steps or, in fewer, changes
# the whole model's gradient by this much.
_PERSISTENT_STEPS, LONE_ERROR = 3, 0.05
# A loss that is off by this share while its gradient is not was only scaled, or counted twice.
_SCALED = 0.3
_SUBJECTS = {
    Kind.LOSS: "the loss",
    Kind.GRADIENT: "the gradient",
    Kind.GRADIENT_SIZE: "the gradient's norm",
    Kind.UNCLIPPED_SIZE: "the gradient's norm before clipping",
    Kind.UPDATE_SIZE: "the update's size",
    Kind.UPDATE: "the update",
}


def percent(share: float) -> str:
    return f"{100 * share:.{max(0, 1 - math.floor(math.log10(100 * share)))}f}%" if share else "0%"


class Excess(NamedTuple):
    """A measure whose error rounding does not explain, at the first step where it does not."""

    step: int
    measure: Measure
    error: float

    @property
    def is_of_update(self) -> bool:
        return self.measure.kind in (Kind.UPDATE, Kind.UPDATE_SIZE)


@dataclass(frozen=True)
class Pair:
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

    @property
    def is_blurred(self) -> bool:
        """Return whether a fault could hide in the noise. None can in results that are equal."""
        whole = Measure(Kind.GRADIENT)
        is_noisy = self.noise.get(str(whole), 0) > 2 * FAULT_SIZE
        limit = distances.tolerance(whole, {}, self.bits) if is_noisy else FAULT_SIZE
        return self.typical(whole) > limit

    @cached_property
    def excesses(self) -> list[Excess]:
        """Return what differs, by step, and within a step in the order of its computation."""
        over: dict[Measure, list[Excess]] = defaultdict(list)
        for number, step in enumerate(self.errors):
            for measure, error in step.items():
                # An optimizer's state carries one spoiled gradient into all the later updates.
                is_spoiled = measure.kind is Kind.UPDATE and (Kind.GRADIENT, measure.key) in over
                if error > self.tolerance(measure) and not is_spoiled:
                    over[measure].append(Excess(number, measure, error))
        found = []
        # No flip changes the loss, but a term that is computed only now and then does.
        losses = over.get(Measure(Kind.LOSS), [])
        odd_steps = [each.step for each in losses if len(losses) < _PERSISTENT_STEPS]
        for measure, excesses in over.items():
            least = math.inf if measure.key else max(2 * self.tolerance(measure), LONE_ERROR)
            persists = len(excesses) >= min(_PERSISTENT_STEPS, len(self.errors))
            if persists or not self.base.parameters:
                found.append(excesses[0])
            elif measure.kind is not Kind.LOSS:
                found += [e for e in excesses if e.error > least or e.step in odd_steps][:1]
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

    def _place(self, step: int, kind: Kind) -> str:
        """Name the module that differs most, and say how far the difference has spread."""
        own = {m.key: e for m, e in self.errors[step].items() if m.kind is kind and m.key}
        parameters = self.base.parameters
        keys = [k for k in parameters if own.get(k, 0) > self.tolerance(Measure(kind, k))]
        if len(keys) < 2:
            return f"in {parameters[keys[0]].name}" if keys else ""
        worst = max(reversed(keys), key=own.__getitem__)
        text = f"in {len(keys)} of {len(parameters)} parameters, most in {parameters[worst].name}"
        # A fault in the backward pass spreads from its place towards the model's input.
        is_clue = kind is Kind.GRADIENT and keys[-1] not in (worst, *[*parameters][-2:])
        return f"{text}, and in none after {parameters[keys[-1]].name}" if is_clue else text

    def describe(self, excess: Excess) -> str:
        step, measure, error = excess
        subject = _SUBJECTS[measure.kind] if self.base.parameters else "the output"
        subject += f" of {self.base.parameters[measure.key].name}" if measure.key else ""
        if measure.kind is Kind.LOSS:
            losses = self.arm.steps[step].loss, self.base.steps[step].loss
            text = "the loss is {:.6g} in place of {:.6g}".format(*losses)
        elif math.isinf(error):
            text = f"{subject} is not finite in one of them"
        else:
            text = f"{subject} differs by {percent(error)}"
            text += f", where rounding explains {percent(self.tolerance(measure))}"
        kind = Kind.UPDATE if excess.is_of_update else Kind.GRADIENT
        place = self._place(step, kind)
        whose = "It" if measure == Measure(kind) else f"The {kind}"
        is_news = place and not (measure.key and subject.endswith(place.removeprefix("in")))
        return f"At step {step + 1}, {text}." + (f" {whose} differs {place}." if is_news else "")
