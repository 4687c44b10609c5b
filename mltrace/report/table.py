"""The table that ends a run or a sweep."""

import io
import math
from collections.abc import Sequence

from mltrace.record.model import Result

_COLUMNS = {
    "samples_per_s": "samples/s",
    "step_time_s": "step time s",
    "startup_s": "start-up s",
    "wall_s": "wall s",
    "gpu/peak_memory_mib": "peak memory MiB",
    "gpu/steady_util_pct": "util %",
    "gpu/energy_j": "energy J",
}


def _number(value: float) -> str:
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 6)}f}"


def _cell(result: Result, key: str) -> str:
    if key in result.metrics:
        return _number(result.metrics[key])
    if key == "gpu/steady_util_pct" and "gpu/mean_util_pct" in result.metrics:
        return _number(result.metrics["gpu/mean_util_pct"]) + "*"
    return "-"


def render(arms: Sequence[tuple[str, Result | None]]) -> str:
    """Plain text, never cut to a terminal's width. An arm without a result says so."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("arm", "outcome", box=None, pad_edge=False)
    for title in _COLUMNS.values():
        table.add_column(title, justify="right")
    remarks, whole_run = [], False
    for name, result in arms:
        cells = [_cell(result, key) if result else "-" for key in _COLUMNS]
        table.add_row(Text(name), result.outcome if result else "no result", *cells)
        whole_run |= any(cell.endswith("*") for cell in cells)
        if result and result.cause:
            remarks.append(f"{name}: {result.cause}")
    if whole_run:
        remarks.insert(0, "* over the whole run, which has no steady phase")
    sources = [
        r.tags.get("mltrace.samples_per_step_from")
        for _, r in arms
        if r and r.metrics.get("samples_per_s")
    ]
    if sources:
        remarks.insert(0, f"Samples per step from: {', '.join(map(str, dict.fromkeys(sources)))}")
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_terminal=False).print(table)
    return "\n".join([*map(str.rstrip, text.getvalue().splitlines()), *remarks])
