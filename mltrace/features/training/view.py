"""What a comparison says about training: its tradeoffs, and the room for a larger batch."""

from collections.abc import Iterator, Mapping, Sequence

from mltrace.analysis.gpu.headroom import ROOMY_PCT, headroom
from mltrace.comparison.arms import Arm
from mltrace.comparison.compare import Comparison
from mltrace.comparison.confounders import Confounder
from mltrace.comparison.view import Tradeoff, View
from mltrace.features.training import tradeoffs
from mltrace.features.training.model_shapes import CPU_SHAPE
from mltrace.formats.observer import StepKind
from mltrace.record import tag_names

_PEAK_PCT = "gpu/peak_memory_pct"
# What a step is, where it is not an optimizer's.
_STEPS: dict[str, str] = {
    StepKind.BACKWARD: "one backward pass",
    StepKind.FUNCTION: "one call of {}",
    StepKind.BATCH: "one batch of the DataLoader",
    StepKind.FORWARD: "one call of {}",
}
_ORIGINS = {"Tokens": tag_names.TOKENS_PER_STEP_FROM, "Samples": tag_names.SAMPLES_PER_STEP_FROM}


def _memory_line(comparison: Comparison) -> Iterator[str]:
    """Yield the memory finding of the fullest arm, unless the largest batch is estimated."""
    arms = comparison.arms
    fullest = max(arms, key=lambda arm: arm.metrics.get(_PEAK_PCT, 0) if arm.good else 0)
    run = fullest.representative
    peak_pct = run.metrics.get(_PEAK_PCT, ROOMY_PCT)
    text = headroom(peak_pct) if "memory" in run.findings else ""
    if not text or any(finding.name == "largest_batch" for finding in comparison.findings):
        return
    # The report of one run does not know what the rest of its sweep has tried.
    may_be_swept = tradeoffs.batch_sizes_differ(arms) or (len(arms) == 1 and run.sweep)
    if peak_pct < ROOMY_PCT and not may_be_swept:
        text += " Sweep two batch sizes for an estimate of the largest."
    yield f"{fullest.name}: {text}" if len(arms) > 1 else text


class _Training(View):
    def implied_config(self, params: Mapping[str, str]) -> dict[str, str]:
        is_built_in = params.get("script") == "null" and params.get("nproc") != "null"
        return {f"args.{name}": str(size) for name, size in CPU_SHAPE.items() if is_built_in}

    def tradeoffs(
        self, arms: Sequence[Arm], min_effect: float, confounders: Sequence[Confounder]
    ) -> list[Tradeoff]:
        return tradeoffs.find(arms, min_effect, confounders)

    def remarks(self, arms: Sequence[Arm]) -> Iterator[str]:
        kinds = (
            _STEPS[kind].format(arm.tags.get(tag_names.STEP_NAME) or "the model")
            for arm in arms
            if (kind := arm.tags.get(tag_names.STEP_TIME_FROM)) in _STEPS
        )
        if steps := " or ".join(dict.fromkeys(kinds)):
            yield f"A step is {steps}"
        for unit, tag in _ORIGINS.items():
            counted = (arm for arm in arms if f"{unit.lower()}_per_s" in arm.metrics)
            if origins := ", ".join(filter(None, dict.fromkeys(a.tags.get(tag) for a in counted))):
                yield f"{unit} per step from: {origins}"

    def findings(self, comparison: Comparison) -> dict[str, list[str]]:
        return {"memory": list(_memory_line(comparison))}


VIEWS = [_Training()]
