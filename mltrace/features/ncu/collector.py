"""The collector of an ncu capture: export its report, check it, and derive the kernel/ metrics."""

import re
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from mltrace.analysis.part import Part
from mltrace.features.ncu import compressed, top_kernels
from mltrace.features.ncu import counters as kernels
from mltrace.features.ncu import kernels as report
from mltrace.features.ncu import program as ncu
from mltrace.features.ncu.launch import Launch, Messages, grid_text, read_messages
from mltrace.features.ncu.report import read_report
from mltrace.features.ncu.table import read_table
from mltrace.features.traces.classes import short_name
from mltrace.finalize.collector import Collector
from mltrace.finalize.evidence import Evidence
from mltrace.formats.logs.lines import file_lines
from mltrace.formats.text import FormatError
from mltrace.record import tag_names
from mltrace.record.arrivals import TimedLog
from mltrace.record.files import replacing, write_text
from mltrace.record.journal import Phase, read_history
from mltrace.record.model import Capture
from mltrace.record.rundir import TOP_KERNELS, RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.wording import listing

_BEFORE_READY = (
    "ncu captured only launches from before the server was ready, which are dummies of its warm-up "
    "or of a CUDA graph's capture"
)
_FOR_A_REQUEST = (
    "The launches from before the server was ready give no kernel/ metrics. To capture a request's "
    "launch, remove profiler.launch_skip and profiler.after_warmup, or skip more launches."
)
_NEVER_OPENED = (
    "ncu's capture was never opened, as the server has neither the observer nor /start_profile; "
    "set profiler.after_warmup=false"
)


def _closest_first(names: list[str], pattern: str) -> list[str]:
    """Sort kernels by how many of the pattern's words they have, as only a few are shown.

    So `flash_fwd`, which is FlashAttention 2's name, leads to FlashAttention 3's `FlashAttnFwd`.
    """
    words = re.findall(r"[a-z]{3,}", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", pattern).lower())
    return sorted(names, key=lambda name: -sum(word in name.lower() for word in words))


def _why_no_report(messages: Messages, capture: Capture) -> str:
    if capture.kernel == TOP_KERNELS and (messages.available or messages.no_kernels):
        return "the captured step launched none of the kernels that the first pass had found"
    if messages.available:
        launched = [short_name(name) for name in messages.available]
        names = listing(_closest_first(launched, capture.kernel))
        return f"ncu captured no launch of '{capture.kernel}'; the job launched: {names}"
    if messages.no_kernels:
        return f"ncu captured no launch of '{capture.kernel}'; list them with profiler.survey=true"
    return ": ".join(["ncu wrote no report", *messages.errors[:1]])


def _page_artifacts(run: RunDir) -> dict[str, Path]:
    """Return the artifact for each page that ncu exports as CSV."""
    return {"raw": run.artifacts.ncu_raw, "details": run.artifacts.ncu_details}


def _keep_pages(run: RunDir, pages: dict[str, str], redactor: Redactor) -> None:
    for page, text in pages.items():
        write_text(_page_artifacts(run)[page], redactor.text(text))


def _read_pages(run: RunDir, pages: dict[str, str], redactor: Redactor) -> list[Launch]:
    """Keep the pages, and return the raw page's launches with the details page's advice.

    If there is only one page, it serves for both.
    """
    _keep_pages(run, pages, redactor)
    tables = [read_table(text.splitlines(keepends=True)) for text in pages.values()]
    advice = {launch.id: launch.advice for launch in tables[-1]}
    for launch in tables[0]:
        launch.advice = advice.get(launch.id, [])
    return tables[0]


def _export_and_read(run: RunDir, program: str, redactor: Redactor) -> list[Launch]:
    pages = {page: ncu.export(program, run.ncu_report, page) for page in _page_artifacts(run)}
    return _read_pages(run, pages, redactor)


def _imported_pages(run: RunDir) -> dict[str, str]:
    """Return the text of each exported page that was imported with the run."""
    paths = {page: run.out / path.name for page, path in _page_artifacts(run).items()}
    return {page: path.read_text() for page, path in paths.items() if path.exists()}


def _unpack_report(run: RunDir) -> None:
    """Decompress the report of a newer ncu, because secrets cannot be masked in that form."""
    for path in (run.ncu_report, run.ncu_report.with_suffix(compressed.SUFFIX)):
        if path.exists():
            if compressed.is_compressed(path):
                compressed.unpack(path, run.ncu_report)
            elif path != run.ncu_report:
                raise FormatError(f"{path.name} is empty or damaged; capture it again")
            return


def _read_launches(
    run: RunDir, capture: Capture, messages: Messages, redactor: Redactor
) -> tuple[list[Launch], list[str]]:
    """Keep the report as an artifact, and return its launches and any notes. Raises FormatError."""
    try:
        _unpack_report(run)
        if not run.ncu_report.exists():
            raise FormatError(_why_no_report(messages, capture))
        # A report holds the command line, and so perhaps a secret.
        with replacing(run.artifacts.ncu_report) as scratch:
            scratch.write_bytes(redactor.keeping_length(run.ncu_report.read_bytes()))
        if capture.ncu:
            return _export_and_read(run, capture.ncu, redactor), []
        # If this machine's ncu can read the report, its exports replace the imported pages.
        _keep_pages(run, _imported_pages(run), redactor)
        return read_report(run.ncu_report, lambda found: _export_and_read(run, found, redactor)), []
    except FormatError:
        # An imported run may still have exported pages, which are less exact than a report.
        pages = {} if capture.ncu else _imported_pages(run)
        if not pages:
            raise
        note = "kernel/ is from ncu's CSV, which may round to three digits."
        return _read_pages(run, pages, redactor), [note]


def _count_before_ready(run: RunDir) -> int:
    """Return how many launches a server made before it was ready. ncu announces each in order."""
    phases = read_history(run.journal).phases if run.arrivals.exists() else {}
    if Phase.READY not in phases:
        return 0
    pieces = takewhile(
        lambda piece: piece[1] < phases[Phase.READY], TimedLog(run.log, run.arrivals).read()
    )
    lines = b"".join(data for data, _ in pieces).decode(errors="replace").splitlines()
    return read_messages(lines).profiled


def _describe_launch(run: RunDir, capture: Capture, launch: Launch) -> Part:
    """Return the metrics and tags of the launch that stands for the capture."""
    metrics = kernels.headline(launch)
    tags = {
        tag_names.KERNEL: short_name(launch.name),
        tag_names.KERNEL_GRID: grid_text(launch.grid),
        tag_names.KERNEL_CACHE: capture.cache,
        tag_names.KERNEL_BOUND: kernels.bound(metrics),
    }
    if launch.advice:
        write_text(run.artifacts.ncu_advice, report.advice(launch))
    return Part(metrics, {name: value for name, value in tags.items() if value})


def _summarise(
    run: RunDir, capture: Capture, launches: list[Launch], profiled: int, redactor: Redactor
) -> Part:
    """Check the launches against what was asked for, and against the number that ncu `profiled`."""
    shapes = kernels.shapes(launches)
    write_text(run.artifacts.ncu_shapes, report.shape_table(shapes, capture.every_launch) + "\n")
    if len(launches) < profiled:
        held = f"it holds {len(launches)} of the {profiled} launches profiled"
        return Part(invalid=f"the report is truncated: {held}")
    if not shapes:
        return Part(invalid="the report holds no launch")
    if run.top_kernels.exists():
        part, first = top_kernels.describe(run, launches, redactor)
        main = _describe_launch(run, capture, first) if first else Part()
        return replace(part, metrics=main.metrics | part.metrics, tags=main.tags | part.tags)
    grid = tuple(capture.grid) if capture.grid else None
    if not any(grid in (None, shape.typical.grid) for shape in shapes):
        return Part(invalid=kernels.wrong_grid(shapes, grid))
    if capture.survey and not capture.every_launch:
        return Part()
    dummies = _count_before_ready(run)
    shapes = kernels.shapes([launch for launch in launches if launch.id >= dummies])
    shape = next((shape for shape in shapes if grid in (None, shape.typical.grid)), None)
    if shape is None:
        finding = {f"{tag_names.FINDING_PREFIX}launch_before_ready": _FOR_A_REQUEST}
        return Part(tags=finding, invalid=_BEFORE_READY)
    if capture.every_launch:
        skip = shape.launches[0].id
        note = f"profiler.launch_skip={skip} is the first launch of grid {grid_text(grid)}."
        return Part(tags={tag_names.LAUNCH_SKIP: str(skip)}, notes=[note])
    launch = shape.typical
    # An export that was imported on its own has no cache state, and may never have had a duration.
    if shape.duration_ns is None and capture.cache:
        return Part(invalid=f"launch {launch.id} has no duration; the report is incomplete")
    part = _describe_launch(run, capture, launch)
    if len(launches) > 1:
        which = f"grid {grid_text(grid)}" if grid else "the longest-running shape"
        note = f"Of {len(launches)} launches captured, kernel/ is of id {launch.id}: {which}."
        part.notes.append(note)
    return part


def examine(run: RunDir, capture: Capture, redactor: Redactor) -> Part:
    """Read the capture. The run is invalid unless it holds the launch that was asked for."""
    tags = {tag_names.NCU: ncu.version(capture.ncu) or "unknown"} if capture.ncu else {}
    messages = read_messages(file_lines(run.log) if run.log.exists() else ())
    try:
        launches, notes = _read_launches(run, capture, messages, redactor)
    except FormatError as error:
        is_unopened = messages.no_kernels and Phase.NOT_PROFILED in read_history(run.journal).phases
        return Part(tags=tags, invalid=_NEVER_OPENED if is_unopened else str(error))
    write_text(run.artifacts.ncu_metrics, redactor.text(report.every_metric(launches)))
    part = _summarise(run, capture, launches, messages.profiled, redactor)
    return replace(part, tags=tags | part.tags, notes=part.notes + notes)


def collect(evidence: Evidence) -> Part:
    run, hints = evidence.run, evidence.run.header.hints
    # A job that has no log was never started.
    if hints.capture and (hints.imported or run.log.exists()):
        return examine(run, hints.capture, evidence.redactor)
    return Part()


COLLECTORS = [Collector("reading ncu's report", collect, profiler="ncu")]
