"""Compute the headline metrics and the curves of an attention profile.

A profile has a row for each shape (a `Cell`), and a row has a timing for each kernel call: the
prefill, the decode, or both. The roofline is the limit that the device's two measured ceilings,
memory bandwidth and FLOP/s, put on a call.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import geometric_mean, median

from mltrace.features.attention.table import AttentionRow, Cell, read_attention
from mltrace.formats.text import FormatError
from mltrace.record.notes import doubt
from mltrace.record.run import NAMES, Run
from mltrace.record.rundir import ATTENTION_TABLES

# The number of shapes measured. Every attention profile has this metric, even a failed one.
SHAPE_COUNT = "attention/shapes"
# Our time agrees with do_bench's if it is within either of these margins.
_AGREES_PCT, _AGREES_US = 5, 1
# The ceilings are measured, so a kernel can pass them a little: an H100's memory is rated 11% above
# what a copy reaches.
MAX_ROOFLINE_PCT = 115


def stored_rows(run: Run) -> list[AttentionRow]:
    """Read the rows of a run's attention tables. There are none if a table cannot be read."""
    # The third table only repeats the rows of the first two.
    paths = filter(None, (run.artifact(NAMES.attention / name) for name in ATTENTION_TABLES[:2]))
    try:
        return [row for path in paths for row in read_attention(path.read_text().splitlines())]
    except FormatError:
        return []


def latencies_us(rows: Iterable[AttentionRow]) -> dict[Cell, float]:
    """Return the latency of each measured shape. For a shape with several rows it is the median."""
    times = defaultdict(list)
    for row in rows:
        if row.latency_ms:
            times[row.cell].append(1000 * row.latency_ms)
    return {cell: median(values) for cell, values in times.items()}


def roofline_pct(timing: dict[str, float]) -> float:
    """Return the percentage of the roofline that a call reached, or 0 if that is unknown."""
    return max(timing.get("bandwidth_pct", 0), timing.get("flops_pct", 0))


def impossible_rates(rows: Sequence[AttentionRow]) -> str | None:
    """Return a warning if any call beats the roofline, and otherwise None.

    All calls are measured against the same two ceilings. So if one percentage is impossible, the
    plausible ones are in doubt too.
    """
    calls = [(row.cell, timing) for row in rows for timing in row.timings.values()]
    too_fast = [(cell, timing) for cell, timing in calls if roofline_pct(timing) > MAX_ROOFLINE_PCT]
    if not too_fast:
        return None
    cell, worst = max(too_fast, key=lambda call: roofline_pct(call[1]))
    advice = "Run it again on an idle machine."
    if all(timing.get("flops_pct", 0) <= MAX_ROOFLINE_PCT for _, timing in too_fast):
        advice += " Set timing.cache=cold if it was warm, as a cache is faster than the memory."
    return doubt(
        f"Impossible rates: {len(too_fast)} of {len(calls)} calls beat the roofline, and {cell} "
        f"reaches {roofline_pct(worst):,.0f}% of it. The timing or the ceiling is wrong, so the "
        f"roofline is withheld and the times are in doubt. {advice}"
    )


def _metric_prefixes(cell: Cell) -> tuple[str, ...]:
    """Return the prefix of each part of the grid that a shape belongs to, from the whole down."""
    return "attention", f"attention/{cell.kind}", f"attention/{cell.kind}/tp{cell.tp}"


def headline(rows: Sequence[AttentionRow], lacking: Collection[Cell] = ()) -> dict[str, float]:
    """Return the metrics of the whole grid, of each kind of shape, and of each TP size in a kind.

    `lacking` lists the shapes that were wanted but not measured. A part of the grid with such a gap
    gets no metrics, because they would look comparable with another run's, and would not be.
    """
    gaps = {*lacking, *(row.cell for row in rows if row.latency_ms is None)}
    incomplete = {prefix for cell in gaps for prefix in _metric_prefixes(cell)}
    parts = defaultdict(list)
    for row in rows:
        for prefix in set(_metric_prefixes(row.cell)) - incomplete:
            parts[prefix].append(row)
    metrics = {}
    has_roofline = impossible_rates(rows) is None
    for prefix, part in sorted(parts.items()):
        metrics[f"{prefix}/geomean_us"] = geometric_mean(latencies_us(part).values())
        timings = [timing for row in part for timing in row.timings.values()]
        for rate in ("gb_per_s", "tflop_per_s"):
            rates = [timing[rate] for timing in timings if rate in timing]
            if rates:
                metrics[f"{prefix}/peak_{rate}"] = max(rates)
        percentages = [roofline_pct(timing) for timing in timings if roofline_pct(timing)]
        if percentages and has_roofline:
            metrics[f"{prefix}/median_roofline_pct"] = median(percentages)
    return metrics


def curves(rows: Sequence[AttentionRow], kv_length: int | None) -> Iterator[tuple[str, int, float]]:
    """Yield the points of the latency curves, each as a metric key, a step and a value.

    For the decodes of the given KV length, the step is the batch size. For prefills, it is the
    number of tokens.
    """
    for cell, latency in sorted(latencies_us(rows).items()):
        key = f"attention/{cell.kind}/tp{cell.tp}"
        if cell.kind == "decode" and cell.decode[0].cached == kv_length:
            yield f"{key}/us_by_batch", cell.decode[0].sequences, latency
        elif cell.kind == "prefill" and cell.prefill[0].cached == 0:
            yield f"{key}/us_by_length", cell.prefill[0].tokens, latency


def cross_check(rows: Sequence[AttentionRow]) -> tuple[dict[str, float], list[str]]:
    """Compare our times with those of triton.testing.do_bench, for the calls that have both.

    Return the largest difference as a metric, and a note for each call on which they disagree.
    """
    differences_pct = []
    notes: list[str] = []
    for row in rows:
        for phase, timing in row.timings.items():
            if not timing.get("do_bench_median"):
                continue
            our_us, their_us = 1000 * timing["ms"], 1000 * timing["do_bench_median"]
            differences_pct.append(100 * abs(our_us / their_us - 1))
            if differences_pct[-1] > _AGREES_PCT and abs(our_us - their_us) > _AGREES_US:
                text = f"The {phase} of {row.cell} took {our_us:.1f} us, but {their_us:.1f} us by "
                notes.append(doubt(f"{text}do_bench, which also counts any wait for the host."))
    metrics = {"attention/do_bench_max_diff_pct": max(differences_pct)} if differences_pct else {}
    return metrics, notes
