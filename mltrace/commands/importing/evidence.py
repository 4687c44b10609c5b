"""Copy a source's files into a run directory: raw for the analysis, masked for the store."""

import os
import re
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from mltrace.commands.importing.content import is_report, pieces
from mltrace.commands.importing.source import Find, Source
from mltrace.commands.importing.tree import plain_name
from mltrace.formats.logs import attempts
from mltrace.formats.logs.job_log import TrainLog
from mltrace.formats.text import FormatError, open_bytes, open_text
from mltrace.record.files import write_text
from mltrace.record.model import Hints
from mltrace.record.rundir import ATTENTION_TABLES, RunDir
from mltrace.record.secrets.redact import Redactor, find_secrets, secrets_in_file

MAX_KEPT_BYTES = 64 << 20
# Reports, tables and results are taken into memory whole.
MAX_READ_BYTES = 1 << 30
# Finding secrets by their names is slow, so it is done only around these.
_SUSPECT = re.compile(
    # `#token: 123456`, in most lines of a server's log, is a count.
    r"(?:key|secret|pass|pwd|auth|credential|cookie|token(?!\w*\W{1,2}[\d.,]+\s))"
    r"\w{0,30}[\"']?(?: ?[=:] ?| )\S{6}"
)
_CONTEXT_CHARS = 2000
# In a file as small as a command or a script, even a short secret is hidden beside its name.
_SMALL_CHARS = 1 << 16


def _secrets(path: Path) -> Iterator[str]:
    for piece in pieces(path):
        lower, end = piece.lower(), 0
        # Lowering lengthens a few letters, and would shift every position after them.
        text = lower if len(lower) == len(piece) else piece
        while match := _SUSPECT.search(text, end):
            start = max(piece.rfind("\n", 0, match.start()) + 1, match.start() - 100)
            line = piece[start : match.end() + _CONTEXT_CHARS].partition("\n")[0]
            end = max(match.end(), start + len(line) - _CONTEXT_CHARS // 2)
            yield from secrets_in_file(plain_name(path), line)


def redactor_for(paths: Iterable[Path]) -> Redactor:
    """No config names an old run's secrets. They are found in its files, and in the environment."""
    values = set(find_secrets(dict(os.environ)))
    for path in dict.fromkeys(paths):
        try:
            values.update(() if is_report(path) else _secrets(path))
        except (FormatError, OSError):
            continue  # Whoever copies the file says so.
    return Redactor(values)


def last_attempt(source: Source) -> int:
    """Where it begins in the log, as UTF-8. 0 if there is no other."""
    if source.log is None or source.kind == "serve" or source.capture:
        return 0
    data = (piece.encode() for piece in pieces(source.log))
    if source.attempt_mark:
        start = offset = 0
        for piece in data:
            # A killed attempt leaves its last line open, so the mark need not begin one.
            if (at := piece.rfind(source.attempt_mark.encode())) >= 0:
                start = offset + at
            offset += len(piece)
        return start
    log = TrainLog(Hints())
    for piece in data:
        deque(log.feed(piece, None), maxlen=0)
    deque(log.close(), maxlen=0)
    return log.attempts.start


def _decode(path: Path, target: Path, start: int = 0) -> None:
    """As plain UTF-8, from that offset."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        file.writelines(attempts.skipping((piece.encode() for piece in pieces(path)), start))


def _small_text(path: Path) -> str | None:
    """None if it is too large, also once unpacked."""
    with open_text(path) as file:
        text = file.read(MAX_KEPT_BYTES + 1)
    return text if len(text) <= MAX_KEPT_BYTES else None


def keep(files: dict[Path, Path], redactor: Redactor) -> list[str]:
    """Publish each text file at its target. Returns notes on those that stay behind."""
    notes = []
    for target, path in files.items():
        try:
            text = _small_text(path)
        except (FormatError, OSError) as error:
            notes.append(f"{path} was not kept: {getattr(error, 'strerror', error)}.")
            continue
        if text is None:
            notes.append(f"{path} was not kept: it is over {MAX_KEPT_BYTES >> 20} MiB.")
        elif "\0" in text[:1000]:
            notes.append(f"{path} was not kept: it is not text, so secrets cannot be masked.")
        else:
            write_text(
                target, redactor.tree(text) if len(text) < _SMALL_CHARS else redactor.text(text)
            )
    return notes


def as_imported(paths: Iterable[Path], folder: Path, run: RunDir) -> dict[Path, Path]:
    return {
        run.artifacts.imported / path.relative_to(folder).with_name(plain_name(path)): path
        for path in paths
    }


def bring(source: Source, find: Find, run: RunDir, redactor: Redactor, start: int) -> list[str]:
    """Returns notes. What finalize publishes under its usual name is not kept a second time.

    `start` is that of the last attempt.
    """
    notes, rest = [], list(source.rest)
    if source.log:
        _decode(source.log, run.log, start)
        if start:
            notes.append(attempts.SEVERAL)
            rest.append(source.log)
    if source.client_log:
        _decode(source.client_log, run.client_log)
    if source.monitor and source.monitor.path not in find.shared:
        rest.append(source.monitor.path)
    for name, path in source.out.items():
        target = run.out / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.stat().st_size > MAX_READ_BYTES:
            notes.append(f"{path} was not read: it is over {MAX_READ_BYTES >> 30} GiB.")
        elif target == run.ncu_report:
            with open_bytes(path) as packed, target.open("wb") as report:
                shutil.copyfileobj(packed, report)
        else:
            _decode(path, target)
            if name in ATTENTION_TABLES:
                # A spreadsheet leaves out the last line end, which finalize takes for a kill.
                with target.open("a") as table:
                    table.write("\n" * (not target.read_bytes().endswith(b"\n")))
    files = {run.artifacts.root / name: path for name, path in source.artifacts.items()}
    return notes + keep(files | as_imported(rest, find.folder, run), redactor)
