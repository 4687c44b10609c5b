"""A training log beside a GPU trace: train_series.sh, train_smoke.sh and profile_command.sh."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from mltrace.commands.importing.source import Find, Monitor, Source
from mltrace.commands.importing.tree import Tree
from mltrace.record.model import Outcome

_SLEEP_S = 5
# This arm looks for the memory limit.
_PROBE = 5
_ARM_FILE = r"(.+)_gpu_(?:trace|pre|post)\.csv|(E\d+_bs\d+_.+)\.log"
_COMPILE = {"nocompile": "false", "compile_ro": "reduce-overhead", "compile": "true"}
# The script reads the clock once for each of its two files.
_STAMPS_APART_S = 1


def _arm_params(name: str) -> dict[str, str]:
    params = {"name": name}
    if bs := re.search(r"(?:^|_)bs(\d{1,9})(?:_|$)", name, re.IGNORECASE):
        params["bs"] = str(int(bs[1]))
    if mode := re.search(rf"(?<!no)_({'|'.join(_COMPILE)})$", name.lower()):
        params["compile"] = _COMPILE[mode[1]]
    return params


def _arm(tree: Tree, folder: Path, name: str) -> Source | None:
    log = tree.named(folder, f"{name}.log")
    trace, before, after = (
        tree.named(folder, f"{name}_gpu_{part}.csv") for part in ("trace", "pre", "post")
    )
    if not (main := log or trace):
        return None
    number = re.match(r"E(\d{1,3})_", name, re.IGNORECASE)
    return Source(
        name,
        "train",
        main,
        int(number[1]) if number else 0,
        _arm_params(name),
        log=log,
        # The second snapshot is taken once the monitor has been stopped.
        monitor=Monitor(trace, _SLEEP_S, outlives_failure=after is None) if trace else None,
        rest=list(filter(None, [before, after])),
    )


def series(tree: Tree, folder: Path) -> Iterator[Find]:
    names = {(m[1] or m[2]).lower(): m[1] or m[2] for _, m in tree.matching(folder, _ARM_FILE)}
    arms = list(filter(None, (_arm(tree, folder, name) for name in names.values())))
    if any(arm.log for arm in arms):
        arms.sort(key=lambda arm: (arm.number, arm.name))
        if arms[-1].number == _PROBE:
            arms[-1] = replace(arms[-1], allow=(Outcome.OK, Outcome.OOM))
        yield Find("train_series", folder, arms, is_sweep=True)


def smoke(tree: Tree, folder: Path) -> Iterator[Find]:
    if log := tree.named(folder, "smoke.log"):
        path = tree.named(folder, "gpu_trace.csv")
        trace = Monitor(path, _SLEEP_S, outlives_failure=True) if path else None
        source = Source("smoke", "train", log, params={"name": "smoke"}, log=log, monitor=trace)
        yield Find("train_smoke", folder, [source])


def _stamped(tree: Tree, folder: Path, pattern: str) -> dict[float, Path]:
    found = {}
    for path, match in tree.matching(folder, pattern.replace("STAMP", r"(\d{8}_\d{6})")):
        with suppress(ValueError, OverflowError):
            found[datetime.strptime(match[1], "%Y%m%d_%H%M%S").timestamp()] = path
    return found


def profiles(tree: Tree, folder: Path) -> Iterator[Find]:
    traces = _stamped(tree, folder, r"gpu_profile_STAMP\.csv")
    for time, log in _stamped(tree, folder, r"training_profile_STAMP\.txt").items():
        path = traces.pop(time, None) or traces.pop(time - _STAMPS_APART_S, None)
        source = Source(
            "profile",
            "run",
            log,
            params={"name": "profile"},
            log=log,
            monitor=Monitor(path, spans_job=True, outlives_failure=True) if path else None,
            started=time,
        )
        yield Find("profile_command", folder, [source])
