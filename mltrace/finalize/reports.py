"""Write what people read: a run's report, a sweep's comparison, and the MLflow description."""

import json
import re
import shlex
from dataclasses import replace

from mltrace.analysis.overview import overview
from mltrace.analysis.part import Part
from mltrace.comparison.compare import Comparison, as_configured, with_sweeps
from mltrace.errors import damage_warnings, describe
from mltrace.record import tag_names
from mltrace.record.files import write_json, write_text
from mltrace.record.journal import History
from mltrace.record.model import Result
from mltrace.record.run import NAMES, Run
from mltrace.record.rundir import RunDir
from mltrace.report import answer, forms, labels, page, sections
from mltrace.tracking import address

_FORMS = {
    ".txt": forms.as_text,
    ".md": forms.as_markdown,
    ".csv": forms.as_csv,
    ".json": forms.as_json,
}
# What MLflow's Markdown could take for formatting, HTML, a link, a mention, an emoji or a list.
_MARKDOWN_SYNTAX = re.compile(
    r"[\\`*<~@]|\b_|_\b|\]\s?[(\[:]|&#?\w+;|://|www\.|:\w+:|^([-+=>#|]|\d+[.)] )"
)


def _paragraph(text: str) -> str:
    """Return text that reads the same as Markdown and in MLflow's table, which shows it raw."""
    line = " ".join(text.split())
    # Markdown shows an indented line as it is.
    return f"    {line}" if _MARKDOWN_SYNTAX.search(line) else line


def _opening(comparison: Comparison, own: Run) -> list[str]:
    """Return a sweep's verdict and its failures, or a run's figure or the cause of its failure."""
    if own.cause and not own.is_sweep:
        return [f"{own.cause} (outcome: {own.outcome})"]
    lines = [answer.answer(comparison) or " ".join(answer.about_one_arm(comparison))]
    for heading, problems in sections.problems(comparison).items():
        lines += [f"{heading}. {problems[0]}", *problems[1:]]
    return lines


def description(comparison: Comparison, own: Run, store: str | None, *remarks: str) -> str:
    """Describe a run or a sweep. What matters most comes first, as MLflow shows few lines."""
    short = labels.shortener([arm.name for arm in comparison.arms])
    lines = [_paragraph(short(line)) for line in (*_opening(comparison, own), *remarks)]
    # An imported run has no provenance, and cannot be reproduced.
    if any(run.artifact(NAMES.provenance) for arm in comparison.arms for run in arm.runs):
        uri = ["--uri", store] if store and store != address.OFFLINE else []
        original = own.tags.get(tag_names.REPRODUCES)
        origin = f"A reproduction of {original}. " if original else ""
        command = shlex.join(["mltrace", "reproduce", own.id, *uri])
        lines += [_paragraph(f"{origin}To run it again:"), f"    {command}"]
    lines += [_paragraph(short(line)) for line in sections.findings(comparison)]
    return "\n\n".join(lines)


def _write_run_report(run: RunDir, history: History, result: Result) -> Part:
    if history.started:
        write_json(run.artifacts.timeline, overview(run, history, result))
    own = Run.of(run, result)
    comparison = as_configured([own], run.header.hints)
    title = f"{run.header.name}, {run.header.id}"
    postmortem = sorted(run.artifacts.postmortem.glob("*.txt"))
    write_text(run.artifacts.report, page.render(title, comparison, run.artifacts.root, postmortem))
    return Part(tags={tag_names.DESCRIPTION: description(comparison, own, run.header.store)})


def _write_sweep_report(sweep: RunDir, result: Result) -> Part:
    with damage_warnings() as damage:
        runs = [Run.of(point, point.result()) for point in sweep.points()]
        if not runs:
            return Part()
        left_out = json.loads(sweep.left_out.read_bytes()) if sweep.left_out.exists() else []
        runs = [replace(r, deleted=r.id in left_out and not r.is_excluded) for r in runs]
        comparison = as_configured(runs, sweep.header.hints)
        own = Run.of(sweep, result)
        comparison = with_sweeps(comparison, [own], with_answer=True)
    comparison = replace(comparison, warnings=[*damage, *comparison.warnings])
    for suffix, form in _FORMS.items():
        write_text(sweep.artifacts.comparison.with_suffix(suffix), form(comparison) + "\n")
    write_text(sweep.artifacts.report, page.render(own.name, comparison, sweep.artifacts.root))
    return Part(tags={tag_names.DESCRIPTION: description(comparison, own, sweep.header.store)})


def write(run: RunDir, history: History, result: Result) -> Part:
    """Write the report of a run or a sweep. Return its description, or a note if it failed."""
    try:
        if run.header.is_sweep:
            return _write_sweep_report(run, result)
        return _write_run_report(run, history, result)
    except OSError:
        raise
    except Exception as error:
        return Part(notes=[f"No report ({describe(error)})."])
