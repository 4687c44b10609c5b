"""The table of features. The core names no feature: it asks this table for their parts.

A part is given as "MODULE.NAME" within the feature's folder, and NAME is a list. Its module is
imported only when a process asks for that kind of part, so each process loads only what it needs.
"""

import functools
import importlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Command(NamedTuple):
    """A command's module has `add_arguments(parser)`, and `run(args)`, which returns the status."""

    module: str
    # The command's line in `mltrace --help`.
    summary: str
    # Whether it takes KEY=VALUE settings as a job does: between its flags, or from `mlflow run`.
    takes_settings: bool = False
    # Whether it starts a job or a server, which must get the user's environment. Every other
    # command runs with mltrace's settings for MLflow.
    keeps_environment: bool = False
    # Whether it takes a job's command line. It gets the words that are not its own as `job_words`.
    takes_job: bool = False


@dataclass(frozen=True)
class Feature:
    commands: Mapping[str, Command] = field(default_factory=dict)
    # Each a jobs.kinds.Kind, which is also a command.
    kinds: str = ""
    # Each a jobs.profilers.Profiler.
    profilers: str = ""
    # Each takes the Plan and the config of any job, and returns the Plan with its watchers added.
    watchers: str = ""
    # Further watchers, by the key of the config without which a job has no use for them.
    watchers_by_key: Mapping[str, str] = field(default_factory=dict)
    # Each an analysis.outcome.Judge.
    judges: str = ""
    # Each a finalize.collector.Collector.
    collectors: str = ""
    # Each a sweep.search.SearchFactory.
    searches: str = ""
    # Each a comparison.view.View: how the feature's runs are compared and shown.
    views: str = ""
    # Each a managing.doctor.Check.
    doctor_checks: str = ""
    # Not a part, but a pattern for the keys of its series that are not by training step. The last
    # value of such a series is not a metric of the run.
    other_series: str = ""


# Parts of one kind run, and are shown, in this order.
FEATURES = {
    "training": Feature(
        kinds="job.KINDS",
        watchers="step_on.WATCHERS",
        watchers_by_key={"until": "until.WATCHERS"},
        judges="outcome.JUDGES",
        collectors="collector.COLLECTORS",
        views="view.VIEWS",
    ),
    "compiling": Feature(collectors="collector.COLLECTORS", views="view.VIEWS"),
    "hangs": Feature(
        commands={"stacks": Command("command", "show where each process of a live run is now")},
        watchers="watcher.WATCHERS",
        collectors="collector.COLLECTORS",
    ),
    "memory": Feature(
        watchers="watcher.WATCHERS",
        collectors="collector.COLLECTORS",
    ),
    "serving": Feature(
        kinds="job.KINDS",
        judges="outcome.JUDGES",
        collectors="collector.COLLECTORS",
        views="view.VIEWS",
        other_series="by_stage/",
    ),
    "attention": Feature(
        kinds="job.KINDS",
        collectors="collector.COLLECTORS",
        views="view.VIEWS",
        other_series="attention/.*/us_by_",
    ),
    "ncu": Feature(
        profilers="profiler.PROFILERS",
        collectors="collector.COLLECTORS",
        views="view.VIEWS",
        doctor_checks="doctor.CHECKS",
    ),
    "traces": Feature(
        commands={"trace": Command("command", "trace a few steps of a live run, and profile them")},
        watchers="requests.WATCHERS",
        profilers="profiler.PROFILERS",
        collectors="collector.COLLECTORS",
        views="view.VIEWS",
    ),
    "check": Feature(
        watchers_by_key={"check": "passes.WATCHERS"},
        collectors="collector.COLLECTORS",
        views="view.VIEWS",
    ),
    "searches": Feature(
        commands={
            "bisect": Command(
                "bisecting.command",
                "find the commit that made a job slower",
                keeps_environment=True,
                takes_job=True,
            )
        },
        searches="choose.SEARCHES",
        collectors="collector.COLLECTORS",
        views="view.VIEWS",
    ),
    "tune": Feature(
        commands={
            "tune": Command(
                "command",
                "make an unmodified job faster, and say which edits do the same",
                keeps_environment=True,
                takes_job=True,
            )
        },
        watchers="speedups.WATCHERS",
        collectors="effects.COLLECTORS",
        views="view.VIEWS",
    ),
    "reproducing": Feature(
        commands={
            "reproduce": Command(
                "command",
                "run a stored run again, on its own code and config",
                takes_settings=True,
                keeps_environment=True,
            )
        },
    ),
    "importing": Feature(
        commands={
            "import": Command("command", "log an old folder of results as runs"),
            "inspect": Command(
                "inspection",
                "summarise one log, monitor file, ncu report, attention CSV or serving result",
            ),
        },
        judges="outcome.JUDGES",
        collectors="collector.COLLECTORS",
    ),
}


def commands() -> dict[str, Command]:
    """Return the features' commands, each with its module's name within mltrace."""
    return {
        name: command._replace(module=f"features.{folder}.{command.module}")
        for folder, feature in FEATURES.items()
        for name, command in feature.commands.items()
    }


def other_series() -> list[str]:
    return [feature.other_series for feature in FEATURES.values() if feature.other_series]


def _imported(folder: str, part: str) -> list[Any]:
    module, _, name = part.rpartition(".")
    path = f"mltrace.features.{folder}.{module}"
    return getattr(importlib.import_module(path), name) if name else []


def watchers(keys: Collection[str]) -> Iterator[Any]:
    """Yield the watchers for a job that has set these keys."""
    for folder, feature in FEATURES.items():
        wanted = [part for key, part in feature.watchers_by_key.items() if key in keys]
        for part in (feature.watchers, *wanted):
            yield from _imported(folder, part)


def each(kind: str) -> Iterator[Any]:
    """Yield the parts for one field of Feature. A feature is imported when its turn comes."""
    for folder, feature in FEATURES.items():
        yield from _imported(folder, getattr(feature, kind))


@functools.cache
def parts(kind: str) -> list[Any]:
    """Return the parts that all features give for one field of Feature, such as "collectors"."""
    return list(each(kind))
