"""A saved view of one sweep, for MLflow's UI. Its format is the UI's own, and not documented."""

import base64
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from mltrace.record import tag_names
from mltrace.tracking import address
from mltrace.tracking.faults import StoreError
from mltrace.tracking.store import Store

_TAG = "mlflow.sharedViewState."
_OURS = "mltrace-"
# The UI allows an experiment about 50 views. People need room for their own.
_KEPT = 30
# A UI that cannot read a view opens on another page altogether.
_SINCE = (3, 18)
_MAX_TAG_LENGTH = 5000
_MAX_PARAMS, _MAX_RUNS = 8, 100
_GPU_SERIES = ("util_pct", "memory_mib", "power_w")
_SHOWN = {"deleted": False, "isGenerated": False}


def _line(metric: str, axis: str) -> dict[str, object]:
    return {
        "type": "LINE",
        "metricKey": metric,
        # A card has room for about ten characters.
        "displayName": metric.removeprefix("attention/").removeprefix("system/").split("/", 1)[-1],
        "selectedMetricKeys": [metric],
        "xAxisKey": axis,
        "useGlobalXaxisKey": False,
        "scaleType": "linear",
        "xAxisScaleType": "linear",
        "lineSmoothness": 0,
        "selectedXAxisMetricKey": "",
        "yAxisKey": "metric",
        "yAxisExpressions": [],
        "range": {},
    }


def _charts(comparison: Mapping[str, Any]) -> Iterator[dict[str, object]]:
    """The UI hides those that have no data."""
    measured = {key for arm in comparison["arms"] for key in arm["metrics"]}
    if comparison["metric"] in measured:
        yield {"type": "BAR", "metricKey": comparison["metric"]}
    yield _line("train/loss", "step")
    for key in sorted(measured):
        for phase, curve in (("decode", "us_by_batch"), ("prefill", "us_by_length")):
            if key.startswith(f"attention/{phase}/tp") and key.endswith("/geomean_us"):
                yield _line(key.replace("geomean_us", curve), "step")
    on_gpu = any(key.startswith("gpu/") for key in measured)
    for series in (f"gpu0/{name}" for name in _GPU_SERIES) if on_gpu else ["host/cpu_pct"]:
        yield _line(f"system/{series}", "time-relative")


def _state(sweep: str, comparison: Mapping[str, Any]) -> dict[str, object]:
    columns = [f"params.`{key}`" for key in comparison["differing_params"][:_MAX_PARAMS]]
    columns += [
        f"tags.`{tag_names.OUTCOME}`",
        *(f"metrics.`{key}`" for key in comparison["columns"]),
    ]
    placed = {"metricSectionId": "mltrace", "runsCountToCompare": _MAX_RUNS, **_SHOWN}
    section = {"uuid": "mltrace", "name": "This sweep", "display": True, "isReordered": True}
    return {
        "searchFilter": address.sweep_filter(sweep),
        "orderByKey": "attributes.start_time",
        "orderByAsc": True,
        "startTime": "ALL",
        "lifecycleFilter": "Active",
        "datasetsFilter": [],
        "modelVersionFilter": "All Runs",
        "selectedColumns": columns,
        "runsHiddenMode": "SHOWALL",
        "compareRunCharts": [
            {"uuid": f"mltrace-{n}", **placed, **chart}
            for n, chart in enumerate(_charts(comparison))
        ],
        "compareRunSections": [section | _SHOWN],
        "isAccordionReordered": True,
        "hideEmptyCharts": True,
    }


def _ui_version(store: Store) -> tuple[int, ...]:
    """The server's; or this installation's, which `mltrace ui` serves."""
    import mlflow
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    version = mlflow.__version__
    if address.is_server(store.uri):
        answer = http_request(get_default_host_creds(store.uri), "/version", "GET")
        version = answer.text if answer.ok else ""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def save(
    store: Store, experiment_id: str, sweep: str, comparison: Mapping[str, Any], time_s: float
) -> str | None:
    """Returns the view's key, or None if the store will not have it. The oldest of ours go."""
    packed = base64.b64encode(zlib.compress(json.dumps(_state(sweep, comparison)).encode()))
    times = dict.fromkeys(("createdAt", "updatedAt"), int(time_s * 1000))
    value = json.dumps({"name": f"sweep {sweep}", **times, "state": f"deflate;{packed.decode()}"})
    key = _OURS + sweep
    if not address.has_mlflow_ui(store.uri):
        return None
    # A view is a convenience: without it, the link is a plain filter.
    with suppress(StoreError), store.session() as client:
        if _ui_version(store) < _SINCE:
            return None
        tags = client.get_experiment(experiment_id).tags
        older = sorted(tag for tag in tags if tag.startswith(_TAG + _OURS) and tag != _TAG + key)
        for tag in older[: max(len(older) + 1 - _KEPT, 0)]:
            client.delete_experiment_tag(experiment_id, tag)
        if len(value) <= _MAX_TAG_LENGTH:
            client.set_experiment_tag(experiment_id, _TAG + key, value)
            return key
    return None
