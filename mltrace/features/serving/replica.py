"""Run one replica of a serve job: wait for its server, run its client, and stop the server.

A warm server is profiled during a second run of its client. So the run's figures come from the
client's first run, which no profiler has slowed. Either the observer starts the profiler, or the
server itself does, between POST /start_profile and POST /stop_profile.
"""

import json
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import urljoin

from mltrace.console import say
from mltrace.features.serving.load.files import LoadFiles
from mltrace.formats.logs.lines import file_lines
from mltrace.probes import ports
from mltrace.process.command import Command
from mltrace.process.supervised import StartError, Supervised
from mltrace.record import clock
from mltrace.record.files import read_lines
from mltrace.record.journal import Ended, Phase, StopReason
from mltrace.record.model import Outcome, Result
from mltrace.record.rundir import OUT, RunDir
from mltrace.runner import observer
from mltrace.runner.execute import Execution
from mltrace.runner.watchers import TimeLimit, Watch, Watcher

_POLL_S = 0.25
_TAIL_LINES = 30
# A server answers /stop_profile once it has written its traces, which can take minutes.
_PROFILE_TIMEOUT_S = 900
# The folder for a server's traces, within @OUT@.
TRACES = "traces"
# The prompts of each further run of the built-in client are numbered from a multiple of this.
_PROMPTS_PER_RUN = 1000
_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Profiling:
    """How a server is profiled after its client has run."""

    # The JSON body of POST /start_profile.
    body: str
    # Whether ncu's capture is opened. Otherwise torch.profiler runs.
    for_ncu: bool = False
    shapes: bool = False
    # Whether the observer needs only one batch of the built-in client's requests.
    one_batch: bool = True


@dataclass(frozen=True)
class Service:
    """The `drive` of a plan whose command is a server, and whose further command is its client."""

    health_url: str
    start_timeout_s: float
    # Whether the client runs stages of load. Its line on each is then shown on the terminal.
    has_stages: bool
    # The kernel that a profiler of single kernels captures if the user names none.
    default_kernel: str | None
    # The flags that have the client send one batch of requests, if it is the built-in one.
    one_batch_flags: tuple[str, ...]
    # Whether the server's own profiler cannot limit its steps, as that of sglang's diffusion.
    traces_whole_requests: bool
    # The key that the built-in client would send, for mltrace's own requests.
    api_key: str | None = field(repr=False)
    profiling: Profiling | None = None

    def __call__(self, execution: Execution, server: Watch) -> Ended:
        return _Serving(self, execution, server).run()


def show_log_of_failure(run: RunDir, ended: Ended, result: Result) -> None:
    """The logs were not copied to the terminal, where those of several replicas would mix."""
    if result.outcome in (Outcome.FAILED, Outcome.OOM, Outcome.TIMEOUT, Outcome.HUNG):
        log = run.client_log if ended.part == "client" else run.log
        lines = list(file_lines(log, last_bytes=1 << 16))[-_TAIL_LINES:] if log.exists() else []
        tail = "".join(f"\n  {line[:500]}" for line in lines)
        say(f"{run.header.name}: {result.cause}\nThe end of {log}:{tail or ' (empty)'}")


def _poll_server(server: Watch, timeout_s: float, when: str) -> Ended | None:
    """Return the server's end, or None while it runs. `when` completes "the server ended ..."."""
    ended = server.poll(timeout_s)
    if ended is None or ended.stopped:
        return ended
    return replace(ended, part="server", detail=when)


@dataclass
class ServerDeath(Watcher):
    """Stops a client whose server has ended, and gives the server's end as the run's."""

    server: Watch
    _has_ended: bool = False

    def check(self) -> tuple[StopReason, str] | None:
        self._has_ended = self.server.poll(0) is not None
        return (StopReason.ERROR, "its server ended") if self._has_ended else None

    def explain(self, ended: Ended) -> Ended:
        # A client often notices its server's death first, and fails. Then wait a moment for that.
        client_failed = ended.exit_code and not ended.stopped
        if self._has_ended or client_failed:
            return _poll_server(self.server, 1, "while its client ran") or ended
        return ended


@dataclass
class ClientSuspension(Watcher):
    """Makes the run invalid if its client was suspended, as the client's clock ran on."""

    client: Supervised

    def explain(self, ended: Ended) -> Ended:
        if self.client.suspensions and ended.exit_code == 0 and not ended.stopped:
            why = "the job was suspended while its client ran, so its latencies and rates are wrong"
            return replace(ended, stopped=StopReason.INVALID, detail=why)
        return ended


@dataclass
class StageProgress(Watcher):
    """Shows the line that the client writes after each stage."""

    run: RunDir
    _offset: int = 0

    def check(self) -> None:
        for line, end in read_lines(LoadFiles(self.run.out).progress, self._offset):
            say(f"{self.run.header.name}: {line.decode().rstrip()}")
            self._offset = end

    def explain(self, ended: Ended) -> Ended:
        self.check()
        return ended


class _Serving:
    """Takes a started server through its phases. Its watchers keep running throughout."""

    def __init__(self, service: Service, execution: Execution, server: Watch) -> None:
        self.service, self.server, self.recorder = service, server, execution.recorder
        self.run_dir, self.barrier, self.live = execution.run_dir, execution.barrier, execution.live
        (self.client,) = execution.plan.further_commands
        self._profiled_runs = 0

    def run(self) -> Ended:
        """Return the end of whichever process decided the outcome: the server or the client."""
        try:
            # Each of the first two steps returns None if the server is still well.
            ended = self._await_ready() or self._await_other_replicas() or self._run_client()
            if self.service.profiling and not (ended.exit_code or ended.stopped):
                ended = self._profile(self.service.profiling) or ended
            if ended.stopped == StopReason.TIMEOUT:
                # The watchers get a last look at the server, as it was too slow.
                self.server.job.is_overdue = True
                self.server.poll(0)
        finally:
            self.barrier.arrive(self.run_dir)
            # The server's status after this means nothing: many die of the signal, as ncu does.
            self.server.job.stop(signal.SIGTERM)
            server_end = self.server.wait(_POLL_S)
        if server_end.exit_code == -signal.SIGKILL and not (ended.exit_code or ended.stopped):
            note = "The server did not stop in time, and was killed. See stop.signals."
            self.recorder.note(note)
        return replace(ended, time=server_end.time)

    def _record_phase(self, name: str) -> None:
        with self.recorder.guard("recording a phase"):
            self.recorder.write(Phase(name, clock.now()))

    def _await_ready(self) -> Ended | None:
        url, limit_s = self.service.health_url, self.service.start_timeout_s
        while (ended := _poll_server(self.server, _POLL_S, "before it was ready")) is None:
            problem = ports.request_problem(url)
            waited_s = self.server.job.running_s()
            if problem is None:
                self._record_phase(Phase.READY)
                say(f"{self.run_dir.header.name} is ready after {waited_s:.1f} s")
                return None
            if waited_s > limit_s and not self.server.interrupts.first:
                detail = f"the server was not ready within server.start_timeout_s={limit_s:g}"
                detail += f" ({url}: {problem})"
                return Ended(clock.now(), None, StopReason.TIMEOUT, detail, "server")
        return ended

    def _await_other_replicas(self) -> Ended | None:
        self.barrier.arrive(self.run_dir)
        interrupts = self.server.interrupts
        self.live.is_held = True
        # After a signal no client may start, so then this waits for the server to end.
        while interrupts.first or not self.barrier.opened.wait(_POLL_S):
            timeout_s = _POLL_S if interrupts.first else 0
            if ended := _poll_server(self.server, timeout_s, "before its client started"):
                return ended
        self.live.is_held = False
        return None

    def _start_client(self, command: Command, files: RunDir, log: Path) -> Supervised:
        # USR1 and USR2 are meant for the server. A client without a handler would die of them.
        return Supervised(command.filled(files.out), self.run_dir, log, takes_user_signals=False)

    def _run_client(self) -> Ended:
        run = self.run_dir
        try:
            client = self._start_client(self.client, run, run.client_log)
        except StartError as error:
            return Ended(clock.now(), None, StopReason.ERROR, f"the client did not start: {error}")
        self._record_phase(Phase.CLIENT_STARTED)
        time_limit = TimeLimit("the client was stopped at client.timeout_s", self.client.timeout_s)
        watchers = [time_limit, ClientSuspension(client), ServerDeath(self.server)]
        if self.service.has_stages:
            watchers.append(StageProgress(run))
        watch = Watch(client, watchers, self.recorder, self.server.interrupts)
        with watch.interrupts.forwarded(client.stop):
            ended = replace(watch.wait(_POLL_S), part="client")
        self._record_phase(Phase.CLIENT_ENDED)
        for note in client.notes:
            self.recorder.note(f"The client: {note}")
        return watch.explain(ended)

    def _profile(self, how: Profiling) -> Ended | None:
        """Return the server's end if a signal or its time limit stopped it, and otherwise None."""
        say(f"{self.run_dir.header.name} is warm. Its client runs again, under the profiler.")
        # A server's own trace marks its steps. For ncu both ways make the same call of CUDA, but
        # only the observer is sure to make it.
        ways = [self._profile_by_route, self._profile_by_observer]
        with self.recorder.guard("profiling the server"):
            problems = []
            for way in reversed(ways) if how.for_ncu else ways:
                if self.server.poll(0) or (problem := way(how)) is None:
                    break
                problems.append(problem)
            else:
                self._record_phase(Phase.NOT_PROFILED)
                self.recorder.note(f"The server was not profiled: {', and '.join(problems)}.")
        ended = self.server.poll(0)
        if ended and not ended.stopped:
            note = f"The server ended with status {ended.exit_code} while it was profiled."
            self.recorder.note(note)
        return self.server.explain(ended) if ended and ended.stopped else None

    def _profile_by_route(self, how: Profiling) -> str | None:
        """Return why that failed, or None."""
        out = self.run_dir.out
        files_before = set(out.rglob("*.json*"))
        if problem := self._post(
            "start_profile", how.body.replace(OUT, json.dumps(str(out))[1:-1])
        ):
            return f"POST /start_profile failed ({problem})"
        self._run_client_again(one_batch=self.service.traces_whole_requests)
        # sglang answers with an error if it has stopped by itself. Its files decide.
        self._post("stop_profile", "{}")
        has_result = how.for_ncu or set(out.rglob("*.json*")) - files_before
        return None if has_result else "POST /start_profile gave no trace"

    def _profile_by_observer(self, how: Profiling) -> str | None:
        """Return why that failed, or None."""
        request = {
            "name": "server",
            "folder": str(self.run_dir.out / TRACES),
            "seconds": None,
            "shapes": how.shapes,
            "for_ncu": how.for_ncu,
            "ranks": [0] if how.for_ncu else [],
        }
        states = self._meanwhile(lambda: observer.begin_period(self.live, request)) or []
        if "open" not in states:
            if states:
                return "the observer could not start a profiler in it, or one was running already"
            uses = "PyTorch on a GPU" if how.for_ncu else "PyTorch"
            return f"the observer is in none of its processes that use {uses}"
        self._run_client_again(one_batch=how.one_batch)
        states = self._meanwhile(lambda: observer.send(self.live, {"action": "end"})) or []
        if "full" in states:
            self.recorder.note("The trace was cut short for its size, and lacks the last requests.")
        return None if {"closed", "full"} & set(states) else "the observer's trace shows no work"

    def _meanwhile(self, ask: Callable[[], _Answer]) -> _Answer | None:
        """Wait for the server's answer, while its watchers keep running. None if it ends."""
        answers: list[_Answer] = []
        thread = threading.Thread(target=lambda: answers.append(ask()), daemon=True)
        thread.start()
        while thread.is_alive() and not self.server.poll(0):
            thread.join(_POLL_S)
        return answers[0] if answers else None

    def _post(self, route: str, body: str) -> str | None:
        """Send a request, and return why it failed."""
        url, api_key = urljoin(self.service.health_url, f"/{route}"), self.service.api_key
        ask = partial(ports.request_problem, url, api_key, body, _PROFILE_TIMEOUT_S)
        return self._meanwhile(ask) or ("the server ended" if self.server.poll(0) else None)

    def _run_client_again(self, one_batch: bool) -> None:
        if not self._profiled_runs:
            self._record_phase(Phase.PROFILING)
        scratch = RunDir(self.run_dir.profiled_client)
        scratch.make_out()
        argv, self._profiled_runs = self.client.argv, self._profiled_runs + 1
        if flags := self.service.one_batch_flags:
            # With the same prompts as before, the server's cache would skip their prefill.
            first_number = f"--first_number={_PROMPTS_PER_RUN * self._profiled_runs}"
            argv = (*argv, first_number, *(flags if one_batch else ()))
        client = self._start_client(replace(self.client, argv=argv), scratch, scratch.log)
        watch = Watch(client, [ServerDeath(self.server)], self.recorder, self.server.interrupts)
        with watch.interrupts.forwarded(client.stop):
            if watch.wait(_POLL_S).exit_code:
                note = f"The client failed while the server was profiled. See {scratch.log}."
                self.recorder.note(note)
