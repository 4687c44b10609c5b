"""Match an arm's parameters with the baseline's by their initial weights, whatever their names."""

from dataclasses import replace

from mltrace.features.check.distances import are_close
from mltrace.features.check.recording import Recording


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
