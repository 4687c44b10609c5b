"""Present a server's stages of load: a table for each arm, and sentences on the capacity."""

from collections.abc import Iterator, Sequence

from mltrace.comparison.arms import Arm
from mltrace.comparison.compare import Comparison
from mltrace.comparison.verdict import difference
from mltrace.comparison.view import Columns, Sections, Table, View
from mltrace.features.serving.load.capacity import CAPACITY, PER_GPU, STAGE_COUNT, LoadTest
from mltrace.features.serving.load.stage import Stage
from mltrace.record.run import Run
from mltrace.report.layout import cell
from mltrace.report.table import START_UP

_LATENCY_TITLES = {"ttft_ms": "first token", "itl_ms": "inter-token", "latency_ms": "latency"}
_RATES = {"requests/s": "requests_per_s", "goodput/s": "goodput_per_s", "tokens/s": "tokens_per_s"}
_RESOURCES = {
    "errors %": "error_pct",
    "queued": "mean_queued",
    "KV %": "peak_kv_usage_pct",
    "util %": "gpu_util_pct",
    "J/token": "joules_per_token",
}
_MAX_TABLES = 8


def _columns(arms: Sequence[Arm]) -> Columns:
    """Return the columns of the arms' table, each with the metric that it shows."""
    percentiles = {float(arm.config.get("slo.percentile", 99)) for arm in arms}
    tail = f"p{percentiles.pop():g}" if len(percentiles) == 1 else "tail"
    columns = {"capacity requests/s": [CAPACITY]}
    if any(arm.metrics.get("capacity/gpus", 1) > 1 for arm in arms):
        columns["per GPU"] = [PER_GPU]
    columns["tokens/s"] = ["capacity/tokens_per_s"]
    columns |= {f"{tail} {title} ms": [f"capacity/{k}"] for k, title in _LATENCY_TITLES.items()}
    return columns | {"J/token": ["capacity/joules_per_token"]} | START_UP | {"wall s": ["wall_s"]}


def _row(test: LoadTest, stage: Stage) -> dict[str, str]:
    figures = stage.figures
    verdict = "capacity" if stage is test.best else "missed" if stage.misses else "met"
    row = {stage.kind: f"{stage.load:g}", "targets": verdict}
    row |= {title: cell(figures.get(key)) for title, key in _RATES.items()}
    mark = "*" if figures["requests"] - figures["failed"] < test.targets.requests_needed else ""
    for key, title in _LATENCY_TITLES.items():
        middle, tail = figures.get(f"median_{key}"), figures.get(f"tail_{key}")
        row[f"{title} ms"] = "-" if tail is None else f"{cell(middle)} / {cell(tail)}{mark}"
    return row | {title: cell(figures.get(key)) for title, key in _RESOURCES.items()}


def _table(arm: Arm, test: LoadTest) -> Table:
    rows = [_row(test, stage) for stage in test.stages]
    titles = [title for title in rows[0] if any(row[title] != "-" for row in rows)]
    heading = f"Stages of {arm.name}{', in one of its runs' if len(arm.runs) > 1 else ''}. "
    heading += f"Times are median / {test.targets.tail}"
    if any(text.endswith("*") for row in rows for text in row.values()):
        heading += f" (* the slowest of under {test.targets.requests_needed} requests)"
    best = test.stages.index(test.best) if test.best else None
    return Table(heading, titles, [[row[title] for title in titles] for row in rows], best)


def _leader(arms: Sequence[Arm], metric: str, min_effect: float) -> str:
    """Name the arm with the highest value, and say whether its lead over the next one is sure."""
    first, second, *_ = sorted(arms, key=lambda arm: -arm.metrics[metric])
    text = f"{first.name} serves {cell(first.metrics[metric])} requests/s, "
    text += f"and {second.name} {cell(second.metrics[metric])}."
    lead = difference(second.values(metric), first.values(metric), "higher", min_effect)
    if lead.verdict is None:
        return f"{text} Add repeats for a verdict."
    return f"{text} {first.name} wins." if lead.verdict == "better" else f"{text} Neither wins."


def _lines(comparison: Comparison) -> Iterator[str]:
    arms = [arm for arm in comparison.arms if arm.values(CAPACITY)]
    if len(comparison.arms) == 1 and len(comparison.arms[0].runs) == 1:
        test = LoadTest.of(comparison.arms[0].representative)
        if test and test.best:
            rate = cell(test.best.figures["requests_per_s"])
            if not test.limiting:
                rate = f"At least {rate}"
            yield f"{rate} requests/s, at {test.best.name}. The targets are: {test.targets}."
    for arm in comparison.arms:
        if arm.is_partial(CAPACITY):
            count = arm.runs_with(CAPACITY)
            yield f"{arm.name} met the targets in only {count} of {len(arm.good)} runs."
    with_gpus = [arm for arm in arms if arm.values(PER_GPU)]
    if len({arm.metrics["capacity/gpus"] for arm in with_gpus}) > 1 and not comparison.confounders:
        yield f"In total, {_leader(arms, CAPACITY, comparison.min_effect)}"
        yield f"For each GPU, {_leader(with_gpus, PER_GPU, comparison.min_effect)}"


class Capacity(View):
    rank = 10
    doubts = ("few_requests", "short_stage", "slow_client", "short_answers")
    charts = "mltrace.features.serving.load.charts"

    def default_metric(self, arms: Sequence[Arm]) -> str | None:
        return CAPACITY if any(STAGE_COUNT in arm.metrics for arm in arms) else None

    def columns(self, arms: Sequence[Arm]) -> Columns | None:
        return _columns(arms) if self.default_metric(arms) else None

    def tables(self, arms: Sequence[Arm]) -> Iterator[Table]:
        """Yield a table of the stages of one run of each arm."""
        for arm in arms if len(arms) <= _MAX_TABLES else ():
            if test := LoadTest.of(arm.representative):
                yield _table(arm, test)

    def sections(self, comparison: Comparison) -> Sections:
        return {"Capacity": list(_lines(comparison))}

    def has_charts(self, run: Run) -> bool:
        return STAGE_COUNT in run.metrics
