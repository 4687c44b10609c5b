"""Metrics from a serving client's results."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median

from mltrace.analysis.part import Part
from mltrace.formats import serving
from mltrace.formats.serving import Record
from mltrace.record.catalogue import key_part
from mltrace.record.rundir import OUT

_MAX_FIELDS = 100
# With fewer requests, a 99th percentile would only be the maximum.
_MIN_FOR_P99 = 100
_NOT_MEASURES = {"index", "id", "request", "seed", "port", "replica_index", "repeat", "timestamp"}
_STATUSES = ("status", "status_code", "http_status")
_BAD_STATUS = re.compile(r"[45]\d\d|failed|error|timeout|cancell?ed")
_TIMING = re.compile(r"latency|duration|elapsed|ttft|e2e|(?<!timeout)_(m?s|sec|seconds|time)$")
_WARMUP_FILE = re.compile(r"(?<!no)(?<!no[-_])warm[-_]?up", re.IGNORECASE)
_LATENCY = re.compile(r"(?<![a-z])(ttft|tpot|itl|e2el?|latency)(?![a-z])", re.IGNORECASE)


def _measured(record: Record) -> dict[str, float]:
    """Return a record's numbers, without the latencies that were never measured.

    Benchmarks write 0 for a latency of which they have no sample: for all of them if every request
    failed, and for TPOT and ITL if each answer had one token. A single statistic can truly be 0,
    such as the deviation of one request, so a latency is dropped only if none is above 0.
    """
    values = dict(serving.numbers(record))
    latencies = {key: match[1].lower() for key in values if (match := _LATENCY.search(key))}
    timed = {name for key, name in latencies.items() if values[key] > 0}
    if values.get("completed") == 0:
        timed.clear()
    return {key: v for key, v in values.items() if key not in latencies or latencies[key] in timed}


def _is_warmup(record: Record) -> bool:
    labels = (str(record.get(key, "")).lower() for key in ("phase", "kind", "tag"))
    flagged = record.get("warmup") is True or record.get("is_warmup") is True
    return flagged or any(label.replace("-", "").startswith("warmup") for label in labels)


def _has_failed(record: Record) -> bool:
    denied = record.get("ok") is False or record.get("success") is False
    statuses = (str(record.get(key, "")).lower() for key in _STATUSES)
    return denied or bool(record.get("error")) or any(map(_BAD_STATUS.fullmatch, statuses))


def _is_request(record: Record, alone: bool) -> bool:
    """A file of one object is as likely the client's settings."""
    if serving.is_summary(record) or serving.is_perf_dump(record):
        return False
    return not alone or _has_failed(record) or any(map(_TIMING.search, record))


def _columns(rows: Iterable[Iterable[tuple[str, float]]]) -> dict[str, list[float]]:
    columns: dict[str, list[float]] = {}
    for row in rows:
        for key, value in row:
            if key in columns or len(columns) < _MAX_FIELDS:
                columns.setdefault(key, []).append(value)
    return columns


def _of_requests(records: Sequence[Record]) -> dict[str, float]:
    good = [record for record in records if not _has_failed(record)]
    metrics: dict[str, float] = {
        "client/requests": len(good),
        "client/failed": len(records) - len(good),
    }
    for key, values in _columns(_measured(record).items() for record in good).items():
        if key not in _NOT_MEASURES and key not in _STATUSES:
            metrics |= {f"client/mean_{key}": fmean(values), f"client/median_{key}": median(values)}
            if len(values) >= _MIN_FOR_P99:
                metrics[f"client/p99_{key}"] = sorted(values)[-1 - len(values) // 100]
    return metrics


def _of_dump(dump: Record) -> dict[str, float]:
    def durations(key: str) -> list[tuple[Record, float]]:
        entries = dump[key] if isinstance(dump.get(key), list) else []
        timed = ((e, dict(serving.numbers(e))) for e in entries if isinstance(e, dict))
        return [
            (entry, values["duration_ms"]) for entry, values in timed if "duration_ms" in values
        ]

    figures = {k: v for k, v in serving.numbers(dump) if k == "total_duration_ms"}
    for stage, ms in durations("steps"):
        key = f"{key_part(str(stage.get('name')))}_ms"
        figures[key] = figures.get(key, 0) + ms
    if steps := durations("denoise_steps_ms"):
        figures["denoise_step_ms"] = median(ms for _, ms in steps)
    return figures


def several_results(count: int) -> str:
    return f"There are {count} benchmark results; the metrics are of the last."


def summarise(files: Mapping[str, Sequence[Record]]) -> Part:
    """From the records of each file, by its name. Warm-up requests count for nothing."""
    measured = [
        (record, len(found) == 1)
        for name, found in files.items()
        for record in found
        if not (_WARMUP_FILE.search(name) or _is_warmup(record))
    ]
    summaries = [record for record, _ in measured if serving.is_summary(record)]
    dumps = [record for record, _ in measured if serving.is_perf_dump(record)]
    requests = [record for record, alone in measured if _is_request(record, alone)]
    metrics = _of_requests(requests) if requests else {}
    for key, values in _columns(_of_dump(dump).items() for dump in dumps).items():
        metrics[f"perf/{key}"] = fmean(values)
    notes = []
    if files and not (summaries or dumps or requests):
        notes.append("The client's files hold no measured request, apart from any warm-up.")
    if summaries:
        metrics |= {f"reported/{key}": value for key, value in _measured(summaries[-1]).items()}
    if any(record.get("perf_dump_refused") for record in requests):
        notes.append(
            "There are no perf/ metrics, as the server writes only under its --output-path. "
            f"Start it with --output-path {OUT}."
        )
    if len(summaries) > 1:
        notes.append(several_results(len(summaries)))
    invalid = None
    unanswered = metrics.get("reported/num_prompts", 0) - metrics.get(
        "reported/completed", math.inf
    )
    if (
        failed := metrics.get("client/failed")
        or metrics.get("reported/failed")
        or max(unanswered, 0)
    ):
        first = next((f": {r['error']}" for r in requests if r.get("error")), "")
        invalid = f"{failed:g} of the client's requests failed{first}"
    elif metrics.get("reported/completed") == 0:
        invalid = "none of the client's requests completed"
    return Part(metrics, notes=notes, invalid=invalid)
