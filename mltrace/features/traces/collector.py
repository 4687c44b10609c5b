"""The collector of profiler=timeline: publish the traces, and break the step down."""

import gzip
import json
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from mltrace.analysis.part import Part
from mltrace.features import serving
from mltrace.features.traces import anomaly, findings, measure, requests, tables, window
from mltrace.features.traces import trace as traces
from mltrace.features.traces.profile import Profile, by_kernel, by_operator
from mltrace.features.training import speed
from mltrace.finalize.collector import Collector
from mltrace.finalize.evidence import Evidence
from mltrace.formats.observer import Process
from mltrace.formats.text import PIECE_CHARS, FormatError, read_start
from mltrace.record import tag_names
from mltrace.record.artifacts import Artifacts
from mltrace.record.files import replacing, write_text
from mltrace.record.findings import figures_in, with_figures
from mltrace.record.model import Place
from mltrace.record.rundir import OUT
from mltrace.record.secrets.redact import Redactor, find_secrets
from mltrace.report.layout import csv_text

_EVENTS_AT_ONCE = 2000
# Of the traces that a job or a server wrote itself, only this many are uploaded.
_MAX_FOUND = 16
_OWN_PROFILER = (
    "The job runs a profiler of its own, so mltrace started none. Have it write its trace into "
    f"{OUT}, or turn it off."
)
_NO_KERNELS = (
    "No step/ metrics: the job trains on a GPU, but its trace has no kernel. Look for an error of "
    "CUPTI in the log, and stop any other profiler, such as nsys."
)


def _json(value: Any) -> str:
    return json.dumps(value, default=float, ensure_ascii=False)


def _masked_metadata(metadata: dict[str, Any], redactor: Redactor) -> dict[str, Any]:
    """Mask the metadata. A value that has a secret in a number or a key becomes a string."""
    masked = redactor.tree(metadata)
    for key, value in masked.items():
        if redactor.text(_json(value)) != _json(value):
            masked[key] = redactor.text(_json(value))
    return dict(masked)


def _publish(source: Path, target: Path, redactor: Redactor) -> None:
    """Write a gzipped copy without secrets. Only strings are masked, so that it stays JSON."""
    metadata = traces.read_metadata(source)
    own_secrets = find_secrets(metadata, "", redactor.names)
    redactor = Redactor([*redactor.values, *own_secrets], redactor.names)
    without_events = _json(_masked_metadata(metadata, redactor) | {traces.EVENTS_KEY: []})
    events = traces.read_events(source, use_float=False, devices={})
    with replacing(target) as scratch, gzip.open(scratch, "wt", 6, "utf-8", "replace") as file:
        file.write(without_events.removesuffix("]}"))
        separator = "\n"
        while batch := list(islice(events, _EVENTS_AT_ONCE)):
            text = _json(batch)
            if redactor.text(text) != text:
                text = _json(redactor.tree(batch))
            file.write(separator + text[1:-1])
            separator = ",\n"
        file.write("\n]}\n")


def _is_trace(path: Path) -> bool:
    try:
        return path.is_file() and traces.is_trace(read_start(path, PIECE_CHARS))
    except FormatError:
        # Reading it whole then says what is wrong.
        return "trace" in path.name


def _found_traces(out: Path) -> list[Path]:
    """Return the traces that the job wrote itself. Shorter names first puts rank 2 before 10.

    The trace of sglang's diffusion front end, which runs no model, comes last.
    """
    paths = [*out.rglob("*.json"), *out.rglob("*.json.gz")]
    found = filter(_is_trace, paths)
    return sorted(found, key=lambda path: ("-host.trace." in path.name, len(str(path)), path))


def _why_no_trace(evidence: Evidence) -> list[str]:
    processes, place = evidence.processes, Place.of(evidence.run.header.tags)
    states = {process.window.state for process in processes}
    steps = max((process.steps for process in processes), default=0)
    if "own_profiler" in states:
        return [_OWN_PROFILER]
    if evidence.run.header.kind == serving.KIND:
        return [f"No trace: the server wrote none into {OUT}. Read its log."]
    if "open" in states:
        return ["No trace: the job was ended while it was being traced. Let it run for longer."]
    if "waiting" in states:
        return [
            f"No trace: the job ended after {steps} steps, before the trace was to start. Train "
            "for longer, or set an earlier profiler.start."
        ]
    if not steps:
        return ["No trace: the observer saw no step, and so could not start one."]
    return [] if place else ["No trace: the job has none of the ranks in profiler.ranks."]


def _fit(
    evidence: Evidence, profile: Profile, process: Process | None
) -> tuple[Profile, list[str]]:
    """Return the profile, fitted to the untraced steps if possible, and otherwise with a note."""
    metrics = evidence.result.metrics
    if evidence.run.header.kind == serving.KIND:
        return profile, []
    if evidence.result.tags.get(tag_names.STEP_TIME_FROM, speed.LOG) == speed.LOG:
        return profile, ["No step/ metrics: they need the step time of enough untraced steps."]
    if not profile.steps:
        return profile, ["No step/ metrics: the trace marks no step. Call the profiler's step()."]
    if process and not window.is_timed(process, evidence.processes):
        note = "No step/ metrics: the trace is of a short process, and step_time_s is of another."
        return profile, [f"{note} Set a profiler.start above {process.steps}."]
    process = process or Process()
    if fitted := window.fitted(profile, metrics, process):
        throttling = figures_in(with_figures(evidence.result.tags), "throttled")
        return window.at_steady_clock(fitted, metrics, throttling), []
    ratio = window.size_ratio(process)
    why = f" Their inputs were {ratio:.2f} times the usual size." if ratio != 1 else ""
    if window.misses_long_steps(profile, metrics, process):
        why += " Some steps take much longer, as with an RL loop's rollouts: trace a whole cycle."
    note = (
        f"No step/ metrics: the traced steps were not typical.{why} They were busy for "
        f"{profile.busy_s:.3g} s each, and step_time_s is {metrics['step_time_s']:.3g}. Raise "
        "profiler.steps, or choose others with profiler.start."
    )
    return profile, [note]


def _write_tables(profile: Profile, artifacts: Artifacts) -> None:
    write_text(artifacts.step_profile, profile.as_json())
    rows = profile.rows
    for path, records in (
        (artifacts.operator_table, tables.row_records(profile, "operator", by_operator(rows))),
        (artifacts.kernel_table, tables.row_records(profile, "kernel", by_kernel(rows))),
        (artifacts.module_table, tables.module_records(profile)),
        (artifacts.shape_table, tables.shape_records(profile)),
    ):
        if records:
            write_text(path, csv_text([records[0], *map(dict.values, records)], line_end="\n"))


def _analyse(evidence: Evidence, path: Path, name: str, process: Process | None) -> Part:
    """Break the step down by one trace. `process` is given if the observer recorded that trace."""
    trace = traces.read_trace(path)
    profile = window.profile_of(trace, process) if process else measure.profile(trace)
    if profile is None:
        note = "No step/ metrics: each traced step held a pause, or the job's end."
        return Part(notes=[f"{note} Choose others with profiler.start."])
    if not profile.on_gpu and any(process.gpu_seconds for process in evidence.processes):
        return Part(notes=[_NO_KERNELS])
    profile, notes = _fit(evidence, profile, process)
    profile = replace(profile.with_names(evidence.redactor.text), trace=name)
    _write_tables(profile, evidence.artifacts)
    found = findings.find(profile)
    if f"{tag_names.FINDING_PREFIX}starved" in evidence.result.tags:
        found.pop("data_wait", None)
    tags = {tag_names.FINDING_PREFIX + key: text for key, text in found.items()}
    metrics = profile.metrics() if profile.is_fitted else measure.totals(trace)
    return Part(metrics, tags, [*map(evidence.redactor.text, traces.notes_on(trace)), *notes])


def collect(evidence: Evidence) -> Part:
    """Publish all traces, and analyse the first: the observer's lowest rank, or else the job's."""
    run = evidence.run
    requested = requests.traces(run, evidence.processes)
    is_planned = run.header.tags.get(tag_names.PROFILER) == "timeline"
    if not evidence.history.started or not (is_planned or requested):
        return Part()
    by_rank = sorted(evidence.processes, key=lambda process: process.identity.rank)
    recorded: dict[Path, Process | None]
    recorded = {run.traces / p.window.file: p for p in by_rank if p.window.state == "closed"}
    # The trace of a period of time has no steps of its process.
    recorded |= {path: p if p.window.first_step else None for path, p in requested.items()}
    found = _found_traces(run.out) if is_planned else []
    if run.header.kind == serving.KIND:
        found = requests.model_first(found)
    if not (recorded or found):
        return Part(notes=_why_no_trace(evidence))
    notes = []
    if len(found) > _MAX_FOUND:
        notes.append(f"Only {_MAX_FOUND} of the {len(found)} traces in {run.out} were uploaded.")
    part = None
    for path in [*recorded, *found[:_MAX_FOUND]]:
        name = path.name if path in recorded else f"job/{path.relative_to(run.out)}"
        name = evidence.redactor.text(name).removesuffix(".gz")
        try:
            _publish(path, evidence.artifacts.traces / f"{name}.gz", evidence.redactor)
            process = recorded.get(path)
            is_of_other_steps = process and (process.window.is_outdated or not process.spans)
            if part is None and not (path in requested and is_of_other_steps):
                part = _analyse(evidence, path, f"{name}.gz", process)
                if len(recorded) + len(found) > 1 or found:
                    notes.append(f"The figures of the trace are from {name}.")
        except FormatError as error:
            notes.append(f"{path} cannot be read: {error}.")
    return replace(part, notes=notes + part.notes) if part else Part(notes=notes)


def _distortion(evidence: Evidence) -> Part:
    """Mark a run that was traced for a period of time, as no step can be left out for that."""
    requested = requests.traces(evidence.run, evidence.processes)
    ends = [path.stat().st_mtime for path, p in requested.items() if not p.window.first_step]
    first_step = min((p.spans[0].time for p in evidence.processes if p.spans), default=0)
    is_distorted = any(end > first_step for end in ends)
    return Part(tags={tag_names.TIMED_UNDER: "torch.profiler"} if is_distorted else {})


COLLECTORS = [
    Collector("reading the traces", collect),
    Collector("marking distorted timings", _distortion),
    Collector("looking for anomaly mode", anomaly.collect),
]
