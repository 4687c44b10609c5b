"""A `.ncu-rep` file, through NVIDIA's optional ncu-report package."""

from pathlib import Path
from typing import Any

from mltrace.formats.ncu.launch import Advice, Launch, Measure, in_base_units
from mltrace.formats.text import FormatError

MAGIC = b"NVR\0"


def _measure(name: str, metric: Any) -> Measure:
    value, unit = metric.value(), metric.unit()
    if isinstance(value, int | float):
        value, unit = in_base_units(float(value), unit)
        return Measure("", "", name, unit, value)
    return Measure("", "", name, unit, str(value))


def _launch(number: int, action: Any) -> Launch:
    metrics = {name: action.metric_by_name(name) for name in action.metric_names()}
    # The package opens a truncated report without complaint, and shows what it got to.
    if "profiler__replayer_passes" not in metrics and "gpu__time_duration.sum" not in metrics:
        raise FormatError("the report is truncated; capture or copy it again")
    launch = Launch(number, action.name(action.NameBase_DEMANGLED))
    launch.measures = [_measure(name, metric) for name, metric in metrics.items()]
    launch.find_dimensions()
    for result in action.rule_results_as_dicts():
        if text := result.get("rule_message", {}).get("message"):
            speedup = result.get("speedup_estimation", {}).get("speedup")
            launch.advice.append(Advice(result.get("rule_identifier", ""), text, speedup))
    return launch


def read_report(path: Path) -> list[Launch]:
    """Raises ImportError without the package."""
    import ncu_report

    try:
        report = ncu_report.load_report(str(path))
        actions = [action for ranges in report for action in ranges]
    except (RuntimeError, OSError) as error:
        raise FormatError(f"the report is damaged ({error}); capture or copy it again") from error
    if not actions:
        raise FormatError("the report is damaged or empty; capture or copy it again")
    return [_launch(number, action) for number, action in enumerate(actions)]
