"""Measure how far one recording is from another, and how far rounding alone takes a job."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from statistics import fmean, median
from typing import NamedTuple

from mltrace.features.check.precisions import BF16, FP32, TF32
from mltrace.features.check.recording import Recording, Sketch, Step

# Two tensors are the same, apart from a cast to bf16, if their sketches are this close.
_CLOSE = 0.01
# Faults change the gradient by 40% or more. Half of that is too much to call rounding.
FAULT_SIZE = 0.2
# A difference may be this many times what the disturbed baseline shows, on top of the floor.
_MARGIN = 4
# The floors allow for what disturbed weights cannot show, such as a loss that is itself rounded.
_FLOORS = {FP32: 1e-4, TF32: 2e-3, BF16: 1e-2}
# A gradient that should be 0, as of a bias before a norm, is only rounding noise. So this share of
# the whole gradient is never counted against one parameter.
_NEGLIGIBLE = {FP32: 1e-6, TF32: 2.0**-TF32, BF16: 2.0**-BF16}
# Nor is this share of the other gradients in its module, as a long sum in fp32 errs more than that.
_NEGLIGIBLE_IN_MODULE = 1e-3
# A parameter's update is compared only if its gradient is this many times that share.
_UPDATE_NEEDS = 10


class Kind(StrEnum):
    """What is measured, in the order in which a step computes it."""

    LOSS = "loss"
    GRADIENT = "gradient"
    GRADIENT_SIZE = "gradient_size"
    UNCLIPPED_SIZE = "unclipped_size"
    UPDATE_SIZE = "update_size"
    UPDATE = "update"


class Measure(NamedTuple):
    kind: Kind
    # The key of a parameter in the baseline. Without one, the measure is of the whole model.
    key: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.key}".strip()


# The relative error of each measure in one step.
Errors = dict[Measure, float]


def distance(a: Sketch | None, b: Sketch | None) -> float:
    """Estimate the norm of the difference of two tensors. A missing one counts as 0."""
    if not (a and b):
        return (a or b or [0])[0]
    length = min(len(a), len(b))
    return max(math.dist(a[1:length], b[1:length]) / math.sqrt(length - 1), abs(a[0] - b[0]))


def are_close(a: Sketch, b: Sketch) -> bool:
    return distance(a, b) <= _CLOSE * a[0]


def norm(sketches: Mapping[str, Sketch]) -> float:
    return math.hypot(*(sketch[0] for sketch in sketches.values()))


def _relative(error: float, *sizes: float) -> float:
    """Return an error as a share of the largest size. A value that is not finite is all wrong."""
    if not all(map(math.isfinite, (error, *sizes))):
        return math.inf
    return max(error, 0) / (max(map(abs, sizes)) or 1)


def _gap(a: float, b: float) -> float:
    return _relative(abs(a - b), a, b)


def overflowed(step: Step, recording: Recording) -> bool:
    """Return whether a GradScaler skipped the step."""
    return recording.has_scaler and not math.isfinite(norm(step.tensors))


def _negligible(step: Step, base: Recording, bits: int) -> dict[str, float]:
    """Return for each parameter how much of its gradient may be nothing but noise."""
    modules = {key: each.name.rpartition(".")[0] for key, each in base.parameters.items()}
    norms = {key: step.tensors.get(key, [0])[0] for key in modules}
    squares: dict[str, float] = defaultdict(float)
    for key, module in modules.items():
        squares[module] += norms[key] ** 2 * bool(module)
    others = {key: max(squares[modules[key]] - norms[key] ** 2, 0) ** 0.5 for key in modules}
    least = _NEGLIGIBLE[bits] * norm(step.tensors)
    return {key: max(least, _NEGLIGIBLE_IN_MODULE * size) for key, size in others.items()}


def _gradient_errors(
    a: Step, b: Step, base: Recording, bits: int
) -> Iterator[tuple[Measure, float]]:
    sizes = norm(a.tensors), norm(b.tensors)
    pairs = {key: (a.tensors.get(key), b.tensors.get(key)) for key in a.tensors | b.tensors}
    distances = {key: distance(*pair) for key, pair in pairs.items()}
    yield Measure(Kind.GRADIENT), _relative(math.hypot(*distances.values()), *sizes)
    yield Measure(Kind.GRADIENT_SIZE), _gap(*sizes)
    rounded, exact = _negligible(a, base, bits), _negligible(a, base, FP32)
    for key, pair in pairs.items():
        norms = [sketch[0] if sketch else 0 for sketch in pair]
        # No rounding makes a whole gradient 0.
        negligible = (rounded if all(norms) else exact)[key]
        yield Measure(Kind.GRADIENT, key), _relative(distances[key] - negligible, *norms)
    if a.clips and len(a.clips) == len(b.clips):
        gaps = (_gap(x[1], y[1]) for x, y in zip(a.clips, b.clips, strict=True))
        yield Measure(Kind.UNCLIPPED_SIZE), max(gaps)


def _update_errors(a: Step, b: Step, base: Recording, bits: int) -> Iterator[tuple[Measure, float]]:
    negligible, ratios = _negligible(a, base, bits), []
    for key in a.updates.keys() & b.updates.keys():
        gradient, parameter = a.tensors.get(key, [0])[0], base.parameters[key]
        if not 0 < gradient < _UPDATE_NEEDS * negligible[key]:
            x, y = a.updates[key], b.updates[key]
            # An update is a difference of weights, and so is exact only to their last bit.
            last_bit = 2.0 ** (1 - parameter.bits) * parameter.weights[0] / parameter.size**0.5
            yield Measure(Kind.UPDATE, key), _relative(distance(x, y) - last_bit, x[0], y[0])
            gap = _relative(abs(x[0] - y[0]) - last_bit * (parameter.bits == FP32), x[0], y[0])
            ratios += [math.copysign(gap, x[0] - y[0])] if gradient else []
    if ratios:
        yield Measure(Kind.UPDATE_SIZE), abs(median(ratios))


def errors(base: Recording, arm: Recording, bits: int) -> list[Errors]:
    """Return the errors of each step. The arm must have the baseline's keys."""
    found: list[Errors] = []
    compares_updates = base.by_hand == arm.by_hand
    for a, b in zip(base.steps, arm.steps, strict=False):
        found.append({})
        if a.loss is not None and b.loss is not None:
            found[-1][Measure(Kind.LOSS)] = _gap(a.loss, b.loss)
        if not base.parameters:
            common = a.tensors.keys() & b.tensors.keys()
            pairs = [(a.tensors[key], b.tensors[key]) for key in common]
            gaps = [_relative(distance(x, y), x[0], y[0]) for x, y in pairs]
            found[-1] |= {Measure(Kind.GRADIENT): max(gaps)} if gaps else {}
        elif overflowed(a, base) or overflowed(b, arm):
            # If only one optimizer skipped the step, their states differ from here on.
            compares_updates &= overflowed(a, base) == overflowed(b, arm)
        else:
            found[-1] |= _gradient_errors(a, b, base, bits)
            found[-1] |= _update_errors(a, b, base, bits) if compares_updates else ()
    return found


def _typical(steps: Sequence[Errors]) -> dict[str, float]:
    """Return each measure's root mean square."""
    values = defaultdict(list)
    for measure, error in (item for step in steps for item in step.items()):
        values[str(measure)].append(min(error, 1) ** 2)
    return {name: math.sqrt(fmean(squares)) for name, squares in values.items()}


def with_noise(base: Recording, again: Recording, disturbed: Recording) -> Recording:
    """Return the baseline with the errors that rounding causes in it, in each precision."""
    repeated = _typical(errors(base, again, FP32))
    measured = {}
    for bits in (FP32, TF32, BF16):
        pairs = zip(errors(base, disturbed, bits), disturbed.steps, strict=False)
        steps = [each for each, step in pairs if each and step.disturbance == bits]
        if not base.parameters:
            # A loop that generates text goes its own way once a token has changed.
            steps = [each for each in steps if max(each.values()) < FAULT_SIZE] or steps
        measured[bits] = _typical(steps)
    noise = {}
    for bits in measured:
        estimates = [repeated, measured[bits]]
        # Noise grows in proportion to the rounding error or, where ReLUs flip, with its root. The
        # larger estimate stands in for a missing one, and for flips that are too rare to be seen.
        for other in measured if bits == FP32 or not measured[bits] else ():
            ratio = 2.0 ** (other - bits)
            factor = max(ratio, math.sqrt(8 * ratio) * bool(base.parameters) * (ratio < 1))
            if other != bits and (other == TF32 or not measured[TF32]):
                estimates.append({name: factor * value for name, value in measured[other].items()})
        names = {name for estimate in estimates for name in estimate}
        largest = {name: max(each.get(name, 0) for each in estimates) for name in sorted(names)}
        noise[str(bits)] = {name: float(f"{value:.3g}") for name, value in largest.items()}
    return replace(base, noise=noise if any(measured.values()) else {})


def tolerance(measure: Measure, noise: Mapping[str, float], bits: int) -> float:
    """Return the largest error that rounding explains."""
    related = [noise.get(str(measure), 0)]
    whole = noise.get(Kind.GRADIENT, 0)
    if measure.key:
        # A few steps may by chance show too little noise in one parameter.
        related += [whole, noise.get(str(Measure(Kind.GRADIENT, measure.key)), 0)]
    elif measure.kind not in (Kind.LOSS, Kind.GRADIENT):
        # Noise changes a size much less than a direction, unless the gradient has few dimensions.
        related.append(whole / _MARGIN)
    return _FLOORS[bits] + _MARGIN * max(related)
