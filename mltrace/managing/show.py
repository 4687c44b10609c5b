"""Describe a run or a sweep: its result, or what is known so far if it still runs."""

import json
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mltrace.comparison.compare import Comparison, as_configured, with_sweeps
from mltrace.comparison.view import all_views
from mltrace.finalize import preview
from mltrace.finding.finder import Found, finding
from mltrace.finding.listing import RUNNING, as_document, is_running
from mltrace.record import annotations, tag_names
from mltrace.record.artifacts import Artifacts
from mltrace.record.findings import figures_in
from mltrace.record.model import MIN_EFFECT_PCT, Hints
from mltrace.record.run import NAMES, UNFINISHED, Run
from mltrace.record.rundir import RunDir
from mltrace.report import forms
from mltrace.report.layout import aligned, cell, local_time
from mltrace.tracking.notes import left_out
from mltrace.upload.left_out import StoreCheck
from mltrace.wording import one_line

_FACT_TAGS = {"host": tag_names.HOST, "GPU": tag_names.GPU, "commit": tag_names.COMMIT}


def _metrics_so_far(folder: RunDir) -> dict[str, float]:
    """Derive the metrics of a run that has no result, without writing to its directory."""
    with tempfile.TemporaryDirectory(prefix="mltrace-") as scratch:
        folder = RunDir(folder.path)
        folder.preview = Artifacts(Path(scratch))
        # The run may have just ended, or be another user's, whose secrets cannot be read.
        with suppress(FileNotFoundError, PermissionError):
            preview.refresh(folder)
            return dict(json.loads(folder.preview.summary.read_bytes())["metrics"])
    return {}


def _up_to_date(run: Run, folder: RunDir | None) -> Run:
    """Give a run that has no result its state, and its metrics so far."""
    if run.outcome != UNFINISHED:
        return run
    if folder is None:
        metrics = run.read_json(NAMES.summary).get("metrics", {})
    else:
        metrics = _metrics_so_far(folder)
    outcome = RUNNING if folder is None or is_running(folder) else UNFINISHED
    return replace(run, outcome=outcome, metrics={**run.metrics, **metrics})


def _document(run: Run) -> dict[str, Any]:
    return as_document(run) | {
        "deleted": run.deleted,
        "findings": run.findings,
        "figures": {name: figures_in(run.tags, name) for name in run.findings},
        "tags": run.tags,
        "params": run.params,
    }


def _facts(run: Run, found: Found) -> str:
    """Return the lines that say what a run or a sweep is, and where."""
    folder = found.folders.get(run.id)
    command = run.artifact(NAMES.command)
    lines = command.read_text(errors="replace").splitlines() if command else []
    advice = " (its mltrace has died; run `mltrace sync`)" if run.outcome == UNFINISHED else ""
    has_report = folder and folder.artifacts.report.exists()
    facts = [
        ("id", run.id),
        ("name", run.name if run.sweep != run.id else None),
        ("kind", run.kind),
        ("started", local_time(run.created)),
        ("outcome", run.outcome + advice),
        ("cause", str(run.cause or "")),
        ("left out", run.why_left_out),
        *(("note", note) for note in annotations.notes_in(run.tags)),
        ("tags", " ".join(f"{key}={value}" for key, value in run.users_tags.items())),
        *((label, run.tags.get(tag)) for label, tag in _FACT_TAGS.items()),
        *(("command", line) for line in lines),
        ("report", str(folder.artifacts.report) if folder and has_report else None),
        ("folder", str(folder.path) if folder and not has_report else None),
        ("store", found.reader.name if found.reader else None),
    ]
    return aligned([(label, text) for label, text in facts if text])


def _section(heading: str, lines: list[str]) -> str:
    return "\n- ".join([heading, *map(one_line, lines)]) if lines else ""


def _results_of_run(run: Run) -> list[str]:
    title = "metric (so far)" if run.outcome in (RUNNING, UNFINISHED) else "metric"
    rows = [
        (key, f"{value:,.0f}" if value == int(value) else cell(value))
        for key, value in sorted(run.metrics.items())
    ]
    remarks = [str(note) for note in run.read_json(NAMES.summary).get("notes", ())]
    return [
        aligned([(title, "value"), *rows]) if rows else "",
        *(view.details(run) for view in all_views()),
        _section("Findings", list(run.findings.values())),
        _section("Remarks", remarks),
    ]


def present_comparison(sweep: Run | None, jobs: list[Run]) -> Comparison:
    """Return the comparison as it is now, with the settings that the sweep had."""
    params = jobs[0].params
    texts = {key: params.get(f"compare.{key}", "null") for key in ("metric", "better")}
    metric, better = (None if text == "null" else text for text in texts.values())
    min_effect_pct = float(params.get("compare.min_effect_pct", MIN_EFFECT_PCT))
    hints = Hints(metric=metric, better=better, min_effect_pct=min_effect_pct)
    return with_sweeps(as_configured(jobs, hints), [sweep] if sweep else [], with_answer=True)


def _results_of_group(sweep: Run | None, jobs: list[Run]) -> list[str]:
    if not jobs:
        return []
    notes = [f"{run.id}: {note}" for run in jobs for note in annotations.notes_in(run.tags)]
    table = forms.as_text(present_comparison(sweep, jobs))
    return [_section("Notes", notes), "\n".join(map(one_line, table.split("\n")))]


def describe(name: str, uri: str | None, as_json: bool) -> str:
    with finding(uri) as finder:
        found = finder.find_readable(name)
        jobs = StoreCheck(uri, left_out).marked(found.jobs, found.folders)
        main = found.sweep if found.is_group else jobs[0]
        main = main and _up_to_date(main, found.folders.get(main.id))
        if as_json:
            document = _document(main) if main else {}
            if found.is_group:
                points = [_up_to_date(job, found.folders.get(job.id)) for job in jobs]
                document["runs"] = [_document(point) for point in points]
            return json.dumps(document, indent=1)
        if main and not found.is_group:
            results = _results_of_run(main)
        else:
            results = _results_of_group(main, jobs)
        facts = _facts(main, found) if main else ""
        return "\n\n".join(filter(None, [facts, *results]))
