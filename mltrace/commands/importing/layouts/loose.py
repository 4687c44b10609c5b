"""Files that belong to no script's layout, told apart by their content."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import islice
from pathlib import Path

from mltrace.analysis import serving
from mltrace.analysis.training.progress import Training
from mltrace.commands.importing import monitor_files
from mltrace.commands.importing.content import pieces
from mltrace.commands.importing.evidence import MAX_KEPT_BYTES
from mltrace.commands.importing.layouts.attention import tables_in
from mltrace.commands.importing.monitor_files import Options
from mltrace.commands.importing.source import Find, Monitor, Skipped, Source
from mltrace.commands.importing.tree import Tree, head, plain_name
from mltrace.formats.attention import read_attention
from mltrace.formats.detect import TRACES, Format, detect, open_trace
from mltrace.formats.gpu.monitor_file import MAX_GPUS
from mltrace.formats.logs.observations import Reading
from mltrace.formats.logs.readers import server
from mltrace.formats.serving import TABLE_TITLE, is_perf_dump, is_summary, read_records
from mltrace.formats.text import FormatError, open_text, table_lines
from mltrace.record.model import Attention, Capture, Hints, Outcome
from mltrace.record.run import NAMES
from mltrace.record.rundir import ATTENTION_TABLES
from mltrace.record.secrets.redact import Redactor

# Source code and documents quote logs, and weights are large: neither is opened.
_SUFFIX = re.compile(r"|\.(log|txt|out|err|std(out|err)|[ct]sv|dmon|jsonl?|ncu-repz?|[oe]?\d+)")
_DATED_LINE = re.compile(r"^\[?(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:Z|[-+]\d\d:?\d\d)?)", re.M)
_FIRST_LINES_CHARS = 4096
_SERIES_CONSOLE = "Starting benchmark series at"
_SMOKE_SETTINGS = re.compile(r"Steps=(\d+) BS=(\d+) GC=(\S+) attn=(\S+) workers=(\d+)")
_SMOKE_KEYS = (
    *("steps", "bs", "args.gradient_checkpointing"),
    *("args.attn_implementation", "args.num_workers"),
)
_UNKNOWN = "no log, trace, ncu report, attention table or serving result that mltrace knows"


def _stem(path: Path) -> str:
    return re.sub(r"(\.(raw|details))?\.[^.]*$", "", plain_name(path)) or path.name


def _log(path: Path) -> Source | str:
    start = head(path)[:_FIRST_LINES_CHARS]
    if _SERIES_CONSOLE in start:
        return "the console of a whole series; its arms are imported from their own logs"
    training = Training(Hints(), Redactor())
    seen = training.read((piece.encode(), None) for piece in pieces(path))
    first = next((one.key for one in seen if isinstance(one, Reading)), None)
    if first or training.log.reported:
        kind = "serve" if first and first.startswith(server.PREFIX) else "train"
        source = Source(_stem(path), kind, path, log=path)
    elif any(TABLE_TITLE in piece for piece in pieces(path)):
        source = Source(_stem(path), "serve", path, client_log=path, outcome=Outcome.OK)
    elif training.log.failures.explain(None, ""):
        source = Source(_stem(path), "run", path, log=path)
    else:
        return _UNKNOWN
    if settings := _SMOKE_SETTINGS.search(start):
        source = replace(source, params=dict(zip(_SMOKE_KEYS, settings.groups(), strict=True)))
    if dated := _DATED_LINE.search(start):
        with suppress(ValueError, OverflowError):
            return replace(source, started=datetime.fromisoformat(dated[1]).timestamp())
    return source


def _results(path: Path) -> Source | str:
    """A data set's manifest has durations too, so bare records count only under a telling name."""
    with open_text(path) as file:
        text = file.read(MAX_KEPT_BYTES + 1)
    named = "result" in path.name.lower()
    if len(text) > MAX_KEPT_BYTES:
        return f"JSON of over {MAX_KEPT_BYTES >> 20} MiB, which is not searched for results"
    try:
        records = read_records(text)[0]
    except FormatError:
        if named:
            raise
        return _UNKNOWN
    whole = any(is_summary(record) or is_perf_dump(record) for record in records)
    requests = named and len(records) > 1 and len(serving.summarise({"": records}).metrics) > 2
    if not (whole or requests):
        return _UNKNOWN
    # A benchmark writes its summary last.
    outcome = Outcome.OK if whole else None
    return Source(_stem(path), "serve", path, out={"results.jsonl": path}, outcome=outcome)


def _attention(tree: Tree, path: Path) -> Source:
    tables, name = tables_in(tree, path.parent), path.parent.name
    if path not in tables.values() or list(tables) == [ATTENTION_TABLES[2]]:
        tables, name = {ATTENTION_TABLES[0]: path}, _stem(path)
    elif ATTENTION_TABLES[2] in tables and len(tables) == 2:
        # Without both of its parts, only the combined table has every row.
        tables = {ATTENTION_TABLES[0]: tables[ATTENTION_TABLES[2]]}
    for table in tables.values():
        with open_text(table) as file:
            if len({row.setup for row in read_attention(table_lines(file))}) > 1:
                raise FormatError("it mixes back ends, models or precisions; split it")
    return Source(
        name,
        "attention",
        path,
        notes=[
            "The grid that was asked for is not known, so only the rows themselves are checked."
        ],
        out=tables,
        rest=[path] * (path not in tables.values()),
        attention=Attention("", "", None),
        outcome=Outcome.OK,
    )


def _ncu_name(path: Path, found: Format) -> str:
    if found == Format.NCU_REPORT:
        return NAMES.ncu_report.name
    return (NAMES.ncu_raw if ".raw." in path.name else NAMES.ncu_details).name


def _capture(formats: dict[Path, Format], path: Path) -> Source:
    """A report, its exports and its log are one run if they share their name."""
    out, log = {_ncu_name(path, formats[path]): path}, None
    for other, found in formats.items():
        if _stem(other) == _stem(path):
            if found in (Format.NCU_REPORT, Format.NCU_CSV):
                out.setdefault(_ncu_name(other, found), other)
            elif found == Format.LOG and "==PROF==" in head(other):
                log = other
    return Source(
        _stem(path),
        "run",
        path,
        notes=["The job's own end is not known: the outcome is that of the capture."],
        log=log,
        out=out,
        capture=Capture("", ".*", None, "", False, False),
        outcome=Outcome.OK,
    )


def _source(tree: Tree, path: Path, formats: dict[Path, Format], options: Options) -> Source | str:
    """Or why it is none."""
    found = formats[path]
    if found in TRACES:
        with open_trace(path, monitor_files.columns_for(path, options)) as trace:
            gpus = [sample.gpu for sample in islice(trace, MAX_GPUS + 1)]
        if len(set(gpus)) == len(gpus):
            return "one row for each GPU: a snapshot, and no trace"
        cause = "a GPU trace does not say how its job ended"
        return Source(_stem(path), "run", path, monitor=Monitor(path), cause=cause)
    if found == Format.ATTENTION_CSV:
        return _attention(tree, path)
    if found == Format.SERVING_RESULTS:
        return _results(path)
    return _log(path) if found == Format.LOG else _capture(formats, path)


def _format(path: Path, options: Options) -> Format:
    found = detect(path)
    return detect(path, options.columns) if found == Format.LOG and options.columns else found


def files(tree: Tree, folder: Path, options: Options) -> Iterator[Find | Skipped]:
    formats = {}
    for path in tree.files(folder):
        try:
            if _SUFFIX.fullmatch(Path(plain_name(path)).suffix.lower()):
                formats[path] = _format(path, options)
            else:
                yield Skipped(path, "not a log, table or report by its name")
        except (FormatError, OSError) as error:
            yield replace(Skipped.of(path, error), is_failure=isinstance(error, OSError))
    claimed: set[Path] = set()
    # Logs come last, as a capture may claim one.
    for path in sorted(formats, key=lambda path: formats[path] == Format.LOG):
        try:
            if path not in claimed:
                source = _source(tree, path, formats, options)
                if isinstance(source, str):
                    yield Skipped(path, source)
                else:
                    claimed.update(source.files)
                    yield Find(f"loose {formats[path]}", folder, [source])
        except (FormatError, OSError) as error:
            yield Skipped.of(path, error)
