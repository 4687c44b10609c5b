"""Match an arm's parameters with the baseline's by their initial weights, whatever their names."""

import math
from collections.abc import Mapping
from dataclasses import replace

from mltrace.comparison.view import Check
from mltrace.features.check.distances import Kind, Measure, are_close
from mltrace.features.check.recording import Recording

# Two draws from one distribution have norms this close, if they have this many weights.
_SAME_DISTRIBUTION, _MIN_SIZE_FOR_DISTRIBUTION = 0.1, 1000
# Padding a vocabulary or a shard adds at most this share of a model's weights.
_PADDING = 0.003


def trained(recording: Recording) -> list[str]:
    """Return the keys of the parameters that got a gradient."""
    steps = recording.steps
    return [key for key in recording.parameters if any(key in step.tensors for step in steps)]


def match(base: Recording, arm: Recording) -> dict[str, str]:
    """Return the baseline's key for each of the arm's that has a counterpart.

    Of parameters that start alike, as norms do, those of one name go together, and then the order
    decides.
    """
    keys: dict[str, str] = {}
    free = dict(base.parameters)
    for needs_name in (True, False):
        for key, own in arm.parameters.items():
            candidates = (
                other_key
                for other_key, other in free.items()
                if other.size == own.size
                and (other.name == own.name or not needs_name)
                and are_close(other.weights, own.weights)
            )
            if key not in keys and (found := next(candidates, None)):
                keys[key] = found
                del free[found]
    return keys


def with_keys(arm: Recording, keys: dict[str, str]) -> Recording:
    """Return the arm's recording under the baseline's keys, without the unmatched parameters."""
    steps = [
        replace(
            step,
            tensors={keys[key]: each for key, each in step.tensors.items() if key in keys},
            updates={keys[key]: each for key, each in step.updates.items() if key in keys},
            stale=keys.get(step.stale, ""),
            settings=[(each, [keys[k] for k in own if k in keys]) for each, own in step.settings],
        )
        for step in arm.steps
    ]
    parameters = {keys[key]: each for key, each in arm.parameters.items() if key in keys}
    return replace(arm, steps=steps, parameters=parameters)


def without_warm_up(own: Recording, other: Recording) -> Recording:
    """Leave out the calls that one inference loop makes before the other's first batch."""
    hashes = [step.data.hashes for step in own.steps]
    wanted = other.steps[0].data.hashes
    if wanted not in hashes:
        return own
    # A warm-up may also repeat the first batch.
    theirs = next((n for n, s in enumerate(other.steps) if s.data.hashes != wanted), None)
    first = hashes.index(wanted)
    ours = next((n for n in range(first, len(hashes)) if hashes[n] != wanted), None)
    return replace(own, steps=own.steps[max(first, ours - theirs if ours and theirs else 0) :])


def other_model(base: Recording, arm: Recording, keys: Mapping[str, str]) -> Check | None:
    """Return a verdict if the arms' parameters do not match."""
    extra = [arm.parameters[key] for key in trained(arm) if key not in keys]
    lacking = [base.parameters[k] for k in trained(base) if k not in keys.values()]
    if not (extra or lacking):
        return None
    if not (extra and lacking):
        has, others = ("also trains", extra) if extra else ("does not train", lacking)
        more = f" and {len(others) - 1} more" if others[1:] else ""
        return Check.different(f"From step 1 on, it {has} {others[0].name}{more}.")
    sizes = [sum(each.size for each in r.parameters.values()) for r in (arm, base)]
    if [each.size for each in extra] == [each.size for each in lacking]:
        for own, other in zip(extra, lacking, strict=True):
            is_alike = math.isclose(own.weights[0], other.weights[0], rel_tol=_SAME_DISTRIBUTION)
            if not is_alike and (own.size >= _MIN_SIZE_FOR_DISTRIBUTION or not other.weights[0]):
                return Check.different(f"At step 1, it starts from other weights in {own.name}.")
        return Check.unknown(
            f"It draws other initial weights, as in {extra[0].name}, so no step can be compared. "
            "Build the model in the same way in both, or load the same checkpoint."
        )
    if math.isclose(*sizes, rel_tol=_PADDING):
        losses = " and ".join(f"{r.steps[0].loss:.6g}" for r in (arm, base) if r.steps[0].loss)
        return Check.unknown(
            "Its parameters are fused, padded or sharded in another way, so no gradient can be "
            f"compared. The first losses are {losses or 'not known'}."
        )
    return Check.different(
        "It is another model: it trains {:,} weights in place of {:,}.".format(*sizes)
    )


def noise_of(recording: Recording, base: Recording, bits: int) -> dict[str, float]:
    """Return a recording's noise under the baseline's keys, if it is of the same model."""
    noise = recording.noise.get(str(bits))
    if not noise or recording is base:
        return noise or {}
    keys = match(base, recording) | {"": ""}
    if not set(trained(base)) <= set(keys.values()):
        return {}
    measures = ((name.partition(" "), value) for name, value in noise.items())
    return {
        str(Measure(Kind(k), keys[key])): value for (k, _, key), value in measures if key in keys
    }
