"""Finalize an ncu capture: export the report, validate it, and keep what it says."""

from mltrace.analysis import kernels
from mltrace.analysis.part import Part
from mltrace.formats.lines import file_lines
from mltrace.formats.ncu.launch import Launch, grid_text
from mltrace.formats.ncu.messages import Messages, read_messages, short_name
from mltrace.formats.ncu.table import read_table
from mltrace.formats.text import FormatError
from mltrace.probes import ncu
from mltrace.record.files import replacing, write_text
from mltrace.record.model import Capture
from mltrace.record.redact import Redactor
from mltrace.record.rundir import RunDir
from mltrace.report import kernels as report


def _why_no_report(messages: Messages, capture: Capture) -> str:
    if messages.available:
        names = kernels.listing([short_name(name) for name in messages.available])
        return f"ncu captured no launch of '{capture.kernel}'; the job launched: {names}"
    if messages.no_kernels:
        return f"ncu captured no launch of '{capture.kernel}'; list them with profiler.survey=true"
    return f"ncu wrote no report{f': {messages.errors[0]}' if messages.errors else ''}"


def _exported(run: RunDir, capture: Capture, redactor: Redactor) -> list[Launch]:
    """The raw page's exact metrics, with the details page's advice."""
    # A report holds the command line.
    with replacing(run.artifacts.ncu_report) as scratch:
        scratch.write_bytes(redactor.keeping_length(run.ncu_report.read_bytes()))
    pages = []
    for page, path in (("raw", run.artifacts.ncu_raw), ("details", run.artifacts.ncu_details)):
        text = ncu.export(capture.ncu, run.ncu_report, page)
        write_text(path, redactor.text(text))
        pages.append(read_table(text.splitlines(keepends=True)))
    advice = {launch.id: launch.advice for launch in pages[1]}
    for launch in pages[0]:
        launch.advice = advice.get(launch.id, [])
    return pages[0]


def examine(run: RunDir, capture: Capture, redactor: Redactor) -> Part:
    tags = {"mltrace.timed_under": "ncu", "mltrace.ncu": ncu.version(capture.ncu) or "unknown"}
    messages = read_messages(file_lines(run.log))
    if not run.ncu_report.exists():
        return Part(tags=tags, invalid=_why_no_report(messages, capture))
    try:
        launches = _exported(run, capture, redactor)
    except FormatError as error:
        return Part(tags=tags, invalid=str(error))
    shapes = kernels.shapes(launches)
    write_text(run.artifacts.ncu_metrics, redactor.text(report.every_metric(launches)))
    write_text(run.artifacts.ncu_shapes, report.shape_table(shapes, capture.every_launch) + "\n")
    if len(launches) < messages.profiled:
        held = f"it holds {len(launches)} of the {messages.profiled} launches profiled"
        return Part(tags=tags, invalid=f"the report is truncated: {held}")
    grid = tuple(capture.grid) if capture.grid else None
    shape = kernels.select(shapes, grid)
    if shape is None:
        cause = kernels.wrong_grid(shapes, grid) if shapes else "the report holds no launch"
        return Part(tags=tags, invalid=cause)
    notes = []
    if capture.every_launch:
        first = shape.launches[0].id
        tags["mltrace.launch_skip"] = str(first)
        notes.append(f"profiler.launch_skip={first} is the first launch of grid {grid_text(grid)}.")
    if capture.survey:
        return Part(tags=tags, notes=notes)
    launch = shape.typical
    if shape.duration_ns is None:
        incomplete = f"launch {launch.id} has no duration; the report is incomplete"
        return Part(tags=tags, invalid=incomplete)
    metrics = kernels.headline(launch)
    tags |= {
        "mltrace.kernel": short_name(launch.name),
        "mltrace.kernel_grid": grid_text(launch.grid),
        "mltrace.kernel_cache": capture.cache,
    }
    if bound := kernels.bound(metrics):
        tags["mltrace.kernel_bound"] = bound
    if launch.advice:
        write_text(run.artifacts.ncu_advice, report.advice(launch))
    if len(launches) > 1:
        which = f"grid {grid_text(grid)}" if grid else "the longest-running shape"
        notes.append(
            f"Of {len(launches)} launches captured, kernel/ is of id {launch.id}: {which}."
        )
    return Part(metrics, tags, notes)
