"""List runs quickly, the newest first.

A folder can hold thousands of runs, and making a RunDir for each would take seconds. So this reads
only their small JSON files, and checks only the fields that a list shows.
"""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mltrace.errors import UsageError
from mltrace.record import annotations, owner, tag_names
from mltrace.record.model import FORMAT_VERSION, Header
from mltrace.record.run import NAMES, UNFINISHED, Run
from mltrace.record.rundir import ANNOTATIONS, HEADER, JOINED, RESULT, RunDir

# Two states that are shown in place of an outcome.
RUNNING = "running"
DAMAGED = "damaged"
# The attributes that describe a run in JSON and in data frames.
FIELDS = ("id", "name", "kind", "sweep", "created", "outcome", "cause", "commit")
_PROVENANCE = f"artifacts/{NAMES.provenance}"


def commit_of(run: Run) -> str | None:
    """Return the run's commit. A listed run has that tag only in its journal, which can be long."""
    if run.listed_from:
        with suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
            return str(_read(run.listed_from, _PROVENANCE)["git"]["commit"] or "") or None
    return run.tags.get(tag_names.COMMIT)


def fields_of(run: Run) -> dict[str, Any]:
    """Return the run's FIELDS, with its cause as a sentence."""
    values = (run.id, run.name, run.kind, run.sweep, run.created, run.outcome)
    return dict(zip(FIELDS, (*values, run.tags.get(tag_names.CAUSE), commit_of(run)), strict=True))


def as_document(run: Run) -> dict[str, Any]:
    """Return the JSON fields that `ls` and `show` share."""
    return fields_of(run) | {
        "tags": run.users_tags,
        "metrics": run.metrics,
        "excluded": run.is_excluded,
        "notes": annotations.notes_in(run.tags),
    }


def is_running(run: RunDir) -> bool:
    """Return whether a run without a result is alive, or may be alive on another host."""
    return run.is_locked("owner") or not owner.read(run.owner).is_here


def _read(folder: str, name: str) -> Any:
    with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
        return json.loads(file.read().decode())


def _listed(folder: str, files: list[str]) -> Run:
    header = _read(folder, HEADER)
    if RESULT in files:
        result = _read(folder, RESULT)
    else:
        state = RUNNING if is_running(RunDir(Path(folder))) else UNFINISHED
        result = {"outcome": state, "cause": None, "metrics": {}}
    if header["format"] > FORMAT_VERSION:
        raise ValueError("it has a later format")
    cause = {tag_names.CAUSE: str(result["cause"])} if result["cause"] else {}
    added = _read(folder, ANNOTATIONS)["tags"] if ANNOTATIONS in files else {}
    return Run(
        id=str(header["id"]),
        name=str(header["name"]),
        kind=str(header["kind"]),
        sweep=header["sweep"] and str(header["sweep"]),
        created=float(header["created"]),
        outcome=str(result["outcome"]),
        tags=header["tags"] | cause | added,
        metrics={**result["metrics"]},
        listed_from=folder,
    )


def _damaged(folder: str) -> Run:
    """Describe a run from what is left of it. It must keep its place, or `latest` would skip it."""
    run = RunDir(Path(folder))
    try:
        header = run.header
    except (UsageError, OSError):
        name = run.path.name
        sweep = name.partition(".")[0] if "." in name else None
        header = Header(name, "", "", run.path.stat().st_mtime, "", store=None, sweep=sweep)
    cause = run.damage() or f"{run.annotations} cannot be read."
    tags = header.tags | {tag_names.CAUSE: cause}
    return replace(Run.of_header(header), outcome=DAMAGED, tags=tags, listed_from=folder)


def has_tag(run: Run, key: str, value: str) -> bool:
    """Return whether a run has a tag. A run that was only listed is read whole if need be."""
    if run.listed_from and key.startswith(tag_names.OWN_PREFIXES):
        # Most of mltrace's own tags are in the journal, which is slow to read.
        folder = RunDir(Path(run.listed_from))
        return not folder.damage() and Run.of(folder, folder.result()).has_tag(key, value)
    return run.has_tag(key, value)


def newest_first(runs: list[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: (run.created, run.id), reverse=True)


def runs_in(outputs: Path) -> list[Run]:
    """Return the runs that are directly in a folder, with the sweeps' own runs."""
    try:
        folders = [entry.path for entry in os.scandir(outputs) if entry.is_dir()]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UsageError(f"Cannot list {outputs} ({error.strerror}). Work elsewhere.") from error
    runs = []
    for folder in folders:
        try:
            files = os.listdir(folder)  # noqa: PTH208
        except OSError:
            continue  # It was just deleted, or is somebody else's.
        # A node that was merged into the run of node 0 is not a job of its own.
        if HEADER in files and JOINED not in files:
            try:
                runs.append(_listed(folder, files))
            except (OSError, ValueError, TypeError, LookupError, RecursionError):
                with suppress(FileNotFoundError):
                    runs.append(_damaged(folder))
    return newest_first(runs)
