"""Find what slows a step down, in its profile. Each finding has its evidence and a next step."""

from collections.abc import Callable, Iterable

from mltrace.features.traces import classes, modules
from mltrace.features.traces.profile import Profile, Row, by_class
from mltrace.record.findings import FEED_ADVICE, Finding

# A cause is worth a finding from this share of a step.
_NOTABLE, _LARGE = 0.05, 0.2
_NOTABLE_COMMUNICATION, _NOTABLE_COPIES = 0.1, 0.01
# This many waits in a step are a finding even if their cost is not known, and explain idle time
# better than the number of launches does.
_MANY_SYNCS = 5
_MANY_LAUNCHES = 100
_NOTABLE_UNALIGNED, _NOTABLE_WAIT = 0.02, 0.1
# The most time that the host plausibly takes to launch a kernel, Python included.
LAUNCH_S = 100e-6


def _share(profile: Profile, seconds: float) -> str:
    whole = "a step" if profile.steps else "the trace"
    return f"{round(1000 * seconds, 2):,g} ms ({seconds / profile.step_s:.0%} of {whole})"


def _seconds(rows: Iterable[Row], work_class: str) -> float:
    return sum(row.seconds for row in rows if row.work_class == work_class)


def _waiting_for_host_s(profile: Profile) -> float:
    return profile.idle_s - profile.idle_for_data_s


def commonest_sync(profile: Profile) -> str:
    """Return words such as ", most often at train.py:41", or nothing if no line is known."""
    lines = profile.sync_lines
    return f", most often at {max(lines, key=lambda line: lines[line])}" if lines else ""


def _host_waits(profile: Profile) -> str | None:
    idle_s = _waiting_for_host_s(profile)
    if profile.is_fitted and profile.syncs >= 1 and idle_s >= _NOTABLE * profile.step_s:
        cost = f", and the GPU is idle for {_share(profile, idle_s)}"
    elif not profile.is_fitted and profile.steps and profile.syncs >= _MANY_SYNCS:
        cost = ""
    else:
        return None
    times = "once" if profile.syncs == 1 else f"{round(profile.syncs, 1):,g} times"
    return Finding(
        f"The host waits for the GPU {times} a step{commonest_sync(profile)}{cost}. Keep values on "
        "the GPU and read them rarely, as .item(), float() and .cpu() all wait; and copy to the "
        "GPU with non_blocking=True.",
        cost_s=idle_s if cost else None,
        syncs=profile.syncs,
    )


def _small_launches(profile: Profile) -> str | None:
    idle_s = _waiting_for_host_s(profile)
    if not profile.is_fitted or profile.launches < _MANY_LAUNCHES or profile.syncs >= _MANY_SYNCS:
        return None
    could_be_launches = profile.step_s - profile.idle_for_data_s <= LAUNCH_S * profile.launches
    if idle_s < _LARGE * profile.step_s or not could_be_launches:
        return None
    commonest = max(by_class(profile.compute_rows), key=lambda row: row.calls)
    advice = "Use torch.compile or CUDA graphs, or raise the batch size."
    if commonest.work_class == classes.OPTIMIZER:
        advice = f"{commonest.calls:,.0f} are the optimizer's: give it fused=True or foreach=True."
    return Finding(
        f"The host cannot launch kernels fast enough: a step has {profile.launches:,.0f} launches "
        f"of {1e6 * profile.compute_s / profile.launches:.0f} us on average, and the GPU is idle "
        f"for {_share(profile, idle_s)}. {advice}",
        cost_s=idle_s,
        launches=profile.launches,
    )


def _exposed_communication(profile: Profile) -> str | None:
    if profile.communication_s < _NOTABLE_COMMUNICATION * profile.step_s:
        return None
    return Finding(
        f"Communication that compute does not hide takes {_share(profile, profile.communication_s)}"
        ", which includes waiting for other ranks. Look for a slow rank; otherwise raise the batch "
        "size, accumulate gradients under no_sync(), or tune the buckets.",
        cost_s=profile.communication_s,
    )


def _pageable_copies(profile: Profile) -> str | None:
    rows = [r for r in profile.rows if r.work_class == classes.COPY and "Pageable" in r.kernel]
    seconds = _seconds(rows, classes.COPY)
    if not rows or seconds < _NOTABLE_COPIES * profile.step_s:
        return None
    return Finding(
        f"Copies from or to pageable memory take {_share(profile, seconds)}, and block the host. "
        "Give the DataLoader pin_memory=True, and copy with non_blocking=True.",
        cost_s=seconds,
    )


def _fp32_matmuls(profile: Profile) -> str | None:
    seconds = _seconds(profile.rows, classes.FP32_MATMUL)
    if not seconds or seconds < _NOTABLE * profile.step_s:
        return None
    return Finding(
        f"Matmuls in fp32, which do not use the tensor cores, take {_share(profile, seconds)}. Use "
        "autocast with bf16, or allow TF32 with torch.set_float32_matmul_precision('high').",
        cost_s=seconds,
    )


def _unfused_attention(profile: Profile) -> str | None:
    seconds = _seconds(profile.rows, classes.UNFUSED_ATTENTION)
    if not profile.on_gpu or not seconds or seconds < _NOTABLE * profile.step_s:
        return None
    return Finding(
        f"Attention runs as separate matmuls and a softmax, which take {_share(profile, seconds)}. "
        "Use scaled_dot_product_attention; in transformers, attn_implementation='sdpa'.",
        cost_s=seconds,
    )


def _unaligned_shapes(profile: Profile) -> str | None:
    shapes = [shape for shape in profile.flops.shapes if shape.cost.unaligned]
    shapes = [shape for shape in shapes if shape.cost.unaligned == shapes[0].cost.unaligned]
    seconds = sum(shape.seconds for shape in shapes)
    if not (profile.on_gpu and shapes) or seconds < _NOTABLE_UNALIGNED * profile.step_s:
        return None
    size = shapes[0].cost.unaligned
    if_fp32 = ", once they run in TF32 or bf16" if shapes[0].cost.dtype == "fp32" else ""
    where = modules.listed(shapes[0].modules, modules.names(profile, are_summed=True))
    return Finding(
        f"A dimension of {size:,}{f' in {where}' if where else ''} is badly aligned, which rules "
        f"out the tensor cores' fastest kernels. Its calls take {_share(profile, seconds)}. "
        f"Pad it to a multiple of 64, such as {size + -size % 64:,}{if_fp32}.",
        cost_s=seconds,
        size=size,
    )


def _many_calls(profile: Profile) -> str | None:
    """Name a module whose loop makes most of a step's calls, each of which is short."""
    places = [place for place in profile.fitted_places if not place.is_compiled]
    total = round(sum(place.calls for place in places))
    names = modules.names(profile, are_summed=True)
    for name, path in {names[path]: path for path in profile.looping}.items():
        own = [place for place in places if names.get(place.module) == name]
        count, seconds = round(sum(p.calls for p in own)), sum(p.seconds for p in own)
        cost_s = _waiting_for_host_s(profile) if profile.on_gpu else seconds
        is_costly = profile.is_fitted and cost_s >= _LARGE * profile.step_s
        is_most = count >= max(total / 2, 2 * _MANY_LAUNCHES)
        if is_costly and is_most and seconds <= LAUNCH_S * count:
            what = "kernels" if profile.on_gpu else "calls of operators"
            return Finding(
                f"The module {name or 'at the top of the model'} ({profile.modules[path]}) seems "
                f"to loop in Python. It has {count:,} of a step's {total:,} {what}, and takes "
                f"{_share(profile, seconds)}. Work on the whole tensor instead, if you can.",
                cost_s=seconds,
                calls=count,
            )
    return None


def _data_wait(profile: Profile) -> str | None:
    if not profile.is_fitted or profile.idle_for_data_s < _NOTABLE_WAIT * profile.step_s:
        return None
    return Finding(
        f"Waiting for the DataLoader takes {_share(profile, profile.idle_for_data_s)}. "
        + FEED_ADVICE,
        cost_s=profile.idle_for_data_s,
    )


_RULES: dict[str, Callable[[Profile], str | None]] = {
    "host_waits": _host_waits,
    "small_launches": _small_launches,
    "exposed_communication": _exposed_communication,
    "pageable_copies": _pageable_copies,
    "fp32_matmuls": _fp32_matmuls,
    "unfused_attention": _unfused_attention,
    "unaligned_shapes": _unaligned_shapes,
    "many_calls": _many_calls,
    "data_wait": _data_wait,
}


def find(profile: Profile) -> dict[str, str]:
    """Return the text of each finding, by its name."""
    texts = {name: rule(profile) for name, rule in _RULES.items()} if profile.step_s else {}
    return {name: text for name, text in texts.items() if text}
