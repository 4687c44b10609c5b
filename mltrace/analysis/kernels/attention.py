"""Headline figures and curves of an attention profile."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import geometric_mean, median

from mltrace.formats.attention import AttentionRow, Cell

# do_bench agrees if it is within either.
_AGREES_PCT, _AGREES_US = 5, 1
# The ceilings are measured, so a kernel can pass them a little: an H100's memory is rated 11% above
# what a copy reaches.
MAX_ROOFLINE_PCT = 115


def latencies_us(rows: Iterable[AttentionRow]) -> dict[Cell, float]:
    """Of each measured shape; the median where it has several rows."""
    times: dict[Cell, list[float]] = {}
    for row in rows:
        if row.latency_ms:
            times.setdefault(row.cell, []).append(1000 * row.latency_ms)
    return {cell: median(values) for cell, values in times.items()}


def roofline_pct(timing: dict[str, float]) -> float | None:
    """The share of whichever ceiling is nearer."""
    shares = [timing[key] for key in ("bandwidth_pct", "flops_pct") if key in timing]
    return max(shares, default=None)


def impossible_rates(rows: Sequence[AttentionRow]) -> str | None:
    """Return a warning if any call beats its ceiling. No share of the roofline then holds.

    All calls are held against the same two ceilings, so the plausible shares are in doubt too.
    """
    calls = [(row.cell, timing) for row in rows for timing in row.timings.values()]
    beyond = [call for call in calls if (roofline_pct(call[1]) or 0) > MAX_ROOFLINE_PCT]
    if not beyond:
        return None
    cell, worst = max(beyond, key=lambda call: roofline_pct(call[1]) or 0)
    advice = "Run it again on an idle machine."
    if all(timing.get("flops_pct", 0) <= MAX_ROOFLINE_PCT for _, timing in beyond):
        advice += " Set timing.cache=cold if it was warm, as a cache is faster than the memory."
    return (
        f"Impossible rates: {len(beyond)} of {len(calls)} calls beat the roofline, and {cell} "
        f"reaches {roofline_pct(worst):,.0f}% of it. The timing or the ceiling is wrong, so the "
        f"roofline is withheld and the times are in doubt. {advice}"
    )


def headline(rows: Sequence[AttentionRow], lacking: Collection[Cell] = ()) -> dict[str, float]:
    """A part of the grid with a gap gets no figures: they would look comparable, and not be."""
    parts: dict[str, list[AttentionRow]] = {}
    gaps = {*lacking, *(row.cell for row in rows if row.latency_ms is None)}

    def names(cell: Cell) -> tuple[str, ...]:
        return "attention", f"attention/{cell.kind}", f"attention/{cell.kind}/tp{cell.tp}"

    spoilt = {name for cell in gaps for name in names(cell)}
    for row in rows:
        for name in names(row.cell):
            if name not in spoilt:
                parts.setdefault(name, []).append(row)
    metrics = {}
    has_roofline = impossible_rates(rows) is None
    for name, part in sorted(parts.items()):
        metrics[f"{name}/geomean_us"] = geometric_mean(latencies_us(part).values())
        timings = [timing for row in part for timing in row.timings.values()]
        for rate in ("gb_per_s", "tflop_per_s"):
            if rates := [timing[rate] for timing in timings if rate in timing]:
                metrics[f"{name}/peak_{rate}"] = max(rates)
        shares = list(filter(None, map(roofline_pct, timings)))
        if shares and has_roofline:
            metrics[f"{name}/median_roofline_pct"] = median(shares)
    return metrics


def curves(rows: Sequence[AttentionRow], kv_length: int | None) -> Iterator[tuple[str, int, float]]:
    """Key, step and value: decodes of one KV length by batch size, and prefills by length."""
    for cell, us in sorted(latencies_us(rows).items()):
        key = f"attention/{cell.kind}/tp{cell.tp}"
        if cell.kind == "decode" and cell.decode[0].cached == kv_length:
            yield f"{key}/us_by_batch", cell.decode[0].sequences, us
        elif cell.kind == "prefill" and cell.prefill[0].cached == 0:
            yield f"{key}/us_by_length", cell.prefill[0].tokens, us


def cross_check(rows: Sequence[AttentionRow]) -> tuple[dict[str, float], list[str]]:
    """Against triton.testing.do_bench: metrics, and a note for each disagreement."""
    differences, notes = [], []
    for row in rows:
        for phase, timing in row.timings.items():
            if theirs := 1000 * timing.get("do_bench_median", 0):
                ours = 1000 * timing["ms"]
                differences.append(100 * abs(ours / theirs - 1))
                if differences[-1] > _AGREES_PCT and abs(ours - theirs) > _AGREES_US:
                    notes.append(
                        f"The {phase} of {row.cell} took {ours:.1f} us, but {theirs:.1f} us by "
                        "do_bench, which also counts any wait for the host."
                    )
    return {"attention/do_bench_max_diff_pct": max(differences)} if differences else {}, notes
