"""Collect a log's evidence of failure, forget what the job survived, and name the cause."""

import re
import signal
from dataclasses import dataclass, replace
from typing import NamedTuple

from mltrace.formats.logs import evidence, tracebacks
from mltrace.formats.logs.attempts import End
from mltrace.formats.logs.evidence import GPU_OOM, Weight, describe_exit
from mltrace.formats.logs.observations import Line
from mltrace.formats.logs.tracebacks import Link, Traceback, TracebackParser
from mltrace.record.model import Outcome

_WORKER = re.compile(r"\s+rank\s+: (\d{1,9}) \(local_rank")
_EXIT_CODE = re.compile(r"\s+exitcode\s+: (-?\d{1,9})")
_ABORT = re.compile(
    r"(?:\[Rank (\d{1,9})\] )?(Watchdog caught collective .*)|what\(\): +(.*)"
    r"|^(terminate called without.*)"
)
# What a job says when it has dealt with an error. "Try reducing" is an error's own advice.
_RECOVERY = re.compile(
    r"(?<!try )(?<!consider )\b(?:retry|skipp|halv|reduc|recover|continu|fall)ing\b|\bwill retry"
    r"|\brecovered\b|\bcaught\b.{0,20}(?:OOM|out of memory)",
    re.IGNORECASE,
)
# What is still printed after a fatal error: the rest of its message, reports, and exit handlers.
_AFTERMATH = re.compile(
    r"^\s|^[\W\d]*$|error|warn|fail|exception|debug|cuda|nccl|traceback|signal|terminat|frame #"
    r"|%\||it \[|^wandb:|^srun:|^Root Cause|^\[W",
    re.IGNORECASE,
)
# So many lines after an error are read as the possible rest of its message.
_MESSAGE_LINES = 8
_MAX_AFTERMATH_LINES = 2000
_MAX_WRITERS = 4096
_MAX_CLUES = 256
# A job that prints so many ordinary lines after an error that it caught has dealt with it.
_HANDLED_AFTER_LINES = 3
_SUMMARY_CHARS = 100


class Failure(NamedTuple):
    oom: bool
    cause: str

    @property
    def outcome(self) -> Outcome:
        return Outcome.OOM if self.oom else evidence.outcome_of(self.cause)


@dataclass(eq=False)
class _Clue:
    weight: Weight
    text: str
    writer: str
    rank: int | None
    # Whether a process seems to have ended here, and did not just print an error that it caught.
    fatal: bool
    traceback: Traceback | None = None
    # The C++ runtime printed it, on its way to SIGABRT.
    is_abort: bool = False
    # What has followed: reports of new training steps, lines of any kind, and ordinary output.
    steps_since: int = 0
    lines_since: int = 0
    ordinary_lines_since: int = 0

    @property
    def job_went_on(self) -> bool:
        in_thread = self.traceback and self.traceback.origin == Link.IN_THREAD
        return bool(in_thread or self.ordinary_lines_since)

    @property
    def was_handled(self) -> bool:
        return not self.fatal and self.ordinary_lines_since >= _HANDLED_AFTER_LINES

    @property
    def can_be_survived(self) -> bool:
        """After one rank has died, whatever follows is the output of the others."""
        return not (self.fatal and self.rank is not None)

    @property
    def was_survived(self) -> bool:
        # One more step can be reported after a crash, by another rank or by a bar as it closes.
        return self.can_be_survived and self.steps_since >= (2 if self.fatal else 1)


@dataclass
class _Worker:
    """An entry in torchrun's closing report."""

    rank: int
    is_root: bool
    exit_code: int = 1


def _describe(traceback: Traceback) -> tuple[str, str]:
    """Return the exception that started a chain, and a text that also names the last one."""
    last = traceback.exceptions[-1]
    first = next(filter(GPU_OOM.search, traceback.exceptions), traceback.exceptions[0])
    if first == last or traceback.last_link == Link.ORIGINAL:
        return first, first
    if traceback.last_link == Link.RAISED_FROM:
        return first, f"{last[:_SUMMARY_CHARS]}, after {first}"
    return first, f"{first}; then {last}"


class FailureReader:
    MARKERS = (
        *(*tracebacks.MARKERS, *evidence.MARKERS),
        *("Watchdog", "what():", "terminate called", "Root Cause", "(local_rank", "exitcode"),
    )

    def __init__(self) -> None:
        self._parsers: dict[str, TracebackParser] = {}
        self._inside: set[str] = set()
        self._clues: list[_Clue] = []
        self._workers: list[_Worker] = []
        self._at_root = False
        self._steps_since_report = 0
        # The lines that are still to be watched for a sign that the job went on.
        self._aftermath_lines = 0

    @property
    def wants_every_line(self) -> bool:
        return bool(self._inside or self._aftermath_lines)

    def training_ended(self) -> None:
        self._clues = [clue for clue in self._clues if not clue.can_be_survived]

    def training_went_on(self) -> None:
        if not (self._clues or self._workers):
            return
        self._steps_since_report += bool(self._workers)
        if self._steps_since_report >= 3:
            # torchrun has given up, so this is the next attempt.
            self._clues, self._workers, self._steps_since_report = [], [], 0
        for clue in self._clues:
            clue.steps_since += 1
        self._clues = [clue for clue in self._clues if not clue.was_survived]

    def read(self, line: Line) -> End | None:
        """Returns the end that the line may be."""
        text = line.text.rstrip()
        if line.writer not in self._parsers and len(self._parsers) >= _MAX_WRITERS:
            line = line._replace(writer="")
        parser = self._parsers.setdefault(line.writer, TracebackParser())
        traceback = parser.read(text)
        if parser.is_inside:
            self._inside.add(line.writer)
        else:
            self._inside.discard(line.writer)
        if traceback:
            return self._read_exception(traceback, line)
        end = self._read_report(text) or self._read_statement(text, line)
        if end is None and text and not parser.is_inside:
            return self._read_other(text, line)
        return end

    def _read_exception(self, traceback: Traceback, line: Line) -> End | None:
        if traceback.origin == Link.IGNORED:
            return None
        first, text = _describe(traceback)
        weight, fatal = evidence.weigh_exception(first), traceback.may_be_uncaught
        clue = _Clue(weight, text, line.writer, line.rank, fatal, traceback)
        if not traceback.has_header and _RECOVERY.search(text):
            return None
        self._clues = [one for one in self._clues if not _is_replaced(one, clue)]
        self._add(clue)
        return End.DOUBTFUL if line.rank is None else End.OF_A_RANK

    def _read_report(self, text: str) -> End | None:
        if text.startswith("Root Cause"):
            self._at_root = True
        elif (worker := _WORKER.match(text)) and (
            self._at_root or len(self._workers) < _MAX_WRITERS
        ):
            self._workers.append(_Worker(int(worker[1]), self._at_root))
            self._at_root, self._steps_since_report = False, 0
        elif (code := _EXIT_CODE.match(text)) and self._workers:
            self._workers[-1].exit_code = int(code[1])
            return End.SURE
        return None

    def _read_statement(self, text: str, line: Line) -> End | None:
        if abort := _ABORT.search(text):
            said = abort[2] or abort[3] or abort[4]
            weight = Weight.DEATH if abort[4] else evidence.weigh_exception(said)
            rank = int(abort[1]) if abort[1] else line.rank
            self._add(_Clue(weight, said, line.writer, rank, not abort[4], is_abort=True))
            return End.OF_A_RANK if not abort[4] else End.DOUBTFUL
        if stated := evidence.weigh_statement(text):
            if code := re.search(r"exits with return code = (-?\d{1,9})", text):
                text = f"a rank {describe_exit(int(code[1]))}, says the launcher"
            self._add(_Clue(stated, text.strip(), line.writer, None, True))
            return End.DOUBTFUL
        return None

    def _read_other(self, text: str, line: Line) -> End | None:
        """Read a line that may continue an error's message, or show that the job went on."""
        self._aftermath_lines = max(self._aftermath_lines - 1, 0)
        recent = self._clues[-_MESSAGE_LINES:]
        own = next((clue for clue in reversed(recent) if clue.writer == line.writer), None)
        if own:
            own.lines_since += 1
        in_message = own is not None and own.lines_since <= _MESSAGE_LINES and not own.job_went_on
        if _RECOVERY.search(text) and not text[0].isspace():
            if own and in_message and own.can_be_survived:
                self._clues.remove(own)
        elif GPU_OOM.search(text):
            if not (own and in_message and own.traceback):
                self._add(_Clue(Weight.MENTION, text.strip(), line.writer, line.rank, False))
            elif not GPU_OOM.search(own.text):
                own.text = f"{own.text[:_SUMMARY_CHARS]} ... {text.strip()}"
                own.weight = Weight.ERROR
            return End.DOUBTFUL
        elif self._aftermath_lines and not _AFTERMATH.search(text):
            for clue in self._clues:
                clue.ordinary_lines_since += 1
            if not self._clues or self._clues[-1].ordinary_lines_since >= _HANDLED_AFTER_LINES:
                self._aftermath_lines = 0
        return None

    def _add(self, clue: _Clue) -> None:
        self._aftermath_lines = _MAX_AFTERMATH_LINES
        last = self._clues[-1] if self._clues else None
        # A kernel's assertion is printed by each of its threads.
        if last and last.weight == clue.weight == Weight.ASSERTION:
            return
        del self._clues[_MAX_CLUES // 2 : -_MAX_CLUES // 2]
        self._clues.append(clue)

    @property
    def has_only_a_status(self) -> bool:
        """Whether the only evidence is a launcher's line with an exit status."""
        is_status = (clue.weight == Weight.RELAYED and not clue.traceback for clue in self._clues)
        return bool(self._clues) and all(is_status) and not self._workers

    def first_error(self) -> Failure | None:
        """Return the best evidence, even of an error after which the job kept running."""
        return self._best_of(self._clues)

    def _best_of(self, clues: list[_Clue]) -> Failure | None:
        best = min(_with_workers(clues, self._workers), key=lambda clue: clue.weight, default=None)
        if best is None:
            return None
        cause = best.text if best.rank is None else f"rank {best.rank}: {best.text}"
        return Failure(bool(GPU_OOM.search(cause)), cause)

    def explain(self, exit_code: int | None, last_line: str) -> Failure | None:
        """Return why the job failed. With a status of 0 or none, only the log can show that."""
        unhandled = self._best_of([clue for clue in self._clues if not clue.was_handled])
        if exit_code == 0:
            # A shell returns the status of a pipe's last command: `python job.py | tee log`.
            last = self._clues[-1] if self._clues else None
            return unhandled if last and last.fatal and not last.job_went_on else None
        telling = [clue for clue in self._clues if clue.fatal or not clue.job_went_on]
        if exit_code is None:
            return unhandled if telling or self._workers else None
        ending = f"the command {describe_exit(exit_code)}"
        if exit_code < 0 and not self._workers:
            best = min(telling, key=lambda clue: clue.weight, default=None)
            if best is None or best.is_abort or best.weight > Weight.MENTION:
                cause = f"{ending}: {best.text}" if best and best.is_abort else ending
                return Failure(bool(GPU_OOM.search(cause)), cause)
        said = f"; its last line: {last_line}" if last_line else ""
        return unhandled or Failure(False, ending + said)


def _is_replaced(earlier: _Clue, later: _Clue) -> bool:
    """Whether the later exception continues the earlier one, or shows that it was survived."""
    assert later.traceback
    if earlier.traceback is later.traceback:
        return True
    if earlier.writer != later.writer or later.weight != Weight.ERROR or later.job_went_on:
        return False
    if earlier.traceback is None:
        return earlier.weight == Weight.MENTION
    if not earlier.fatal:
        return later.traceback.has_header or not earlier.traceback.has_header
    if not later.fatal:
        return False
    # A process dies once. Without a name for it, the same main file is the sign of the same one.
    before, after = earlier.traceback.outermost, later.traceback.outermost
    return (
        bool(earlier.writer)
        or not (before and after)
        or (before[0] == after[0] and before != after)
    )


def _with_workers(clues: list[_Clue], workers: list[_Worker]) -> list[_Clue]:
    """Add what torchrun's report says. Its root cause is only the first failure that it saw."""
    root = next((worker for worker in workers if worker.is_root), None)
    if root is None:
        return clues
    explained = {clue.rank for clue in clues if clue.traceback and clue.fatal}
    if root.exit_code < 0 and root.exit_code != -signal.SIGTERM and root.rank not in explained:
        # The other ranks' exceptions followed from this rank's death, whatever they say.
        clues = [
            replace(clue, weight=max(clue.weight, Weight.WAITING))
            if clue.traceback and (clue.rank not in (None, root.rank) or clue.job_went_on)
            else clue
            for clue in clues
        ]
    merged = []
    for clue in clues:
        is_nameless = clue.rank is None and (clue.traceback or clue.weight == Weight.MENTION)
        may_be_roots = clue.weight <= Weight.MENTION or len(workers) == 1
        if is_nameless and may_be_roots and root.exit_code == 1 and clue.weight < Weight.STOPPED:
            clue = replace(clue, rank=root.rank)
            explained.add(root.rank)
        if not clue.is_abort:
            merged.append(clue)
    for worker in sorted(workers, key=lambda one: not one.is_root):
        if worker.rank not in explained:
            merged.append(_of_worker(worker, clues))
    return merged + [clue for clue in clues if clue.is_abort and clue.weight == Weight.ERROR]


def _of_worker(worker: _Worker, clues: list[_Clue]) -> _Clue:
    text, weight = f"rank {worker.rank} {describe_exit(worker.exit_code)}", Weight.DEATH
    aborts = [clue for clue in clues if clue.is_abort and clue.rank in (worker.rank, None)]
    if worker.exit_code == -signal.SIGABRT and aborts:
        abort = min(aborts, key=lambda clue: (clue.rank is None, clue.weight))
        text, weight = f"{text}: {abort.text}", abort.weight
    elif worker.exit_code == -signal.SIGTERM:
        # torchrun stops the other ranks itself.
        weight = Weight.DEATH if worker.is_root else Weight.RELAYED
    return _Clue(weight, text, "", None, True)
