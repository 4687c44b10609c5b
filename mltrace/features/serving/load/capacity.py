"""Find the capacity among a run's stages, say what limits it, and say how far to trust it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from mltrace.features.serving.load.stage import LATENCIES, Stage, Targets
from mltrace.record.findings import Finding
from mltrace.record.run import NAMES, Run
from mltrace.wording import listing

CAPACITY = "capacity/requests_per_s"
PER_GPU = "capacity/requests_per_s_per_gpu"
STAGE_COUNT = "load/stages"
# A client is the bottleneck if it uses this much of its one core, or runs this late.
_BUSY_CLIENT_PCT, _LATE_CLIENT_MS = 90, 10
_FULL_KV_PCT = 90
# A stage should last at least this many times as long as a request.
_MIN_REQUESTS_IN_A_ROW = 5
# Answers count as short if they have less than this share of the tokens that were asked for.
_SHORT_ANSWER = 0.9


@dataclass(frozen=True)
class LoadTest:
    """The stages of one run, from the lowest load to the highest."""

    targets: Targets
    stages: list[Stage]

    @classmethod
    def of(cls, run: Run) -> "LoadTest | None":
        path = run.artifact(NAMES.stages) if STAGE_COUNT in run.metrics else None
        if path is None:
            return None
        content = json.loads(path.read_bytes())
        return cls(Targets(**content["targets"]), [Stage(**stage) for stage in content["stages"]])

    @property
    def best(self) -> Stage | None:
        """Return the fastest stage that met the targets."""
        met = [stage for stage in self.stages if not stage.misses]
        return max(met, key=lambda stage: stage.figures["requests_per_s"], default=None)

    @property
    def limiting(self) -> Stage | None:
        """Return the stage above the highest one that met the targets, if there is such a stage."""
        met = [index for index, stage in enumerate(self.stages) if not stage.misses]
        return next(iter(self.stages[max(met, default=-1) + 1 :]), None)


def metrics(test: LoadTest) -> dict[str, float]:
    """Return the capacity/ metrics, which are absent if no stage met the targets."""
    best = test.best
    if best is None:
        return {}
    figures = best.figures
    rates = ("requests_per_s", "tokens_per_s")
    kept = (*rates, "goodput_per_s", "joules_per_token", "gpus")
    found = {key: figures[key] for key in kept if key in figures} | {best.kind: best.load}
    found |= {key: figures[f"tail_{key}"] for key in LATENCIES if f"tail_{key}" in figures}
    if "gpus" in figures:
        found |= {f"{key}_per_gpu": figures[key] / figures["gpus"] for key in rates if key in found}
    return {f"capacity/{key}": value for key, value in found.items()}


def _cause(stage: Stage, targets: Targets) -> str:
    """Say what held the server back in a stage that missed the targets."""
    figures = stage.figures
    kv_pct, preemptions = figures.get("peak_kv_usage_pct", 0), figures.get("preemptions", 0)
    if kv_pct >= _FULL_KV_PCT or preemptions:
        signs = [f"it is up to {kv_pct:.0f}% full"] if kv_pct else []
        signs += [f"there were {preemptions:.0f} preemptions"] if preemptions else []
        return f"The KV cache is the limit: {', and '.join(signs)}. Give it more memory."
    if figures.get("error_pct", 0) > targets.error_pct:
        return f"The commonest error is {stage.commonest_error!r}."
    if not {"mean_queued", "peak_running"} <= figures.keys():
        return "The server's metrics show no queue or KV cache, so the cause is not known."
    queued, running = figures["mean_queued"], figures["peak_running"]
    if queued >= 0.5:
        room = f", and the KV cache is at most {kv_pct:.0f}% full" if kv_pct else ""
        return (
            f"The queue's mean length is {queued:.1f}, while at most {running:.0f} requests run"
            f"{room}. If that is the server's limit on running requests, raise it. Otherwise "
            "prefill is the limit."
        )
    return f"Requests hardly queue, so computing is the limit, with up to {running:.0f} at once."


def _doubts(test: LoadTest, output_tokens: int | None) -> Iterator[tuple[str, str]]:
    """Yield the reasons to doubt the capacity. Most concern the two stages that decide it."""
    deciding = [stage for stage in (test.best, test.limiting) if stage]
    needed, few, short, slow_client = test.targets.requests_needed, [], [], []
    for stage in deciding:
        figures = stage.figures
        answered = figures["requests"] - figures["failed"]
        if 0 < answered < needed:
            few.append(f"{stage.name} has {answered:.0f}")
        latency_s = figures.get("median_latency_ms", 0) / 1000
        if _MIN_REQUESTS_IN_A_ROW * latency_s > stage.end - stage.begin or not figures["requests"]:
            short.append(stage.name)
    for stage in test.stages:
        cpu_pct, lag_ms = (stage.figures.get(f"client_{key}", 0) for key in ("cpu_pct", "lag_ms"))
        if cpu_pct >= _BUSY_CLIENT_PCT:
            slow_client.append(f"{stage.name} (it used {cpu_pct:.0f}% of a core)")
        elif lag_ms >= _LATE_CLIENT_MS:
            slow_client.append(f"{stage.name} (it ran {lag_ms:.0f} ms late)")
    if few:
        text = f"A {test.targets.tail} needs {needed} answered requests, but {listing(few)}."
        advice = "The slowest request stands in for it. Raise load.seconds."
        yield "few_requests", Finding(f"{text} {advice}", requests_needed=needed)
    if short:
        text = f"A request takes much of the stage at {listing(short)}, so its rates are rough."
        yield "short_stage", f"{text} Raise load.seconds and load.warmup_s."
    if slow_client:
        text = f"The client was a bottleneck at {listing(slow_client)}, so the server may be faster"
        yield "slow_client", f"{text} than measured. Free a core, or use load.generator=aiperf."
    tokens = test.best.figures.get("mean_output_tokens") if test.best else None
    if tokens and output_tokens and tokens < _SHORT_ANSWER * output_tokens:
        text = f"The answers have {tokens:.0f} tokens on average, and not {output_tokens}."
        text += " For sglang or vLLM, add client.args.body.ignore_eos=true."
        yield "short_answers", Finding(text, output_tokens=tokens, asked_tokens=output_tokens)


def findings(test: LoadTest, output_tokens: int | None) -> dict[str, str]:
    """Return the findings by name. `output_tokens` is the length that each request asked for."""
    stage = test.limiting
    if stage is None:
        text = f"The highest load that was measured, {test.stages[-1].name}, met the targets, so "
        found = {
            "lower_bound": Finding(
                f"{text}the capacity is a lower bound.", **test.stages[-1].figures
            )
        }
    else:
        text = f"At {stage.name}, {' and '.join(stage.misses)}. {_cause(stage, test.targets)}"
        opening = "" if test.best else "No stage met the targets, so there is no capacity. "
        found = {"capacity_limit": Finding(opening + text, **stage.figures)}
    return found | dict(_doubts(test, output_tokens))
