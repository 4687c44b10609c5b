"""Count the samples and the tokens in one process's steps, from what the observer added up.

The outermost module's inputs give the count, and the DataLoader checks it. If the two cannot be
reconciled, or the axis of the samples is not clear, there is no figure.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from mltrace.formats.observer import ModelWork, ObserverPart, Process, Span

# Two counts agree within this share: a loader may fetch ahead.
_AGREEMENT = 0.05
# The loader's samples must be known for this share of the steps. A cache, for one, hides batches.
_MIN_COUNTED_SHARE = 0.9
# A model with less than this share of the main one's work is only a helper, such as a head.
_MIN_WEIGHT_SHARE = 0.25
# If the first axis changes its length in more of the calls, it may hold nodes or positions.
_MAX_RESIZED_SHARE = 0.25
# A batch whose samples are packed has no more rows than this, on average.
_MAX_PACKED_ROWS = 1.5
# A mean is rounded to this many decimals, so that equal counts give a whole number.
_DIGITS = 6
# A loop generates if this share of its calls looks so. Other lengths also grow by one at times.
_DECODING_SHARE = 0.7
# Ids look padded if this share of them is in runs. More than that is a benchmark's constant input.
_RUNS_SHARES = (0.02, 0.995)
# The GPU may never report the padding of the last few spans.
_MIN_CHECKED_SHARE = 0.5


class Doubt(StrEnum):
    """Why the samples were not counted."""

    DISAGREEMENT = "the model's input and the DataLoader's batch do not hold the same samples"
    AXIS = "it is not clear which axis of the model's input holds the samples"
    PASSES = "a step calls the model several times, perhaps on the same samples"
    SHARING = "it is not known which ranks share a batch"
    DECODING = "each step continues the same samples"


class Work(NamedTuple):
    """The work in a mean step. What was not counted is None."""

    samples: float | None = None
    # Whether a model's input showed the samples. Otherwise only the DataLoader did.
    is_from_model: bool = False
    doubt: Doubt | None = None
    tokens: float | None = None
    # The share of the positions that are padding.
    padding: float | None = None
    is_generation: bool = False
    # Whether the ids look padded, although the model does not show by what.
    hides_padding: bool = False
    # The share of the steps in which the models' inputs were counted.
    counted_share: float = 1

    def times(self, steps: float) -> "Work":
        return self._replace(
            samples=self.samples and steps * self.samples,
            tokens=self.tokens and steps * self.tokens,
        )


class _Loaded(NamedTuple):
    """What the DataLoader delivers in a mean step. The last two are of a batch's first tensor."""

    batches: float
    samples: float
    rows: float
    elements: float


def _agree(first: float, second: float) -> bool:
    return bool(first) and math.isclose(first, second, rel_tol=_AGREEMENT)


def _loaded(spans: Sequence[tuple[Span, int]]) -> _Loaded | None:
    counted = [(span, steps) for span, steps in spans if span.batches and span.samples is not None]
    steps = sum(steps for _, steps in counted)
    if steps < _MIN_COUNTED_SHARE * sum(steps for _, steps in spans):
        return None
    batches = sum(span.batches for span, _ in counted)
    per_step = batches / steps
    if per_step < 1 - _AGREEMENT:
        return None
    if _agree(per_step, round(per_step)):
        per_step = round(per_step)
    samples = per_step * sum(span.samples or 0 for span, _ in counted) / batches
    with_shapes = _counted(counted)
    each = per_step / (sum(factor * span.batches for span, factor in with_shapes) or 1)
    return _Loaded(per_step, samples, *(each * _mean(with_shapes, n) for n in ("rows", "elements")))


def _counted(spans: Sequence[tuple[Span, int]]) -> list[tuple[Span, float]]:
    """Return the spans whose work was counted, each with what its totals add to a mean step.

    Such a span also stands for the uncounted ones that follow it.
    """
    found: list[tuple[Span, float]] = []
    all_steps = following = 0
    for span, steps in reversed(spans):
        following += steps
        if span.is_counted:
            found.append((span, following / steps))
            all_steps, following = all_steps + following, 0
    return [(span, factor / all_steps) for span, factor in found]


def _mean(counted: Sequence[tuple[Span, float]], name: str) -> float:
    return sum(factor * span.work.get(name, 0) for span, factor in counted)


def _models(counted: Sequence[tuple[Span, float]]) -> dict[str, ModelWork]:
    """Return the work of each model in a mean step, with the busiest model first."""
    totals: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for span, factor in counted:
        for name, fields in span.models.items():
            for key, value in fields.items():
                is_count = key in ModelWork._field_defaults
                totals[name][key] = totals[name].get(key, 0) + factor * value if is_count else value
    models = {
        name: ModelWork(*(round(fields.get(key, 0), _DIGITS) for key in ModelWork._fields))
        for name, fields in totals.items()
    }
    # In a training, the calls without gradients are a teacher's or a rollout's.
    trained = {name: model for name, model in models.items() if model.has_gradients}
    has_trained = any(model.calls >= _MIN_COUNTED_SHARE for model in trained.values())
    if has_trained and _mean(counted, "backwards"):
        models = trained
    return dict(sorted(models.items(), key=lambda item: -item[1].weight))


def _gets_whole_batches(model: ModelWork, loaded: _Loaded) -> bool:
    """Return whether it gets them in another shape, one sample at a time, or more than once."""
    if _agree(model.rows, loaded.rows):
        # The rows are nodes, or one packed row. But a collate function may also drop some samples.
        return not _MAX_PACKED_ROWS * loaded.batches < model.rows < loaded.samples
    lengths = (model.rows, model.columns) if model.unclear else (model.rows,)
    each_is_whole = any(_agree(n / model.calls, loaded.samples / loaded.batches) for n in lengths)
    return (
        _agree(model.elements, loaded.elements)
        or (each_is_whole and model.calls >= (1 - _AGREEMENT) * loaded.batches)
        or _agree(model.calls, loaded.samples)
    )


def _checked_samples(models: Sequence[ModelWork], loaded: _Loaded) -> float | None:
    """Return the samples of a step, if the models' inputs can be told from the loader's batches."""
    for model in models:
        if _agree(model.rows, loaded.samples):
            return model.rows
        if _gets_whole_batches(model, loaded):
            return loaded.samples
    main = models[0]
    is_part = _agree(loaded.rows, loaded.samples) and main.rows < loaded.samples
    has_its_rows = is_part and _agree(main.elements / main.rows, loaded.elements / loaded.rows)
    return main.rows if has_its_rows else None


def _own_samples(models: Sequence[ModelWork], passes: float) -> float | Doubt:
    """Return the samples of a step by the models alone. A step has so many passes over a batch."""
    clear = [m for m in models if not m.unclear and m.resized <= _MAX_RESIZED_SHARE * m.calls]
    if models[0] not in clear:
        return Doubt.AXIS
    # More calls may be those of a recurrent cell, or of a model that sees each sample twice.
    counts = [model.samples for model in clear if model.calls <= (1 + _AGREEMENT) * passes]
    each = [model.samples / model.calls for model in clear]
    if not counts:
        return Doubt.PASSES
    # A GAN's discriminator sees each batch three times, and its generator once.
    is_one_batch = _agree(min(each), max(each)) or _agree(min(counts), max(counts))
    return min(counts) if is_one_batch else Doubt.AXIS


def _samples(models: Sequence[ModelWork], loaded: _Loaded | None, passes: float) -> Work:
    least_weight = _MIN_WEIGHT_SHARE * models[0].weight if models else 0
    readable = [model for model in models if model.rows and not model.opaque]
    if not readable or readable[0].weight < least_weight:
        return Work(loaded.samples if loaded else None)
    if loaded:
        samples = _checked_samples(readable, loaded)
        return Work(samples, True, None if samples else Doubt.DISAGREEMENT)
    others = (m for m in readable[1:] if m.weight >= least_weight and m.calls >= _MIN_COUNTED_SHARE)
    own = _own_samples([readable[0], *others], passes)
    return Work(doubt=own) if isinstance(own, Doubt) else Work(own, True)


def _token_models(models: dict[str, ModelWork]) -> dict[str, ModelWork]:
    """Return the models whose ids are the step's tokens."""
    least_weight = _MIN_WEIGHT_SHARE * next(iter(models.values())).weight
    with_ids = [(name, model) for name, model in models.items() if model.positions]
    whole = {n: m for n, m in with_ids if m.weight >= least_weight and not m.is_embedding}
    # A frozen teacher gets the same ids as the model that is trained.
    whole = {name: model for name, model in whole.items() if not model.is_frozen} or whole
    # A loop may call its layers one by one. The positions and the types have embeddings too.
    embeddings = [(name, model) for name, model in with_ids if model.is_embedding]
    return whole or dict(sorted(embeddings, key=lambda one: (one[1].positions, one[1].padded))[-1:])


def _with_tokens(
    work: Work,
    models: dict[str, ModelWork],
    checked: dict[tuple[str, bool], tuple[int, int]],
    steps: int,
) -> Work:
    """`checked` has the positions whose padding was counted in all the steps, and that padding."""
    main = next(iter(models.values()))
    if main.decoding > _DECODING_SHARE * main.calls:
        if not work.samples or _agree(work.samples, main.rows):
            work = work._replace(samples=None, doubt=Doubt.DECODING)
        return work._replace(
            tokens=main.new_tokens * main.calls / main.decoding, is_generation=True
        )
    takers, padding = _token_models(models), 0.0
    for name, model in takers.items():
        seen, repeated = checked.get((name, False), (0, 0))
        if _RUNS_SHARES[0] * seen < repeated < _RUNS_SHARES[1] * seen:
            return work._replace(hides_padding=True)
        seen, found = checked.get((name, True), (0, 0))
        if seen < _MIN_CHECKED_SHARE * model.padded * steps:
            return work
        padding += model.padded * found / seen if model.padded else 0
    positions = sum(model.positions for model in takers.values())
    if positions <= padding:
        return work
    share = padding / positions if any(model.padded for model in takers.values()) else None
    is_generation = bool(main.generated)
    return work._replace(tokens=positions - padding, padding=share, is_generation=is_generation)


def count(process: Process, spans: Sequence[tuple[Span, int]]) -> Work:
    """Return the mean work of the steps in some spans. Each span comes with its number of steps."""
    loaded = None if ObserverPart.DATA_LOADERS in process.faults else _loaded(spans)
    counted = _counted(spans)
    models = {} if ObserverPart.WORK in process.faults else _models(counted)
    work = _samples(list(models.values()), loaded, max(_mean(counted, "backwards"), 1))
    if not models:
        return work
    checked = process.padding_within([span for span, _ in counted])
    steps = sum(steps for span, steps in spans if span.is_counted)
    work = work._replace(counted_share=steps / sum(steps for _, steps in spans))
    return _with_tokens(work, models, checked, steps)


def of_job(ranks: Sequence[Work], processes: Sequence[Process]) -> Work:
    """Return the work of all ranks, of which those that share a batch count it once."""
    identity = processes[0].identity
    replicas = identity.world_size if identity.data_replicas is None else identity.data_replicas
    replicas = min(replicas, identity.world_size)
    samples = [work.samples for work in ranks if work.samples]
    # Only the first stage of a pipeline gets ids.
    takers = [work for work in ranks if work.tokens]
    job = ranks[0]._replace(samples=None, tokens=None, padding=None)
    if not replicas:
        return job._replace(doubt=Doubt.SHARING) if samples or takers else job
    # If some ranks get their data from another, nothing says how they divide it.
    if len(samples) == len(ranks):
        job = job._replace(samples=replicas * sum(samples) / len(ranks))
    if takers and identity.has_whole_sequences:
        tokens = sum(work.tokens or 0 for work in takers)
        positions = sum((work.tokens or 0) / (1 - (work.padding or 0)) for work in takers)
        padding = None if takers[0].padding is None else 1 - tokens / positions
        job = job._replace(tokens=replicas * tokens / len(takers), padding=padding)
    return job
