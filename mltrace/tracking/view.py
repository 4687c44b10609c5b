"""Save a view of one sweep for MLflow's UI: a filter, table columns and charts.

The UI keeps its views in tags of the experiment. Their format is the UI's own, and not documented.
"""

import base64
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from mltrace.record import tag_names
from mltrace.record.model import SWEEP_KIND
from mltrace.tracking import address, mlflow_internals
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
_ATTENTION_CURVES = {
    "decode": ("us_by_batch", "Decode: µs by batch size"),
    "prefill": ("us_by_length", "Prefill: µs by number of tokens"),
}
_GPU_SERIES = ("gpu0/util_pct", "gpu0/memory_mib", "gpu0/power_w")
_DESCRIPTION_COLUMN = "attributes.`Description`"
_FIGURE_WIDTH = 140
_BY_KIND = {"mode": "tag", "groupByData": tag_names.KIND}
_VISIBLE = {"deleted": False, "isGenerated": False}


class _Section(NamedTuple):
    name: str
    columns: int
    charts: list[dict[str, object]]


def _line_chart(metric: str, axis: str) -> dict[str, object]:
    return {
        "type": "LINE",
        "metricKey": metric,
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


def _bars_would_mislead(comparison: Mapping[str, Any]) -> bool:
    """Return whether a bar for each run would rank the runs wrongly.

    It would if a run that failed has the best value, as one that ended early often has. A view
    cannot hide a run from one chart. Means over different attention shapes are not comparable.
    """
    if comparison.get("not_comparable"):
        return True
    metric, arms = comparison["metric"], comparison["arms"]
    if len({arm["metrics"].get("attention/shapes") for arm in arms} - {None}) > 1:
        return True
    sign = 1 if comparison["better"] == "higher" else -1
    good = [a["metrics"][metric] for a in arms if a["ratio"] and metric in a["metrics"]]
    failed = [value for a in arms for kind in a.get("failures", ()) for value in kind["values"]]
    return any(all(sign * value >= sign * other for other in good) for value in failed)


def _main_charts(comparison: Mapping[str, Any], measured: set[str]) -> Iterator[dict[str, object]]:
    if comparison["metric"] in measured and not _bars_would_mislead(comparison):
        yield {"type": "BAR", "metricKey": comparison["metric"]}
    yield _line_chart("train/loss", "step")
    on_gpu = any(key.startswith("gpu/") for key in measured)
    for series in _GPU_SERIES if on_gpu else ["host/cpu_pct"]:
        yield _line_chart(f"system/{series}", "time-relative")


def _sections(comparison: Mapping[str, Any]) -> Iterator[_Section]:
    """Yield the charts that may suit the sweep. The UI hides those that have no data.

    A chart's title is always its metric's key, and is cut to the chart's width. So the longer the
    keys are, the fewer columns a section has.
    """
    measured = {key for arm in comparison["arms"] for key in arm["metrics"]}
    for phase, (curve, name) in _ATTENTION_CURVES.items():
        means = sorted(
            k for k in measured if re.fullmatch(rf"attention/{phase}/tp\d+/geomean_us", k)
        )
        if means:
            curves = [key.replace("geomean_us", curve) for key in means]
            yield _Section(name, 1, [_line_chart(key, "step") for key in curves])
    has_failures = any(arm.get("failures") for arm in comparison["arms"])
    name = "This sweep. Grey runs are not ok" if has_failures else "This sweep"
    yield _Section(name, 2, list(_main_charts(comparison, measured)))


def _state(sweep: str, comparison: Mapping[str, Any]) -> dict[str, object]:
    """Return the view's content, in the UI's format."""
    params = [f"params.`{key}`" for key in comparison["differing_params"][:_MAX_PARAMS]]
    keys = sorted(comparison["columns"], key=lambda key: key != comparison["metric"])
    metrics = [f"metrics.`{key}`" for key in keys]
    sections: list[dict[str, object]] = []
    charts: list[dict[str, object]] = []
    for number, (name, columns, own_charts) in enumerate(_sections(comparison)):
        # With the same ids, the UI would keep the labels of the view that it showed before.
        uuid = f"{_KEY_PREFIX}{sweep}-{number}"
        layout = {"columns": columns, "display": True, "isReordered": True}
        sections.append({"uuid": uuid, "name": name, **layout, **_VISIBLE})
        place = {"metricSectionId": uuid, "runsCountToCompare": _MAX_RUNS, **_VISIBLE}
        charts += [{"uuid": f"{uuid}-{n}", **place, **chart} for n, chart in enumerate(own_charts)]
    texts = [f"tags.`{tag_names.OUTCOME}`"]
    if any("check" in arm for arm in comparison["arms"]):
        texts.append(f"tags.`{tag_names.CHECK}`")
    # A narrow window has room for two columns. The description is the cause, if a run failed.
    order = [*metrics[:1], _DESCRIPTION_COLUMN, *texts, *metrics[1:], *params]
    return {
        "searchFilter": address.sweep_filter(sweep),
        # A view cannot hide a run, and the sweep's own would take a place in every legend. In a
        # group that is folded it does not.
        "groupBy": {"aggregateFunction": "average", "groupByKeys": [_BY_KIND]},
        "groupsExpanded": {f"tag.{tag_names.KIND}.{SWEEP_KIND}": False},
        "useGroupedValuesInCharts": False,
        "orderByKey": "attributes.start_time",
        "orderByAsc": True,
        "startTime": "ALL",
        "lifecycleFilter": "Active",
        "datasetsFilter": [],
        "modelVersionFilter": "All Runs",
        "selectedColumns": [_DESCRIPTION_COLUMN, *texts, *params, *metrics],
        "columnOrder": order,
        "columnWidths": dict.fromkeys([*metrics, *texts], _FIGURE_WIDTH),
        "runsHiddenMode": "SHOW_ALL",
        "compareRunCharts": charts,
        "compareRunSections": sections,
        "isAccordionReordered": True,
        "hideEmptyCharts": True,
    }


def _ui_version(store: Store) -> tuple[int, ...]:
    """Return the MLflow version of the server, or for a database that of `mltrace ui`."""
    import mlflow

    is_server = address.is_server(store.uri)
    version = mlflow_internals.server_version(store.uri) if is_server else mlflow.__version__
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
