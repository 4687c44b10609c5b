"""Run a Plan's command into its run directory, measuring it."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from mltrace.probes import provenance, slurm
from mltrace.probes.nvml import Device
from mltrace.probes.sampler import Sampler
from mltrace.process.echo import Echo
from mltrace.process.supervised import StartError, Supervised
from mltrace.record import clock, owner, tag_names
from mltrace.record.journal import Ended, Journal, Phase, Started, Tags
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.report.progress import ProgressLine
from mltrace.runner.gpus import Snapshots
from mltrace.runner.live import LiveSeries
from mltrace.runner.plan import Plan
from mltrace.runner.recorder import Recorder
from mltrace.runner.serving import Lineup, Serving
from mltrace.runner.signals import SIGNAL_LATENCY_S, Interrupts

_LIVE_EVERY_S = 2.0
_SLURM_SIGNAL_S = SIGNAL_LATENCY_S + 0.2


class Execution:
    """Once the command has started, nothing here raises, and nothing here holds it up."""

    def __init__(
        self,
        plan: Plan,
        run: RunDir,
        redactor: Redactor,
        interrupts: Interrupts,
        lineup: Lineup,
        row: ProgressLine | None = None,
    ) -> None:
        self._row = row
        self._plan = plan
        self._lineup = lineup
        self._live: LiveSeries | None = None
        self._live_due = 0.0
        self._run = run
        self._redactor = redactor
        self._interrupts = interrupts
        self._recorder = Recorder(Journal(run.journal))
        self._snapshots = Snapshots(run, plan.gpus.gpus)
        self._echo: Echo | None = None

    def run(self, once_started: Callable[[], None]) -> Ended:
        """`once_started` is for work that should not delay the command."""
        with closing(self._recorder) as recorder:
            devices: list[Device] = []
            with recorder.guard("opening the GPUs"):
                devices = [Device(gpu) for gpu in self._plan.gpus.gpus]
            self._snapshot("before")
            describer = threading.Thread(target=self._describe, name="provenance", daemon=True)
            try:
                self._run.make_out()
                job = Supervised(self._plan.command.filled(self._run.out), self._run, self._run.log)
            except (StartError, OSError) as error:
                ended = Ended(clock.now(), None, "error", f"the command did not start: {error}")
                describer.start()
            else:
                describer.start()
                once_started()
                ended = self._watch(job, devices)
            with recorder.guard("recording the job's end"):
                self._run.reserve.unlink()
                recorder.write(replace(ended, detail=self._redactor.text(ended.detail)))
            self._snapshot("after")
            describer.join()
            if self._run.artifacts.provenance.exists():
                with recorder.guard("looking at the job's inputs"):
                    provenance.note_writes(self._plan.subject, self._run)
            return ended

    def drain_output(self) -> None:
        """Wait for the terminal to take the rest of the log, unless somebody wants us gone."""
        while self._echo and not self._echo.drain(1.0):
            if self._interrupts.first:
                self._echo.abandon()
                return

    def _watch(self, job: Supervised, devices: list[Device]) -> Ended:
        recorder = self._recorder
        sizes = {f"gpu{n}": device.gpu.memory_mib for n, device in enumerate(devices)}
        started = Started(job.started, {**sizes})
        sampler, service = None, self._plan.service
        with recorder.guard("starting to measure"):
            if service is None:
                self._echo = Echo(self._run.log, self._row.write if self._row else None)
            recorder.write(started)
            problem = self._plan.gpus.problem
            if problem and problem != "gpus=0":
                recorder.note(f"No GPU was watched: {problem}. Set gpus=0 if the job needs none.")
            hz = self._plan.telemetry_hz
            sampler = Sampler(self._run, devices, job.keeper_pid, hz, recorder.fault)
            self._live = LiveSeries(self._run, started, self._redactor, recorder)
        with self._interrupts.forwarded(job.stop):
            ended = None
            if service:
                serving = Serving(service, self._run, self._lineup, recorder, self._interrupts)
                ended = serving.conduct(job, self._wait)
            while ended is None:
                ended = self._wait(job, _LIVE_EVERY_S)
        if sampler:
            sampler.stop()
        for note in job.notes:
            recorder.note(note)
        if job.suspensions:
            with recorder.guard("recording a suspension"):
                self._record_suspensions(job)
        if ended.stopped == "timeout" and not ended.detail:
            return replace(ended, detail=f"stopped at timeout_s={self._plan.command.timeout_s:g}")
        if owner.slurm_job() and (by_slurm := self._stopped_by_slurm(ended)):
            return by_slurm
        if ended.stopped == "interrupted":
            name = signal.Signals(self._interrupts.first or signal.SIGTERM).name
            return replace(ended, detail=f"stopped by {name}")
        return ended

    def _record_suspensions(self, job: Supervised) -> None:
        for number, (start, end) in enumerate(job.suspensions):
            self._recorder.write(Phase(f"suspended {number}", start))
            self._recorder.write(Phase(f"continued {number}", end))
        text = (
            f"The job was suspended for {job.suspended_s:.1f} s. wall_s includes that time, and so "
            "does any other figure that spans it."
        )
        self._recorder.note(text)
        # A finding is also shown when the run is compared with others.
        self._recorder.write(Tags({f"{tag_names.FINDING_PREFIX}suspended": text}))

    def _stopped_by_slurm(self, ended: Ended) -> Ended | None:
        """Slurm signals every process at once, so the job can be gone before mltrace hears."""
        if not self._interrupts.first:
            time.sleep(_SLURM_SIGNAL_S)
        heard = self._interrupts.first or (signal.SIGTERM if ended.stopped else None)
        if heard != signal.SIGTERM or ended.stopped in ("timeout", "error"):
            return None
        stopped, detail = slurm.why_signalled()
        return replace(ended, stopped=stopped, detail=detail, part=None)

    def _wait(self, job: Supervised, timeout_s: float) -> Ended | None:
        ended = job.wait(timeout_s)
        if ended is None and self._live and clock.now() >= self._live_due:
            self._live_due = clock.now() + _LIVE_EVERY_S / 2
            self._live.advance()
            if self._row:
                self._row.progress = self._live.loss
        return ended

    def _snapshot(self, moment: str) -> None:
        if self._plan.gpus.gpus:
            with self._recorder.guard("taking a snapshot of the GPUs"):
                self._snapshots.take(moment)

    def _describe(self) -> None:
        with self._recorder.guard("recording provenance"):
            self._recorder.write(Tags(provenance.record(self._plan.subject, self._run)))
