"""`mltrace trace`: trace a few steps of a live run now, and print their profile."""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from mltrace.console import say, show
from mltrace.features import serving
from mltrace.features.hangs.command import is_live, live_jobs
from mltrace.features.traces import measure, requests, summary, window
from mltrace.features.traces.profile import Profile
from mltrace.features.traces.profiler import MAX_STEPS, Window, parse_ranks
from mltrace.features.traces.requests import Request
from mltrace.features.traces.trace import read_trace
from mltrace.features.training import observed
from mltrace.finalize.evidence import uses_running_server
from mltrace.finding import names
from mltrace.formats.observer import ObserverPart, Process
from mltrace.formats.observer_files import ProcessReader
from mltrace.formats.text import FormatError
from mltrace.jobs.values import require_positive, require_range
from mltrace.record import tag_names
from mltrace.record.files import write_json
from mltrace.record.journal import Phase, read_history
from mltrace.record.rundir import RunDir, new_id
from mltrace.wording import one_line

_POLL_S = 0.2
_PERIOD_S = 2.0
# A job that shows neither a step nor an optimizer for this long is traced for a period of time.
_FIRST_STEP_S = 20.0
# The profile is fitted to this many spans before the trace, which show the job's present pace.
_RECENT_SPANS = 100
# Each node looks for requests every 2 s.
_OTHER_NODES_S = 3.0
_REFUSALS = {
    "own_profiler": "the job is running a profiler of its own. Try again once that has stopped",
    "waiting": "the job ended before it had taken a whole step",
    "idle": "the job did no work meanwhile. Try again under load, or with more --seconds",
}


class _NoTrace(Exception):
    """Its text completes "No trace: "."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help=names.HELP)
    add("--steps", type=int, default=Window.steps, metavar="N", help="steps to trace (%(default)s)")
    add("--ranks", default="0", help="one rank (0), a list such as 0,4, or all")
    add(
        "--seconds",
        type=float,
        metavar="S",
        help=f"trace for this long instead. A server, or a job without steps, gets {_PERIOD_S:g}",
    )
    add(
        "--wait",
        type=float,
        default=120,
        metavar="S",
        help="give up if the job takes no step for this long (%(default)s)",
    )


def _check_traceable(run: RunDir) -> None:
    if run.header.params.get("observe") == "false":
        raise _NoTrace("the job has no observer. Start it again without observe=false")
    if uses_running_server(run.header):
        raise _NoTrace("mltrace did not start the server. Give server.command, not server.url")
    if run.header.tags.get(tag_names.PROFILER) == "ncu":
        raise _NoTrace("the job runs under ncu, which cannot share it. Use profiler=none")


class _Job:
    """A running job, on all its nodes."""

    def __init__(self, nodes: list[RunDir], wait_s: float) -> None:
        self._nodes, self._wait_s = nodes, wait_s
        self._readers = [ProcessReader(node.observer) for node in nodes]

    def _polls(self) -> Iterator[tuple[list[Process], float]]:
        """Yield the processes, and the seconds since the latest step, until the job has ended."""
        steps, since, was_live = 0, time.monotonic(), True
        while was_live:
            was_live = any(map(is_live, self._nodes))
            processes = [process for reader in self._readers for process in reader.read()]
            for fault in filter(None, (p.faults.get(ObserverPart.PROFILER) for p in processes)):
                raise _NoTrace(f"the observer's profiler failed: {fault}. Please report this")
            if (total := sum(process.steps for process in processes)) != steps:
                steps, since = total, time.monotonic()
            yield processes, time.monotonic() - since
            time.sleep(_POLL_S)

    def has_steps(self, ranks: tuple[int, ...]) -> bool:
        """Wait until it is clear whether the job has steps, or until a server gets requests."""
        run = self._nodes[0]
        for processes, idle_s in self._polls():
            if run.header.kind == serving.KIND:
                if Phase.CLIENT_STARTED in read_history(run.journal).phases:
                    return False
                if idle_s > self._wait_s:
                    raise _NoTrace(f"the server was not ready in {self._wait_s:g} s. Raise --wait")
                continue
            if size := max((p.identity.world_size for p in processes if p.steps), default=0):
                if max(ranks, default=0) >= size:
                    raise _NoTrace(f"the job's last rank is {size - 1}. Change --ranks")
                return True
            if any(process.has_optimizer for process in processes):
                return True
            if idle_s > min(_FIRST_STEP_S, self._wait_s):
                return False
        raise _NoTrace("the job has ended")

    @contextmanager
    def _asking(self, request: Request) -> Iterator[str]:
        name = new_id()
        try:
            for node in self._nodes:
                write_json(requests.path_of(node, name), asdict(request))
            yield name
        except PermissionError as error:
            advice = "Run `mltrace trace` as the user who started the job"
            raise _NoTrace(f"{error.filename} cannot be written. {advice}") from error
        finally:
            for node in self._nodes:
                with suppress(OSError):
                    requests.path_of(node, name).unlink()

    def trace(self, request: Request) -> dict[Path, Process]:
        """Return the traces with their processes, the lowest rank first."""
        with self._asking(request) as name:
            answers = self._await_answers(name, request)
        found = requests.files_of(answers, self._nodes)
        if not found:
            state = answers[0].window.state if answers else "waiting"
            raise _NoTrace(_REFUSALS.get(state, "the job ended while it was traced"))
        return found

    def _await_answers(self, name: str, request: Request) -> list[Process]:
        began = time.monotonic()
        for processes, idle_s in self._polls():
            answers = requests.answers(processes, name)
            waited_s = time.monotonic() - began
            if request.seconds:
                is_open = any(process.window.state == "open" for process in answers)
            else:
                is_open = any(process.awaits_window for process in answers)
            if answers and not is_open and (len(self._nodes) == 1 or waited_s > _OTHER_NODES_S):
                break
            if not request.seconds and idle_s > self._wait_s:
                raise _NoTrace(self._why_no_step(is_open))
            if not answers and waited_s > self._wait_s + _POLL_S:
                raise _NoTrace(
                    f"no process answered in {self._wait_s:g} s. Check --ranks, that the job uses "
                    "PyTorch, and that the observer can enter it. If many threads work, give "
                    "--seconds"
                )
        return answers

    def _why_no_step(self, is_open: bool) -> str:
        then = "The trace is stored if it goes on" if is_open else "Raise --wait, or give --seconds"
        stacks = f"`mltrace stacks {self._nodes[0].header.id}` shows where it is"
        return f"the job took no step in {self._wait_s:g} s. {then}. {stacks}"


def _profile(path: Path, process: Process) -> tuple[Profile, str]:
    """Return a trace's profile, and a sentence on how to read its times."""
    trace, traced = read_trace(path), process.window
    if not traced.first_step:
        return measure.profile(trace), "The profiler slowed the job, so the run's times are marked."
    if traced.is_outdated:
        raise _NoTrace("the job went on to another kind of step meanwhile. Try again")
    profile = window.profile_of(trace, process)
    if profile is None:
        raise _NoTrace("each traced step held a pause, such as an evaluation. Try again")
    before = [span for span in process.spans if span.step < traced.first_step]
    recent = before[-_RECENT_SPANS:]
    speed = observed.measure(replace(process, spans=recent), observed.pauses_by_step(process), 0.0)
    since = replace(process, spans=[*recent, *process.spans[len(before) :]])
    fitted = window.fitted(profile, speed.metrics, since) if recent else None
    steps = f"Steps {traced.first_step} to {traced.last_step} were traced, and count in no timing."
    if fitted:
        return fitted, f"{steps} Before them, a step took {1000 * fitted.step_s:,.4g} ms."
    return profile, f"{steps} The job's steps vary, so the times include the profiler's."


def _trace(nodes: list[RunDir], args: argparse.Namespace, ranks: tuple[int, ...]) -> str:
    _check_traceable(nodes[0])
    job = _Job(nodes, args.wait)
    seconds = args.seconds or (None if job.has_steps(ranks) else _PERIOD_S)
    what = f"for {seconds:g} s" if seconds else f"its next {args.steps} steps"
    say(one_line(f"{nodes[0].header.name}: tracing {what}."))
    traces = job.trace(Request(args.steps, seconds, ranks))
    path, process = next(iter(traces.items()))
    try:
        profile, remark = _profile(path, process)
    except FormatError as error:
        raise _NoTrace(f"{path} cannot be read: {error}") from error
    stored = "\n".join(["The run keeps the trace, and uploads it when it ends:", *map(str, traces)])
    return "\n\n".join([remark, summary.as_text(profile), stored])


def run(args: argparse.Namespace) -> int:
    require_range("--steps", args.steps, 1, MAX_STEPS)
    require_positive("--seconds", args.seconds)
    require_positive("--wait", args.wait)
    ranks = parse_ranks(args.ranks, "--ranks")
    jobs, status = live_jobs(args.run, "trace"), 0
    for nodes in jobs:
        title = one_line(f"{nodes[0].header.id}, {nodes[0].header.name}")
        try:
            text = _trace(nodes, args, ranks)
            show(f"{title}:\n{text}\n" if len(jobs) > 1 else text)
        except _NoTrace as reason:
            say(f"No trace of {title}: {reason}.")
            status = 1
    return status
