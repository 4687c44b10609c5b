"""Finalize what people read: a run's report, and a sweep's comparison."""

import shlex
from dataclasses import replace

from mltrace.analysis.comparison.compare import Comparison, as_configured
from mltrace.analysis.overview import timeline
from mltrace.errors import damage_warnings
from mltrace.record import tag_names
from mltrace.record.files import write_json, write_text
from mltrace.record.journal import History
from mltrace.record.model import Header, Result
from mltrace.record.run import NAMES, Run
from mltrace.record.rundir import RunDir
from mltrace.report import answer, forms, page
from mltrace.tracking import address


def _how_to_reproduce(header: Header) -> str:
    command = ["mltrace", "reproduce", header.id]
    if header.store and header.store != address.OFFLINE:
        command += ["--uri", header.store]
    old = header.tags.get(tag_names.REPRODUCES)
    origin = f"A reproduction of {forms.markdown_text(old)}. " if old else ""
    return f"{origin}To run it again: `` {shlex.join(command)} ``"


def _description(comparison: Comparison, header: Header) -> dict[str, str]:
    verdict = [forms.markdown_text(text) for text in [answer.answer(comparison)] if text]
    launched = any(run.artifact(NAMES.provenance) for arm in comparison.arms for run in arm.runs)
    # MLflow shows the first few lines only.
    lines = verdict + [_how_to_reproduce(header)] * launched
    lines += map(forms.markdown_text, answer.findings(comparison))
    return {tag_names.DESCRIPTION: "\n\n".join(lines)} if lines else {}


def of_run(run: RunDir, history: History, result: Result) -> dict[str, str]:
    """Returns tags."""
    if history.started:
        write_json(run.artifacts.timeline, timeline(run, history, result.ended, result.metrics))
    comparison = as_configured([Run.of(run, result)], run.header.hints)
    write_text(run.artifacts.report, page.render(f"{run.header.name}, {run.header.id}", comparison))
    return _description(comparison, run.header)


def of_sweep(sweep: RunDir) -> dict[str, str]:
    """Returns tags."""
    with damage_warnings() as damage:
        runs = [Run.of(point, point.result()) for point in sweep.points()]
        if not runs:
            return {}
        comparison, artifacts = as_configured(runs, sweep.header.hints), sweep.artifacts
    comparison = replace(comparison, warnings=[*damage, *comparison.warnings])
    for suffix, form in {
        ".txt": forms.as_text,
        ".md": forms.as_markdown,
        ".csv": forms.as_csv,
        ".json": forms.as_json,
    }.items():
        write_text(artifacts.comparison.with_suffix(suffix), form(comparison) + "\n")
    write_text(artifacts.report, page.render(sweep.header.name, comparison))
    return _description(comparison, sweep.header)
