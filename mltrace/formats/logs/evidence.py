"""What a line or an exception says about a failure, and how much that counts."""

import re
import signal
from enum import IntEnum

from mltrace.record.model import Outcome


class Weight(IntEnum):
    """The cause of a failure is the evidence that stands highest here; of equals, the earliest."""

    # A kernel's assertion. The exception that follows it blames whichever CUDA call came next.
    ASSERTION = 1
    # An exception, or Slurm's statement of why it ended the job.
    ERROR = 2
    # A line that speaks of running out of GPU memory, without a traceback.
    MENTION = 3
    # A process was killed, or one rank exited without a word.
    DEATH = 4
    # A rank gave up waiting for the others.
    WAITING = 5
    # A rank lost its connection to another.
    DISCONNECTED = 6
    # The job was told to stop, which launchers also do after a failure.
    STOPPED = 7
    # A launcher or parent process reports that its child failed.
    RELAYED = 8


GPU_OOM = re.compile(
    r"(?:CUDA|HIP)(?: error:| failed with error)? out of memory|torch\.(?:cuda\.)?OutOfMemoryError"
    r"|_ALLOC_FAILED|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|\[CUDA\]: out of memory"
    r"|Cuda failure (?:2 )?'out of memory'|RESOURCE_EXHAUSTED: Out of memory"
    r"|OOM when allocating tensor.{0,300}GPU|cupy\.cuda\.memory\.OutOfMemoryError"
)
# Exceptions that only follow from another failure. Any other exception is an ERROR.
_CONSEQUENCES = {
    Weight.DEATH: r"killed by signal|exited unexpectedly|terminated with signal|died with <Signals"
    r"|BrokenProcessPool|WorkerCrashedError|ActorDiedError",
    Weight.WAITING: r"Watchdog caught collective|Dist(?:Network|Store)Error|Rendezvous\w+Error"
    r"|Timed out waiting \d+ms|NCCL error|NCCL communicator was aborted|monitoredBarrier",
    Weight.DISCONNECTED: r"Connection (?:closed|reset) by peer|remote process exited|Broken pipe"
    r"|ncclRemoteError|Connection was likely closed|^EOFError$",
    Weight.STOPPED: r"SignalException|^SystemExit",
    Weight.RELAYED: r"ChildFailedError|CalledProcessError|Process(?:Raised|Exited)Exception"
    r"|[Ss]ee (?:the )?(?:root cause|stack trace|errors?) \(?above|EngineDeadError",
}
_CONSEQUENCE_PATTERNS = {weight: re.compile(text) for weight, text in _CONSEQUENCES.items()}
_SIGNAL_WORDS = r"(?:Killed|Segmentation fault|Bus error|Aborted|Illegal instruction)"
# Lines outside tracebacks, from kernels, the C++ runtime, Slurm, launchers and shells.
_STATEMENTS = {
    Weight.ASSERTION: r"thread: \[[\d,]+\] Assertion `.*failed",
    Weight.ERROR: r"CANCELLED AT \S+ DUE TO |Detected \d+ oom.kill event|^Fatal Python error: "
    r"|Exceeded job memory limit|^srun: error: .*Out Of Memory|PBS: job killed",
    Weight.DEATH: rf"(?:line \d+: +\d+ |^){_SIGNAL_WORDS}(?:  | \(core dumped\)|$)"
    rf"|^srun: error: .*: {_SIGNAL_WORDS}|exits with return code = -(?!15\b)\d|exited on signal \d",
    Weight.STOPPED: r"\*\*\* (?:JOB|STEP) .* CANCELLED AT ",
    Weight.RELAYED: r"exits with return code = |^srun: error: .*Exited with exit code",
}
_STATEMENT_PATTERNS = {weight: re.compile(text) for weight, text in _STATEMENTS.items()}
# Every line that a pattern above finds outside a traceback holds one of these.
MARKERS = (
    *("of memory", "OUT_OF_MEMORY", "_ALLOC_FAILED", "OOM when", "Assertion `", "CANCELLED AT"),
    *("kill event", "Fatal Python", "memory limit", "srun: error", "job killed", "return code ="),
    *("Killed", "Segmentation fault", "Bus error", "Aborted", "Illegal instr", "on signal"),
)
_TIMED_OUT = re.compile(r"DUE TO TIME LIMIT|PBS: job killed: walltime")
_INTERRUPTED = re.compile(
    r"KeyboardInterrupt|SignalException"
    r"|CANCELLED AT \S+ (?:\*\*\*|DUE TO (?:PREEMPT|JOB REQ|SIGNAL))"
)
_SIZE = r"(\d{1,9}(?:\.\d{1,9})?) (GiB|MiB|KiB|bytes)"
_CAPACITY = re.compile(rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity")
_FREE = re.compile(rf"{_SIZE} (?:is )?free")
_MIB = {"GiB": 1024, "MiB": 1, "KiB": 2**-10, "bytes": 2**-20}


def weigh_exception(text: str) -> Weight:
    if GPU_OOM.search(text):
        return Weight.ERROR
    weights = [weight for weight, pattern in _CONSEQUENCE_PATTERNS.items() if pattern.search(text)]
    return min(weights, default=Weight.ERROR)


def weigh_statement(text: str) -> Weight | None:
    weights = (weight for weight, pattern in _STATEMENT_PATTERNS.items() if pattern.search(text))
    return next(weights, None)


def outcome_of(cause: str) -> Outcome:
    """Return the outcome of a failure other than running out of GPU memory."""
    if _TIMED_OUT.search(cause):
        return Outcome.TIMEOUT
    return Outcome.INTERRUPTED if _INTERRUPTED.search(cause) else Outcome.FAILED


def is_echo(cause: str) -> bool:
    """Whether it is only what a job says when another of its nodes has failed."""
    return weigh_exception(cause) in (Weight.WAITING, Weight.DISCONNECTED)


def memory_in_use_mib(cause: str) -> float | None:
    """Return the GPU memory in use, as torch's message on running out of it gives it."""
    found = [size for pattern in (_CAPACITY, _FREE) if (size := pattern.search(cause))]
    sizes = [float(n) * _MIB[unit] for n, unit in (filter(None, one.groups()) for one in found)]
    return sizes[0] - sizes[1] if len(sizes) == 2 else None


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = " (often the kernel, out of host memory)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"
