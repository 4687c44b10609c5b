"""Charts of how a run went: its loss, and its use of the GPUs over time."""

from collections.abc import Iterator, Sequence

from mltrace.comparison.compare import Comparison
from mltrace.comparison.losses import data_per_step, in_job_steps
from mltrace.formats.logs.observations import LOSS
from mltrace.report.plots.arms import PlottedArm, choose, legend
from mltrace.report.plots.chart import Chart

_GPU_LABELS = {"util_pct": "busy, %", "memory_mib": "memory, MiB", "power_w": "power, W"}
# These are translucent, so that they are pale on a white page and dim on a dark one.
_PHASE_COLORS = {"start-up": "#8c959f38", "warm-up": "#f0a01e48", "steady": "#2ca04a40"}


def losses(_: Comparison, arms: Sequence[PlottedArm]) -> Iterator[Chart]:
    chart = Chart("Loss")
    arms = choose(chart, [arm for arm in arms if LOSS in arm.overview["series"]])
    if not arms:
        return
    (panel,) = chart.panels([""])
    unit, per_step = data_per_step([arm.entry.arm for arm in arms])
    if len(set(per_step)) == 1:
        unit, per_step = "step", [1] * len(arms)
    for index, arm in enumerate(arms):
        # Different dashes keep a curve visible where it lies on another.
        style = ("-", "--", ":")[index % 3]
        steps, values = arm.overview["series"][LOSS]
        steps = in_job_steps(steps, arm.entry.arm.metrics.get("steps"))
        amounts = [step * per_step[index] for step in steps]
        panel.plot(amounts, values, style, color=arm.color, gid=f"loss-{arm.number}")
    panel.set(xlabel=unit, ylabel="loss")
    panel.locator_params(axis="x", nbins=5, integer=True)
    chart.legend = legend(arms)
    yield chart


def gpu_use(comparison: Comparison, arms: Sequence[PlottedArm]) -> Iterator[Chart]:
    """Chart the GPU samples. Each arm gets a panel, as each has its own phases, at one scale."""
    chart = Chart("GPU use over time")
    arms = choose(chart, [arm for arm in arms if arm.overview["series"].keys() & _GPU_LABELS])
    if not arms:
        return
    all_series = [item for arm in arms for item in arm.overview["series"].items()]
    last_s = max(times[-1] for key, (times, _) in all_series if key in _GPU_LABELS)
    fields = [field for field in _GPU_LABELS if field in dict(all_series)]
    for arm in arms:
        title = arm.label if len(comparison.arms) > 1 else ""
        figure = chart.figure(title, 0.4 + 0.9 * len(fields))
        panels = figure.subplots(len(fields), sharex=True, squeeze=False)[:, 0]
        for panel, field in zip(panels, fields, strict=True):
            for phase, (start, end) in arm.overview["phases"].items():
                panel.axvspan(start, end, color=_PHASE_COLORS[phase], linewidth=0)
                chart.legend[phase] = _PHASE_COLORS[phase]
            times, values = arm.overview["series"].get(field, [[], []])
            panel.plot(times, values, color=arm.color, linewidth=1, gid=f"{field}-{arm.number}")
            peak = max(max(ys) for key, (_, ys) in all_series if key == field)
            panel.set(ylabel=_GPU_LABELS[field], ylim=(0, 1.05 * peak or 1))
        panels[-1].set(xlabel="seconds", xlim=(0, last_s))
        figure.align_ylabels()
    yield chart
