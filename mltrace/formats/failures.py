"""Why a job failed, from its tracebacks and torchrun's closing report."""

import re
import signal
from dataclasses import dataclass
from typing import NamedTuple

from mltrace.formats.attempts import End

_RANK = re.compile(r"\[(?:rank|default)(\d{1,9})\]: ?")
_EXCEPTION = re.compile(r"([A-Za-z_][\w.]*)(:.*)?$")
_NAMED_LIKE_ONE = re.compile(r"[\w.]{1,200}(Error|Exception): ")
_WORKER = re.compile(r"\s+rank\s+: (\d{1,9}) \(local_rank")
_EXIT_CODE = re.compile(r"\s+exitcode\s+: (-?\d{1,9})")
_ABORT = re.compile(r"(?:\[Rank (\d{1,9})\] )?(Watchdog caught collective .*)|what\(\): +(.*)")
_GPU_OOM = re.compile(
    r"(?:CUDA|HIP)(?: error:)? out of memory|torch\.(?:cuda\.)?OutOfMemoryError|_ALLOC_FAILED"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|Cuda failure 2 'out of memory'"
    r"|RESOURCE_EXHAUSTED: Out of memory"
)
_SIZE = r"(\d{1,9}(?:\.\d{1,9})?) (GiB|MiB|KiB|bytes)"
_CAPACITY = re.compile(rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity")
_FREE = re.compile(rf"{_SIZE} (?:is )?free")
_MIB = {"GiB": 1024, "MiB": 1, "KiB": 2**-10, "bytes": 2**-20}
# What the surviving ranks say after another one has died.
_PEER_DIED = re.compile(
    r"Connection (?:closed|reset) by peer|remote process exited|Broken pipe|ncclRemoteError"
    r"|Connection was likely closed"
)
_NODE_DIED = re.compile(r"Dist(?:Network|Store)Error|Rendezvous\w+Error|Watchdog caught collective")
_CHAINED = ("The above exception was the direct cause", "During handling of the above exception")
_LAUNCHER = ("ChildFailedError", "SignalException")
_MAX_RANKS = 4096
# An error that this many reports of progress have followed was handled.
_SURVIVED_AFTER = 3


class Failure(NamedTuple):
    oom: bool
    cause: str


@dataclass
class _Worker:
    rank: int
    exit_code: int = 1


def is_echo(cause: str) -> bool:
    """Whether it is only what a job says when another of its nodes has failed."""
    return bool(_PEER_DIED.search(cause) or _NODE_DIED.search(cause))


def memory_in_use_mib(cause: str) -> float | None:
    """Of the GPU, as torch's message on running out of memory gives it."""
    found = [size for pattern in (_CAPACITY, _FREE) if (size := pattern.search(cause))]
    sizes = [float(n) * _MIB[unit] for n, unit in (filter(None, one.groups()) for one in found)]
    return sizes[0] - sizes[1] if len(sizes) == 2 else None


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = " (often the kernel, out of host memory)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


class FailureReader:
    MARKERS = (
        *("Traceback", "Error", "Exception", "Watchdog", "what():", "of memory", "_ALLOC_FAILED"),
        *(
            "OUT_OF_MEMORY",
            "Root Cause",
            "(local_rank",
            "exitcode",
            "terminate called",
            "above exception",
        ),
    )

    def __init__(self) -> None:
        # By rank; None is output without one.
        self._exceptions: dict[int | None, str] = {}
        self._aborts: dict[int | None, str] = {}
        self._tracing: set[int | None] = set()
        self._workers: list[_Worker] = []
        self._at_root = False
        self._has_root = False
        self._oom_line: str | None = None
        self._progress = 0
        self._chained: set[int | None] = set()

    @property
    def in_traceback(self) -> bool:
        return bool(self._tracing)

    def training_went_on(self) -> None:
        self._progress += 1
        # torch puts a rank before an exception only when nothing has caught it.
        if self._progress == _SURVIVED_AFTER:
            self._oom_line = None
            self._exceptions.pop(None, None)

    def read(self, text: str) -> End | None:
        """Returns the end that the line may be."""
        rank = None
        if prefixes := list(_RANK.finditer(text)):
            rank, text = int(prefixes[-1][1]) % _MAX_RANKS, text[prefixes[-1].end() :]
        if "Traceback (most recent call last)" in text:
            self._tracing.add(rank)
        elif (rank in self._tracing and _EXCEPTION.match(text)) or _NAMED_LIKE_ONE.match(text):
            self._tracing.discard(rank)
            self._exception(rank, text.strip())
            return End.DOUBTFUL if rank is None else End.OF_A_RANK
        elif text.startswith(_CHAINED):
            self._chained.add(rank)
        elif abort := _ABORT.search(text):
            self._aborts.setdefault(int(abort[1]) if abort[1] else rank, abort[2] or abort[3])
            return End.OF_A_RANK
        elif text.startswith("terminate called without"):
            self._aborts.setdefault(rank, text.strip())
        elif text.startswith("Root Cause"):
            self._at_root = True
        elif worker := _WORKER.match(text):
            # The root cause is printed last and kept first.
            del self._workers[_MAX_RANKS:]
            self._workers.insert(
                0 if self._at_root else len(self._workers), _Worker(int(worker[1]))
            )
        elif (code := _EXIT_CODE.match(text)) and self._workers:
            self._workers[0 if self._at_root else -1].exit_code = int(code[1])
            self._has_root, self._at_root = self._has_root or self._at_root, False
            return End.SURE
        elif _GPU_OOM.search(text):
            self._oom_line, self._progress = text.strip(), 0
            return End.DOUBTFUL
        return None

    def _exception(self, rank: int | None, text: str) -> None:
        if text.partition(":")[0].endswith(_LAUNCHER):
            return
        earlier = self._exceptions.get(rank, "")
        if rank in self._chained and _GPU_OOM.search(earlier):
            text = f"{text[:100]}, after {earlier}"
        self._chained.discard(rank)
        # Without ranks, a survivor's complaint must not replace the error that caused it.
        if not (rank is None and rank in self._exceptions and _PEER_DIED.search(text)):
            self._exceptions[rank] = text
            self._oom_line, self._progress = None, 0

    def explain(self, exit_code: int | None, last_line: str) -> Failure | None:
        """The best evidence for a failure. None if the status is unknown and the log shows none."""
        if self._has_root:
            # torchrun names the first failure that it saw, which can be a survivor's.
            causes = [self._of_worker(worker) for worker in self._workers]
            guilty = [
                cause
                for cause, worker in zip(causes, self._workers, strict=True)
                if not _PEER_DIED.search(cause)
                and (worker is self._workers[0] or worker.exit_code != -signal.SIGTERM)
            ]
            raised = [self._of_rank(rank) for rank in self._exceptions if rank is not None]
            return _failure([*guilty, *(c for c in raised if not _PEER_DIED.search(c)), *causes][0])
        if exit_code is not None and exit_code < 0:
            abort = next(iter(self._aborts.values()), None)
            return _failure(
                f"the command {describe_exit(exit_code)}{f': {abort}' if abort else ''}"
            )
        raised = sorted(map(self._of_rank, self._exceptions), key=_PEER_DIED.findall)
        if self._oom_line or raised:
            return _failure(self._oom_line or raised[0])
        if exit_code is None:
            return None
        said = f"; its last line: {last_line}" if last_line else ""
        return _failure(f"the command {describe_exit(exit_code)}{said}")

    def _of_rank(self, rank: int | None) -> str:
        text = self._exceptions[rank]
        return text if rank is None else f"rank {rank}: {text}"

    def _of_worker(self, worker: _Worker) -> str:
        if worker.exit_code == -signal.SIGABRT:
            evidence = self._aborts.get(worker.rank) or self._aborts.get(None)
        elif worker.exit_code < 0:
            evidence = None
        elif worker.rank in self._exceptions:
            return self._of_rank(worker.rank)
        else:
            unranked = self._exceptions.get(None) if worker.exit_code == 1 else None
            text = self._oom_line or unranked
            if text and (len(self._workers) == 1 or not _PEER_DIED.search(text)):
                return f"rank {worker.rank}: {text}"
            evidence = None
        cause = f"rank {worker.rank} {describe_exit(worker.exit_code)}"
        return f"{cause}: {evidence}" if evidence else cause


def _failure(cause: str) -> Failure:
    return Failure(bool(_GPU_OOM.search(cause)), cause)
