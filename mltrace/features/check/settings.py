"""Compare how two arms drive their optimizers. No rounding noise can hide such a difference."""

import math
from collections.abc import Iterator

from mltrace.features.check import distances, matching
from mltrace.features.check.precisions import BF16, FP32, TF32
from mltrace.features.check.recording import Recording, Step

# A setting may be stored in fp32.
_SAME_SETTING = 1e-5
_TYPES = {FP32: "fp32", TF32: "fp16", BF16: "bf16"}


def other_type(base: Recording, arm: Recording) -> str:
    """Return a clause on the first parameter that the arm keeps in another type, if any."""
    for key in matching.trained(base):
        own, other = arm.parameters[key], base.parameters[key]
        if own.bits != other.bits:
            types = f"{_TYPES[own.bits]} in place of {_TYPES[other.bits]}"
            return f"the update of {other.name} is rounded to weights in {types}"
    return ""


def shown(values: list[float]) -> str:
    return ", ".join(f"{value:g}" for value in values)


def _in_step(a: Step, b: Step, base: Recording) -> Iterator[str]:
    if bool(a.stale) != bool(b.stale):
        name, whose = base.parameters[a.stale or b.stale].name, "the baseline" if a.stale else "it"
        yield f"the gradient of {name} still holds the last step's, as {whose} does not reset that"
    own_limits, limits = (sorted({limit for limit, _ in step.clips}) for step in (b, a))
    if own_limits and limits and own_limits != limits:
        yield f"the gradient is clipped to {shown(own_limits)} in place of {shown(limits)}"
    theirs = {key: group for group, keys in a.settings for key in keys if key in a.tensors}
    for own, key in ((group, key) for group, keys in b.settings for key in keys):
        for name, values in theirs.get(key, {}).items():
            pairs = zip(own.get(name, values), values, strict=False)
            is_same = all(math.isclose(*pair, rel_tol=_SAME_SETTING) for pair in pairs)
            is_idle = name == "decoupled_weight_decay" and not any(own.get("weight_decay", ()))
            if not (is_same or is_idle):
                change = f"{name} {shown(own[name])} in place of {shown(values)}"
                yield f"the update of {base.parameters[key].name} uses {change}"


def differences(base: Recording, arm: Recording) -> Iterator[tuple[int, str]]:
    """Yield a clause for each setting that differs, with the index of its step."""
    for number, (a, b) in enumerate(zip(base.steps, arm.steps, strict=False)):
        # A schedule may stand still in a step that a GradScaler skips.
        if distances.overflowed(a, base) != distances.overflowed(b, arm):
            return
        yield from ((number, clause) for clause in _in_step(a, b, base))
