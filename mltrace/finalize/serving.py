"""Finalize a serving client's results: keep its files, and turn them into metrics."""

from dataclasses import replace

from mltrace.analysis import serving
from mltrace.analysis.part import Part
from mltrace.formats.logs.lines import file_lines
from mltrace.formats.serving import Record, is_summary, read_benchmark_table, read_records
from mltrace.formats.text import FormatError, open_text
from mltrace.record.files import write_text
from mltrace.record.rundir import OUT, RunDir
from mltrace.record.secrets.redact import Redactor

_MAX_BYTES = 256 << 20


def examine(run: RunDir, redactor: Redactor, succeeded: bool) -> Part:
    files: dict[str, list[Record]] = {}
    notes, damaged = [], None
    for path in run.result_files():
        name = path.relative_to(run.out).as_posix()
        if path.stat().st_size > _MAX_BYTES:
            notes.append(f"{name} is over {_MAX_BYTES >> 20} MiB, and stays unread in {run.out}.")
            continue
        try:
            with open_text(path) as file:
                text = file.read()
            # A benchmark copies the server's settings, its API key among them.
            write_text(run.artifacts.results / name, redactor.file(name, text))
            files[name], cut_short = read_records(text)
        except FormatError as error:
            damaged = f"{name} cannot be read: {error}"
        else:
            notes += [f"The last record of {name} is cut short, and was left out."] * cut_short
    logged = run.client_log.exists()
    if not logged and not run.header.hints.imported:
        return Part(notes=notes, invalid=damaged)
    has_summary = any(is_summary(record) for records in files.values() for record in records)
    if logged and not has_summary and (table := read_benchmark_table(file_lines(run.client_log))):
        files["client.log"] = [table]
    if not files and not notes and not damaged and succeeded and not run.header.hints.imported:
        notes.append(
            f"The client left no results. Have it write JSON lines to {OUT}/results.jsonl."
        )
    part = serving.summarise(files)
    return replace(part, notes=notes + part.notes, invalid=damaged or part.invalid)
