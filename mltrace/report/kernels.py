"""Kernel captures as text: the shapes found, ncu's advice, and captures side by side."""

import csv
import io
import textwrap
from collections.abc import Sequence

from mltrace.analysis.comparison.arms import Arm
from mltrace.analysis.kernels.ncu import Shape
from mltrace.formats.ncu.launch import Launch, grid_text
from mltrace.formats.ncu.messages import short_name
from mltrace.record import tag_names
from mltrace.record.catalogue import KERNEL, STALL_PREFIX
from mltrace.report.layout import cell, columns, spreadsheet_text

_MAX_SKIPS = 5


def _skips(shape: Shape) -> str:
    ids = [str(launch.id) for launch in shape.launches]
    return ", ".join(ids if len(ids) <= _MAX_SKIPS else [*ids[: _MAX_SKIPS - 1], "...", ids[-1]])


def shape_table(shapes: Sequence[Shape], with_skips: bool = False) -> str:
    """`with_skips` is for a capture of every launch, in which an id is a number to skip."""
    rows = [
        [
            short_name(shape.typical.name),
            grid_text(shape.typical.grid),
            grid_text(shape.typical.block),
            cell(shape.duration_ns),
            str(len(shape.launches)),
            *([_skips(shape)] if with_skips else []),
        ]
        for shape in shapes
    ]
    titles = ["kernel", "grid", "block", "duration ns", "captured"]
    return columns([*titles, *(["profiler.launch_skip"] if with_skips else [])], rows, left=3)


def advice(launch: Launch) -> str:
    """The largest estimated gain first."""
    paragraphs = [f"ncu's advice on {launch.name}, grid {grid_text(launch.grid)}"]
    for item in sorted(launch.advice, key=lambda item: -(item.speedup_pct or 0)):
        gain = f" (estimated speed-up {item.speedup_pct:g}%)" if item.speedup_pct else ""
        paragraphs.append(f"{item.rule}{gain}\n{textwrap.fill(item.text, 100)}")
    return "\n\n".join(paragraphs) + "\n"


def every_metric(launches: Sequence[Launch]) -> str:
    """CSV: a row for each metric of each launch."""
    text = io.StringIO()
    rows = csv.writer(text)
    rows.writerow(["launch", "kernel", "grid", "block", "metric", "unit", "value"])
    for one in launches:
        about = [one.id, short_name(one.name), grid_text(one.grid), grid_text(one.block)]
        for measure in one.measures:
            rows.writerow(
                map(spreadsheet_text, [*about, measure.name, measure.unit, measure.value])
            )
    return text.getvalue()


def side_by_side(arms: Sequence[Arm]) -> str:
    """The selected kernel of each arm, a column each: cold beside warm."""
    measured = [key for arm in arms for key in arm.metrics]
    keys = [counter.name for counter in KERNEL if counter.name in measured]
    keys += dict.fromkeys(key for key in measured if key.startswith(STALL_PREFIX))
    labels = {
        "kernel": tag_names.KERNEL,
        "grid": tag_names.KERNEL_GRID,
        "cache": tag_names.KERNEL_CACHE,
    }
    rows = [[label, *(arm.tags.get(tag, "-") for arm in arms)] for label, tag in labels.items()]
    rows += [
        [key.removeprefix("kernel/"), *(cell(arm.metrics.get(key)) for arm in arms)] for key in keys
    ]
    bounds = [
        f"{arm.name} is bound by {arm.tags[tag_names.KERNEL_BOUND]}"
        for arm in arms
        if tag_names.KERNEL_BOUND in arm.tags
    ]
    return "\n".join([columns(["", *(arm.name for arm in arms)], rows, left=1), *bounds])
