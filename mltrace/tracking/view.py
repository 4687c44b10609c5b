"""Save a view of one sweep for MLflow's UI: a filter, table columns and charts.

The UI keeps its views in tags of the experiment. Their format is the UI's own, and not documented.
"""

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

# A view's tag is this prefix and the view's key.
_TAG_PREFIX = "mlflow.sharedViewState."
_KEY_PREFIX = "mltrace-"
# The UI allows an experiment about 50 views. Users need room for their own.
_MAX_VIEWS = 30
# An older UI cannot read the view, and would open on an unrelated page.
_MIN_UI_VERSION = (3, 18)
_MAX_TAG_LENGTH = 5000
_MAX_PARAMS = 8
_MAX_RUNS = 100
_GPU_SERIES = ("gpu0/util_pct", "gpu0/memory_mib", "gpu0/power_w")
_VISIBLE = {"deleted": False, "isGenerated": False}


def _line_chart(metric: str, axis: str) -> dict[str, object]:
    return {
        "type": "LINE",
        "metricKey": metric,
        # A chart's title has room for about ten characters.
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
    """Yield the charts that may suit the sweep. The UI hides those that have no data."""
    measured = {key for arm in comparison["arms"] for key in arm["metrics"]}
    if comparison["metric"] in measured:
        yield {"type": "BAR", "metricKey": comparison["metric"]}
    yield _line_chart("train/loss", "step")
    for key in sorted(measured):
        for phase, curve in (("decode", "us_by_batch"), ("prefill", "us_by_length")):
            if key.startswith(f"attention/{phase}/tp") and key.endswith("/geomean_us"):
                yield _line_chart(key.replace("geomean_us", curve), "step")
    on_gpu = any(key.startswith("gpu/") for key in measured)
    for series in _GPU_SERIES if on_gpu else ["host/cpu_pct"]:
        yield _line_chart(f"system/{series}", "time-relative")


def _state(sweep: str, comparison: Mapping[str, Any]) -> dict[str, object]:
    """Return the view's content, in the UI's format."""
    params = [f"params.`{key}`" for key in comparison["differing_params"][:_MAX_PARAMS]]
    metrics = [f"metrics.`{key}`" for key in comparison["columns"]]
    in_section = {"metricSectionId": "mltrace", "runsCountToCompare": _MAX_RUNS, **_VISIBLE}
    section = {"uuid": "mltrace", "name": "This sweep", "display": True, "isReordered": True}
    return {
        "searchFilter": address.sweep_filter(sweep),
        "orderByKey": "attributes.start_time",
        "orderByAsc": True,
        "startTime": "ALL",
        "lifecycleFilter": "Active",
        "datasetsFilter": [],
        "modelVersionFilter": "All Runs",
        "selectedColumns": [*params, f"tags.`{tag_names.OUTCOME}`", *metrics],
        "runsHiddenMode": "SHOWALL",
        "compareRunCharts": [
            {"uuid": f"mltrace-{n}", **in_section, **chart}
            for n, chart in enumerate(_charts(comparison))
        ],
        "compareRunSections": [section | _VISIBLE],
        "isAccordionReordered": True,
        "hideEmptyCharts": True,
    }


def _ui_version(store: Store) -> tuple[int, ...]:
    """Return the MLflow version of the server, or for a database that of `mltrace ui`."""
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
    """Save the view, and return its key, or None if the store cannot hold it.

    `comparison` is the content of the sweep's comparison.json. mltrace's oldest views are deleted
    to make room.
    """
    if not address.has_mlflow_ui(store.uri):
        return None
    packed = base64.b64encode(zlib.compress(json.dumps(_state(sweep, comparison)).encode()))
    times = dict.fromkeys(("createdAt", "updatedAt"), int(time_s * 1000))
    value = json.dumps({"name": f"sweep {sweep}", **times, "state": f"deflate;{packed.decode()}"})
    prefix = _TAG_PREFIX + _KEY_PREFIX
    # A failure is ignored: without a view, the sweep's link leads to a filtered list.
    with suppress(StoreError), store.session() as client:
        if _ui_version(store) < _MIN_UI_VERSION:
            return None
        other_tags = client.get_experiment(experiment_id).tags.keys() - {prefix + sweep}
        # A sweep's id begins with its date and time.
        newest_first = sorted((tag for tag in other_tags if tag.startswith(prefix)), reverse=True)
        for tag in newest_first[_MAX_VIEWS - 1 :]:
            client.delete_experiment_tag(experiment_id, tag)
        if len(value) <= _MAX_TAG_LENGTH:
            client.set_experiment_tag(experiment_id, prefix + sweep, value)
            return _KEY_PREFIX + sweep
    return None
