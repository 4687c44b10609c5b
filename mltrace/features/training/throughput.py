"""Add a step's samples and tokens to its time, from the most trusted place that has them."""

import math
from dataclasses import replace

from mltrace.analysis.training import Training
from mltrace.features.training.phases import Speed
from mltrace.record import tag_names
from mltrace.record.notes import Note, why_no

# The Trainer's closing speeds have three decimals, so one below this has too few digits.
_ROUNDING, _MIN_CLOSING_SPEED = 0.0005, 0.05
# The share by which its other closing figures may be off, and by which its steps may be unknown.
_CLOSING_ERROR, _MAX_STEPS_SPREAD = 0.0015, 0.01
_SAMPLED = "The steps are so short that the tokens were counted in only {:.0%} of them."
_HIDDEN_PADDING = (
    "No tokens_per_s: runs of equal ids may be padding, and the model has neither an attention "
    "mask nor a padding id. Set tokens_per_step."
)
_FROM_MODEL = "the model's input"
# The step's two times, by what the name of a rate ends in.
_TIMES = {"per_s": "step_time_s", "with_pauses_per_s": "step_time_with_pauses_s"}


def _rates(speed: Speed, unit: str, count: float) -> dict[str, float]:
    times = {end: speed.metrics[time] for end, time in _TIMES.items() if time in speed.metrics}
    return {f"{unit}_per_step": count} | {f"{unit}_{end}": count / s for end, s in times.items()}


def added_to(speed: Speed, training: Training, may_accumulate: bool = False) -> Speed:
    hints, work = training.hints, speed.work
    tokens = hints.tokens_per_step or work.tokens
    if tokens:
        origin = tag_names.TOKENS_GIVEN if hints.tokens_per_step else _FROM_MODEL
        if work.is_generation and not hints.tokens_per_step:
            origin = "the generated text"
        tags = speed.tags | {tag_names.TOKENS_PER_STEP_FROM: origin}
        speed = replace(speed.adding(_rates(speed, "tokens", tokens)), tags=tags)
    if work.tokens and work.counted_share < 1:
        speed = speed.adding({}, _SAMPLED.format(work.counted_share))
    if work.hides_padding and not tokens:
        speed = speed.adding({}, why_no("tokens_per_s", _HIDDEN_PADDING))
    if work.padding is not None:
        speed = speed.adding({"padding_pct": 100 * work.padding})
    candidates = {
        tag_names.SAMPLES_GIVEN: hints.samples_per_step,
        "the log's global batch size": training.log.global_batch,
        _FROM_MODEL: work.samples if work.is_from_model else None,
        "the Trainer's closing figures": _samples_from_closing_figures(training),
        "the DataLoader": work.samples,
        tag_names.SAMPLES_FROM_BS: None if may_accumulate or work.doubt else hints.global_batch,
    }
    for origin, samples in candidates.items():
        if samples:
            tags = speed.tags | {tag_names.SAMPLES_PER_STEP_FROM: origin}
            return replace(speed.adding(_rates(speed, "samples", samples)), tags=tags)
    reason = "a step may take several batches" if may_accumulate else hints.no_global_batch
    text = f"No samples_per_s: {work.doubt or reason}. Set samples_per_step."
    note = Note(text, metrics=("samples_per_s", "samples_per_step"))
    return speed.adding({}, note) if speed.steady and not tokens else speed


def _samples_from_closing_figures(training: Training) -> float | None:
    """Return the samples per step that the Trainer's closing speeds imply."""
    reported, steps = training.log.reported, training.log.trainer.total_steps()
    per_second = reported.get("reported/train_samples_per_second", 0)
    if steps is None or not _MIN_CLOSING_SPEED <= per_second < math.inf:
        return None
    spread = steps.high / steps.low - 1
    if spread > _MAX_STEPS_SPREAD:
        return None
    samples = per_second * reported["reported/train_runtime"] / ((steps.low + steps.high) / 2)
    tolerance = samples * (_CLOSING_ERROR + _ROUNDING / per_second + spread / 2)
    # With four digits, 4,096 may come out as 4,094. Prefer whole batches, then whole samples.
    for unit in (training.hints.global_batch or 1, 1):
        rounded = round(samples / unit) * unit
        if abs(rounded - samples) <= tolerance:
            return rounded
    return samples
