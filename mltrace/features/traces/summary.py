"""Put one profile into words, and render it for a terminal."""

from collections.abc import Iterator, Sequence

from mltrace.features.traces import findings, tables
from mltrace.features.traces.profile import MAX_FLOPS_ERROR, Gap, Phase, Profile
from mltrace.report.layout import cell, columns
from mltrace.wording import listing, one_line

HEADING = "Profile"
_NOTABLE_CUT = 0.1
# A type's peak is named if a shape of it takes this share of the longest shape's time.
_NOTABLE_TYPE = 0.05
_NAMED_KERNELS = 3


def _basis(profile: Profile) -> str:
    if not profile.steps:
        return "The figures are of the whole trace, as it shows no steps."
    steps = f"the mean of {profile.steps} traced steps" if profile.steps > 1 else "one traced step"
    if not profile.is_fitted:
        return f"The figures are of {steps}, with the profiler's own cost."
    step_ms = cell(1000 * profile.step_s)
    text = f"The figures are of {steps}, fitted to an untraced step of {step_ms} ms."
    if profile.cut_s >= _NOTABLE_CUT * profile.step_s:
        text += " The profiler slowed the operators, so the phases and modules are cut to fit."
    return text


def _placement(profile: Profile) -> Iterator[str]:
    places = profile.fitted_places
    total_s = sum(place.seconds for place in places)
    if profile.modules and total_s:
        placed_s = sum(p.seconds for p in places if p.module or p.phase is Phase.OPTIMIZER)
        yield f"{placed_s / total_s:.1%} of the busy time belongs to a module or the optimizer."
    compiled_s = sum(p.seconds for p in places if p.is_compiled and p.phase is not Phase.OPTIMIZER)
    if compiled_s:
        yield (
            f"{compiled_s / total_s:.1%} of the busy time is in compiled code, which counts as a "
            "whole for the module that was compiled or that calls it, if there is one. To see the "
            "layers within, trace the job without torch.compile."
        )


def _why_no_flops(profile: Profile) -> str:
    uncounted = profile.flops.uncounted
    share = f"{profile.uncounted_share:.0%} of the compute time"
    if uncounted[0].gap is Gap.NO_SHAPES:
        return (
            "the trace has no shapes. Record it with profiler.shapes=true, or record_shapes=True."
        )
    if uncounted[0].gap is Gap.GRAPHS:
        return f"CUDA graphs hide the shapes of {share}. Trace the job without them."
    names = listing(each.name for each in uncounted[:_NAMED_KERNELS])
    return f"there is no formula for work that takes {share}, mostly {names}."


def _rate(profile: Profile, flops: float) -> str:
    if not profile.is_fitted:
        return "Its rate and MFU need the time of an untraced step."
    if profile.flops.error > MAX_FLOPS_ERROR:
        return (
            f"There is no rate or MFU: the steps differ, so their mean is only known to within "
            f"{profile.flops.error:.0%}. Raise profiler.steps."
        )
    rate = f"That is {cell(flops / profile.step_s / 1e12)} TFLOP/s"
    if not profile.on_gpu:
        return f"{rate}."
    shapes = [shape for shape in profile.flops.shapes if shape.model_calls]
    types = dict.fromkeys(shape.cost.dtype for shape in shapes)
    device = profile.device or "this GPU"
    if profile.card is None or profile.mfu_pct is None:
        return f"{rate}. There is no MFU, as the peak of {device} in {listing(types)} is not known."
    notable = [s for s in shapes if s.seconds >= _NOTABLE_TYPE * shapes[0].seconds]
    types = dict.fromkeys(shape.cost.dtype for shape in notable)
    peaks = listing(f"{profile.card.flops_per_s(t) / 1e12:,.0f} TFLOP/s in {t}" for t in types)
    return f"{rate}, an MFU of {profile.mfu_pct:.1f}%. The dense peak of {device} is {peaks}."


def _amount(flops: float) -> str:
    return f"{cell(flops / 1e12)} TFLOP" if flops >= 1e12 else f"{cell(flops / 1e9)} GFLOP"


def _flops(profile: Profile) -> Iterator[str]:
    flops, shapes = profile.model_flops, profile.flops.shapes
    if flops is None:
        if profile.flops.uncounted:
            yield f"No FLOPs and no MFU: {_why_no_flops(profile)}"
        return
    whole = "A step" if profile.steps else "The trace"
    yield f"{whole} does {_amount(flops)}. {_rate(profile, flops)}"
    if any(shape.cost.is_causal for shape in shapes):
        yield "Causal attention counts in full."
    if more := sum(shape.cost.flops * (shape.calls - shape.model_calls) for shape in shapes):
        yield f"Recomputed activations and the optimizer add {_amount(more)}, which does not count."
    if any(place.is_compiled for place in profile.places):
        yield "Activations that compiled code recomputes count too."


def sentences(profile: Profile) -> list[str]:
    """Return what the tables rest on, how much of the time they place, and the FLOPs."""
    return [one_line(text) for text in (_basis(profile), *_placement(profile), *_flops(profile))]


def without_findings(profile: Profile, more: Sequence[str] = ()) -> str:
    parts = [
        f"{table.heading}\n{columns(table.titles, table.rows, table.text_columns)}"
        for table in tables.of_profile(profile)
    ]
    return "\n\n".join([*parts, "\n- ".join([HEADING, *sentences(profile), *more])])


def as_text(profile: Profile) -> str:
    found = findings.find(profile).values()
    return without_findings(profile) + ("\n- ".join(["\n\nFindings", *found]) if found else "")
