"""Finalize an ncu capture: export the report, validate it, and keep what it says."""

import re
from dataclasses import replace
from pathlib import Path

from mltrace.analysis.kernels import ncu as kernels
from mltrace.analysis.part import Part
from mltrace.formats.logs.lines import file_lines
from mltrace.formats.ncu import compressed
from mltrace.formats.ncu.launch import Launch, grid_text
from mltrace.formats.ncu.messages import Messages, read_messages, short_name
from mltrace.formats.ncu.report import read_report
from mltrace.formats.ncu.table import read_table
from mltrace.formats.text import FormatError
from mltrace.probes import ncu
from mltrace.record import tag_names
from mltrace.record.files import replacing, write_text
from mltrace.record.model import Capture
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.report import kernels as report


def _closest_first(names: list[str], pattern: str) -> list[str]:
    """Sort kernels by how many of the pattern's words they have, as only a few are shown.

    So `flash_fwd`, which is FlashAttention 2's name, leads to FlashAttention 3's `FlashAttnFwd`.
    """
    words = re.findall(r"[a-z]{3,}", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", pattern).lower())
    return sorted(names, key=lambda name: -sum(word in name.lower() for word in words))


def _why_no_report(messages: Messages, capture: Capture) -> str:
    if messages.available:
        launched = [short_name(name) for name in messages.available]
        names = kernels.listing(_closest_first(launched, capture.kernel))
        return f"ncu captured no launch of '{capture.kernel}'; the job launched: {names}"
    if messages.no_kernels:
        return f"ncu captured no launch of '{capture.kernel}'; list them with profiler.survey=true"
    return f"ncu wrote no report{f': {messages.errors[0]}' if messages.errors else ''}"


def _pages(run: RunDir) -> dict[str, Path]:
    return {"raw": run.artifacts.ncu_raw, "details": run.artifacts.ncu_details}


def _read_pages(run: RunDir, texts: dict[str, str], redactor: Redactor) -> list[Launch]:
    """The raw page's exact metrics, with the details page's advice."""
    pages = []
    for page, text in texts.items():
        write_text(_pages(run)[page], redactor.text(text))
        pages.append(read_table(text.splitlines(keepends=True)))
    advice = {launch.id: launch.advice for launch in pages[-1]}
    for launch in pages[0]:
        launch.advice = advice.get(launch.id, [])
    return pages[0]


def _exported(run: RunDir, program: str, redactor: Redactor) -> list[Launch]:
    texts = {page: ncu.export(program, run.ncu_report, page) for page in _pages(run)}
    return _read_pages(run, texts, redactor)


def _as_found(run: RunDir, found: dict[str, Path], redactor: Redactor) -> tuple[list[Launch], bool]:
    """Of an imported run, and whether from its report, which is exact where an export rounds."""
    failure = FormatError("reading its report needs ncu on PATH, or `pip install ncu-report`")
    if run.ncu_report.exists():
        try:
            if program := ncu.find():
                return _exported(run, program, redactor), True
        except FormatError as error:
            failure = error
        try:
            launches = read_report(run.ncu_report)
        except FormatError as error:
            failure = error
        except ImportError:
            pass
        else:
            for page, path in found.items():
                write_text(_pages(run)[page], redactor.text(path.read_text()))
            return launches, True
    if not found:
        raise failure
    return _read_pages(run, {page: p.read_text() for page, p in found.items()}, redactor), False


def _unpack_report(run: RunDir) -> None:
    """Newer versions of ncu compress the report, and secrets cannot be masked in that form."""
    for path in (run.ncu_report, run.ncu_report.with_suffix(compressed.SUFFIX)):
        if path.exists():
            if compressed.is_compressed(path):
                compressed.unpack(path, run.ncu_report)
            elif path != run.ncu_report:
                raise FormatError(f"{path.name} is empty or damaged; capture it again")
            return


def examine(run: RunDir, capture: Capture, redactor: Redactor) -> Part:
    tags = {tag_names.TIMED_UNDER: "ncu"}
    found = {}
    if capture.ncu:
        tags[tag_names.NCU] = ncu.version(capture.ncu) or "unknown"
    else:
        brought = {page: run.out / path.name for page, path in _pages(run).items()}
        found = {page: path for page, path in brought.items() if path.exists()}
    messages = read_messages(file_lines(run.log) if run.log.exists() else ())
    try:
        _unpack_report(run)
    except FormatError as error:
        if not found:
            return Part(tags=tags, invalid=str(error))
        # An import still has its exported pages. This is only its copy of the damaged report.
        run.ncu_report.unlink(missing_ok=True)
    if run.ncu_report.exists():
        # A report holds the command line.
        with replacing(run.artifacts.ncu_report) as scratch:
            scratch.write_bytes(redactor.keeping_length(run.ncu_report.read_bytes()))
    elif not found:
        return Part(tags=tags, invalid=_why_no_report(messages, capture))
    try:
        if capture.ncu:
            launches, exact = _exported(run, capture.ncu, redactor), True
        else:
            launches, exact = _as_found(run, found, redactor)
    except FormatError as error:
        return Part(tags=tags, invalid=str(error))
    part = _validated(run, capture, launches, messages, redactor)
    rounded = ["kernel/ is from ncu's CSV, which may round to three digits."] * (not exact)
    return replace(part, tags=tags | part.tags, notes=part.notes + rounded)


def _validated(
    run: RunDir, capture: Capture, launches: list[Launch], messages: Messages, redactor: Redactor
) -> Part:
    shapes = kernels.shapes(launches)
    write_text(run.artifacts.ncu_metrics, redactor.text(report.every_metric(launches)))
    write_text(run.artifacts.ncu_shapes, report.shape_table(shapes, capture.every_launch) + "\n")
    if len(launches) < messages.profiled:
        held = f"it holds {len(launches)} of the {messages.profiled} launches profiled"
        return Part(invalid=f"the report is truncated: {held}")
    grid = tuple(capture.grid) if capture.grid else None
    shape = kernels.select(shapes, grid)
    if shape is None:
        cause = kernels.wrong_grid(shapes, grid) if shapes else "the report holds no launch"
        return Part(invalid=cause)
    tags, notes = {}, []
    if capture.every_launch:
        first = shape.launches[0].id
        tags[tag_names.LAUNCH_SKIP] = str(first)
        notes.append(f"profiler.launch_skip={first} is the first launch of grid {grid_text(grid)}.")
    if capture.survey:
        return Part(tags=tags, notes=notes)
    launch = shape.typical
    # Of a loose export it is not known whether a duration was asked for.
    if shape.duration_ns is None and capture.cache:
        incomplete = f"launch {launch.id} has no duration; the report is incomplete"
        return Part(invalid=incomplete)
    metrics = kernels.headline(launch)
    tags |= {
        tag_names.KERNEL: short_name(launch.name),
        tag_names.KERNEL_GRID: grid_text(launch.grid),
    }
    if capture.cache:
        tags[tag_names.KERNEL_CACHE] = capture.cache
    if bound := kernels.bound(metrics):
        tags[tag_names.KERNEL_BOUND] = bound
    if launch.advice:
        write_text(run.artifacts.ncu_advice, report.advice(launch))
    if len(launches) > 1:
        which = f"grid {grid_text(grid)}" if grid else "the longest-running shape"
        notes.append(
            f"Of {len(launches)} launches captured, kernel/ is of id {launch.id}: {which}."
        )
    return Part(metrics, tags, notes)
