"""Describe the kernels that `profiler.top` chose: their share of a step, and what bounds them."""

import json
from collections.abc import Iterable, Sequence

from mltrace.analysis.part import Part
from mltrace.features.ncu import counters as kernels
from mltrace.features.ncu.launch import Launch, grid_text
from mltrace.features.ncu.top import TopKernel, launch_of
from mltrace.features.traces.tables import kernel_label
from mltrace.record import tag_names
from mltrace.record.files import write_text
from mltrace.record.findings import Finding
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.report.layout import csv_text
from mltrace.wording import listing

_TITLES = ("kernel", "operator", "grid", "calls", "seconds", "step_pct", "busy_pct", "bound")


def _sentence(rank: int, kernel: TopKernel, bound: str | None) -> str:
    share = f"{kernel.busy_pct:.1f}% of the GPU's busy time"
    if kernel.step_pct is not None:
        share = f"{kernel.step_pct:.1f}% of a step and {share}"
    of_operator = f" of {kernel.operator}" if kernel.operator else ""
    limit = f"It is bound by {bound}." if bound else "What bounds it was not captured."
    launches = "one launch" if kernel.calls == 1 else f"{round(kernel.calls, 1):,g} launches"
    name = kernel_label(kernel.name)
    return f"Kernel {rank}, {name}{of_operator}, takes {share}, in {launches}. {limit}"


def describe(
    run: RunDir, launches: Sequence[Launch], redactor: Redactor
) -> tuple[Part, Launch | None]:
    """Return the top/ metrics with a finding for each kernel, and the longest kernel's launch."""
    chosen = [TopKernel(**fields) for fields in json.loads(run.top_kernels.read_bytes())]
    captured = [launch_of(kernel, launches) for kernel in chosen]
    metrics: dict[str, float] = {}
    tags: dict[str, str] = {}
    rows: list[Iterable[object]] = [_TITLES]
    for rank, (kernel, launch) in enumerate(zip(chosen, captured, strict=True), 1):
        counters = kernels.headline(launch) if launch else {}
        figures = {key.removeprefix("kernel/"): value for key, value in counters.items()}
        figures |= {"calls": kernel.calls, "busy_pct": kernel.busy_pct}
        if kernel.step_pct is not None:
            figures["step_pct"] = kernel.step_pct
        metrics |= {f"top/{rank}/{name}": value for name, value in figures.items()}
        bound = kernels.bound(counters)
        sentence = _sentence(rank, kernel, bound)
        tags[f"{tag_names.FINDING_PREFIX}top_{rank:02}"] = Finding(
            redactor.text(sentence), **figures
        )
        names = [kernel.name, kernel.operator, grid_text(tuple(kernel.grid))]
        rows.append([*names, kernel.calls, kernel.seconds, kernel.step_pct, kernel.busy_pct, bound])
    write_text(run.artifacts.ncu_top, redactor.text(csv_text(rows, line_end="\n")))
    missing = [kernel_label(k.name) for k, one in zip(chosen, captured, strict=True) if not one]
    invalid = None
    if missing:
        invalid = f"the captured step had no launch of {listing(missing)} with the traced grid"
    return Part(metrics, tags, invalid=invalid), captured[0]
