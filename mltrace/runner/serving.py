"""The course of one replica: wait for its server, run its client, stop the server."""

import signal
import threading
from collections.abc import Callable
from dataclasses import replace

from mltrace.probes import ports
from mltrace.process.supervised import StartError, Supervised
from mltrace.record import clock
from mltrace.record.journal import Ended, Phase
from mltrace.record.model import Outcome
from mltrace.record.rundir import RunDir
from mltrace.report.console import say
from mltrace.runner.plan import Service
from mltrace.runner.recorder import Recorder
from mltrace.runner.signals import Interrupts

_POLL_S = 0.25


class Lineup:
    """Holds the clients back until every replica is ready, or out."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._arrived: set[RunDir] = set()
        self.complete = threading.Event()

    def arrive(self, run: RunDir) -> None:
        self._arrived.add(run)
        if len(self._arrived) == self._count:
            self.complete.set()


class Serving:
    def __init__(
        self,
        service: Service,
        run: RunDir,
        lineup: Lineup,
        recorder: Recorder,
        interrupts: Interrupts,
    ) -> None:
        self._service = service
        self._run = run
        self._lineup = lineup
        self._recorder = recorder
        self._interrupts = interrupts

    def conduct(
        self, server: Supervised, wait: Callable[[Supervised, float], Ended | None]
    ) -> Ended:
        """`wait` is Supervised.wait, with measuring going on meanwhile."""
        self._server, self._wait = server, wait
        try:
            verdict = self._until_ready() or self._until_all_ready() or self._with_client()
        finally:
            self._lineup.arrive(self._run)
            # A server's status after this says nothing: many die of the signal, as ncu does.
            server.stop(signal.SIGTERM)
            while (stopped := wait(server, _POLL_S)) is None:
                pass
        if stopped.exit_code == -signal.SIGKILL and not (verdict.exit_code or verdict.stopped):
            self._recorder.note(
                "The server did not stop in time, and was killed. See stop.signals."
            )
        return replace(verdict, time=stopped.time)

    def _server_ended(self, timeout_s: float, when: str) -> Ended | None:
        ended = self._wait(self._server, timeout_s)
        if ended is None or ended.stopped:
            return ended
        return replace(ended, part="server", detail=when)

    def _mark(self, phase: str) -> None:
        with self._recorder.guard("recording a phase"):
            self._recorder.write(Phase(phase, clock.now()))

    def _until_ready(self) -> Ended | None:
        limit_s = self._service.start_timeout_s
        while (ended := self._server_ended(_POLL_S, "before it was ready")) is None:
            problem = ports.unhealthy(self._service.health_url)
            waited_s = clock.now() - self._server.started - self._server.suspended_s
            if problem is None:
                self._mark(Phase.READY)
                say(f"{self._run.header.name} is ready after {waited_s:.1f} s")
                return None
            if waited_s > limit_s and not self._interrupts.first:
                late = f"the server was not ready within server.start_timeout_s={limit_s:g}"
                answer = f"{self._service.health_url}: {problem}"
                return Ended(clock.now(), None, "timeout", f"{late} ({answer})", "server")
        return ended

    def _until_all_ready(self) -> Ended | None:
        self._lineup.arrive(self._run)
        while self._interrupts.first or not self._lineup.complete.wait(_POLL_S):
            pause_s = _POLL_S if self._interrupts.first else 0
            if ended := self._server_ended(pause_s, "before its client started"):
                return ended
        return None

    def _with_client(self) -> Ended:
        command = self._service.client.filled(self._run.out)
        try:
            # A user signal is for the server. A client without a handler would die of it.
            client = Supervised(command, self._run, self._run.client_log, takes_user_signals=False)
        except StartError as error:
            return Ended(clock.now(), None, "error", f"the client did not start: {error}")
        self._mark(Phase.CLIENT_STARTED)
        server_end = None
        with self._interrupts.forwarded(client.stop):
            while (ended := client.wait(_POLL_S)) is None:
                server_end = server_end or self._server_ended(0, "while its client ran")
                if server_end:
                    client.stop(signal.SIGTERM)
        self._mark(Phase.CLIENT_ENDED)
        for note in client.notes:
            self._recorder.note(f"Of the client: {note}")
        if ended.exit_code and not ended.stopped:
            # A client often notices its server's death first.
            server_end = server_end or self._server_ended(1, "while its client ran")
        if server_end:
            return server_end
        if ended.stopped == "timeout":
            late = f"the client was stopped at client.timeout_s={command.timeout_s:g}"
            return replace(ended, detail=late, part="client")
        if client.suspensions and ended.exit_code == 0 and not ended.stopped:
            why = "the job was suspended while its client ran, so its latencies and rates are wrong"
            return replace(ended, stopped=Outcome.INVALID, detail=why, part="client")
        return replace(ended, part="client")
