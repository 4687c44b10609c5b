"""Compare the rows that two arms gave their models."""

import math

from mltrace.comparison.view import Check
from mltrace.features.check.recording import Data, Recording

# Two steps had the same data if this share of their rows is the same. A cast changes a few hashes.
_SAME_SHARE = 0.9
# An arm repeats rows if its share of distinct ones is below this share of the baseline's.
_REPEATS_BELOW = 0.8
# If one loader gave this much fewer rows for the same steps, its rows are of another kind.
_SAME_READING = 0.4


def _are_same(a: Data, b: Data) -> bool:
    common = len(set(a.hashes) & set(b.hashes))
    return common >= _SAME_SHARE * max(len(a.hashes), len(b.hashes))


def _pairs(base: Recording, arm: Recording) -> list[tuple[int, Data, Data]]:
    """Return the steps, counted from 1, in which both arms' data were seen."""
    steps = enumerate(zip(base.steps, arm.steps, strict=False), 1)
    return [(n, a.data, b.data) for n, (a, b) in steps if a.data.rows and b.data.rows]


def _repeats(base: Recording, arm: Recording) -> Check | None:
    """Return a verdict if the arm sees rows again where the baseline sees new ones."""
    seen: tuple[set[int], set[int]] = set(), set()
    for number, *both in _pairs(base, arm):
        shares = []
        for known, each in zip(seen, both, strict=True):
            new = len(set(each.hashes) - known) / (len(each.hashes) or 1)
            shares.append(new * each.distinct_rows / each.rows)
            known.update(each.hashes)
        if shares[0] > _SAME_SHARE and shares[1] < _REPEATS_BELOW * shares[0]:
            return Check.different(
                f"At step {number}, the data differ: {1 - shares[1]:.0%} of its rows are repeats, "
                f"and {1 - shares[0]:.0%} of the baseline's."
            )
    return None


def _other_size(number: int, a: Data, b: Data) -> Check | None:
    # Rows may be positions in a sequence, and splitting a batch may change its padding.
    if a.elements == b.elements or (a.rows == b.rows and (a.calls != b.calls or _are_same(a, b))):
        return None
    if a.rows == b.rows:
        sizes = f"{b.elements:,} values in place of {a.elements:,}"
    else:
        sizes = f"{b.rows:,} rows in place of {a.rows:,}"
    return Check.different(
        f"At step {number}, the data differ: its batch has another size, {sizes}."
    )


def other_batch(base: Recording, arm: Recording) -> Check | None:
    """Return a verdict if the first step has another number of rows."""
    pairs = _pairs(base, arm)
    return _other_size(*pairs[0]) if pairs and pairs[0][1].rows != pairs[0][2].rows else None


def _is_dealt_differently(base: Recording, arm: Recording) -> bool:
    a, b = base.steps[0].data, arm.steps[0].data
    return (base.ranks, base.stream_workers, a.calls) != (arm.ranks, arm.stream_workers, b.calls)


def difference(base: Recording, arm: Recording, last: int) -> Check | None:
    """Return a verdict if the data differ by the step with this index."""
    for number, a, b in _pairs(base, arm):
        if number > last + 1:
            break
        if a.rows != b.rows and (found := _other_size(number, a, b)):
            return found
        is_transposed_split = a.rows != b.rows and a.elements == b.elements
        has_repeats = b.distinct_rows < a.distinct_rows * _REPEATS_BELOW
        if has_repeats or not (_are_same(a, b) or is_transposed_split):
            if found := _repeats(base, arm):
                return found
            if _is_dealt_differently(base, arm):
                return later_difference(base, arm) or Check.unknown(
                    f"From step {number} on, its ranks, workers or micro-batches draw other rows, "
                    "so the results cannot be compared. It repeats no rows, and its batch has the "
                    "same size.",
                )
            text = f"At step {number}, the data differ: the model receives other rows."
            return _other_size(number, a, b) or Check.different(text)
    return None


def certain_difference(base: Recording, arm: Recording) -> Check | None:
    """Return a difference that needs no gradient to confirm it, as a mere change of form would."""
    pairs = _pairs(base, arm)
    if pairs and base.parameters and _are_same(*pairs[0][1:]):
        return difference(base, arm, len(base.steps))
    return other_batch(base, arm) or _repeats(base, arm)


def may_be_warm_up(own: Recording, other: Recording) -> bool:
    """Return whether one inference loop has yet to begin on the data that the other reads."""
    ours, theirs = ({tuple(step.data.hashes) for step in each.steps} for each in (own, other))
    # A loop that reads new batches, but computes on the first, has a fault.
    lags = own.rows_read <= other.rows_read / 2
    is_made_up = ours.isdisjoint(theirs) and not own.rows_read and other.rows_read > 0
    return (lags and len(ours) == 1 < len(theirs) and ours != {()}) or is_made_up


def may_be_fed_back(base: Recording, arm: Recording, step: int) -> bool:
    return (
        step > 0
        and base.steps[step].data.rows == arm.steps[step].data.rows
        and not _repeats(base, arm)
    )


def later_difference(base: Recording, arm: Recording) -> Check | None:
    """Return a verdict if the data differ in what the first steps' gradients do not show."""
    # Ranks that split the model rightly share a batch. Replicas that do only repeat their work.
    if arm.ranks > base.ranks and not arm.is_sharded and (found := _repeats(base, arm)):
        return found
    if arm.workers_draw_alike and not base.workers_draw_alike:
        return Check.different(
            "From step 2 on, the data differ: its workers draw the same numbers."
        )
    # drop_last, and a sampler that pads, change an epoch by less than a step.
    slack = max(base.steps[0].data.rows, arm.steps[0].data.rows, 1)
    if not math.isclose(base.rows_read, arm.rows_read, rel_tol=_SAME_READING):
        return None
    sizes = base.epoch_rows, arm.epoch_rows
    if all(sizes) and abs(sizes[0] - sizes[1]) >= 2 * slack:
        place = f"After step {min(sizes) // slack}, the data differ: an epoch"
        return Check.different(f"{place} has {sizes[1]:,} rows in place of {sizes[0]:,}.")
    for number, (a, b) in enumerate(zip(base.epochs, arm.epochs, strict=False), 1):
        place = f"After step {(number - 1) * a.rows // slack}, the data differ: epoch {number}"
        if abs(a.new_rows - b.new_rows) > 2 * slack + (1 - _REPEATS_BELOW) * a.rows:
            return Check.different(
                f"{place} has {b.new_rows:,} new rows in place of {a.new_rows:,}."
            )
        if a.repeats_order != b.repeats_order:
            whose = "this arm" if b.repeats_order else "the baseline"
            return Check.different(f"{place} repeats the order of epoch 1 only in {whose}.")
    return None
