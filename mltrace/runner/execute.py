"""Run a Plan's command, and record it in its run directory."""

import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, replace

from mltrace.probes import provenance
from mltrace.probes.nvml import Device
from mltrace.probes.sampler import Sampler
from mltrace.process.echo import Echo
from mltrace.process.supervised import StartError, Supervised
from mltrace.record import clock, tag_names
from mltrace.record.files import write_json
from mltrace.record.findings import Finding, with_figures
from mltrace.record.journal import Ended, Journal, Phase, Started, StopReason, Tags
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.report.progress import ProgressLine
from mltrace.runner.barrier import Barrier
from mltrace.runner.gpus import snapshot
from mltrace.runner.live_job import LiveJob
from mltrace.runner.observer import with_loads_recorded, with_observer
from mltrace.runner.plan import Plan
from mltrace.runner.recorder import Recorder
from mltrace.runner.signals import Interrupts
from mltrace.runner.trials import Unprotected, with_files_kept, with_observer_added_again
from mltrace.runner.watchers import LiveSeries, Signals, SlurmSignal, TimeLimit, Watch, Watcher

_POLL_S = 2.0


class NotStarted(Exception):
    """A preparation has ended the run before its command could start."""

    def __init__(self, ended: Ended) -> None:
        self.ended = ended


@dataclass
class Execution:
    """One run of a plan. Once the command has started, nothing here raises or delays it."""

    plan: Plan
    run_dir: RunDir
    redactor: Redactor
    interrupts: Interrupts
    barrier: Barrier
    # The job's line on the terminal, in a parallel sweep.
    row: ProgressLine | None = None

    def __post_init__(self) -> None:
        self.recorder = Recorder(Journal(self.run_dir.journal))
        self._snapshots = {"gpus": [asdict(gpu) for gpu in self.plan.gpus.gpus]}
        self._echo: Echo | None = None

    def run(self, once_started: Callable[[], None]) -> Ended:
        """Run the command to its end. `once_started` is for work that must not delay its start."""
        run = self.run_dir
        with closing(self.recorder) as recorder:
            devices: list[Device] = []
            with recorder.guard("opening the GPUs"):
                devices = [Device(gpu) for gpu in self.plan.gpus.gpus]
            self._snapshot("before")
            describer = threading.Thread(target=self._describe, name="provenance", daemon=True)
            try:
                run.make_out()
                for prepare in self.plan.preparations:
                    self.plan = prepare(self)
                command = self.plan.command.filled(run.out)
                if self.plan.observe:
                    command = with_observer(command, run, self.plan)
                if self.plan.is_trial:
                    command = with_files_kept(command, run, self.plan)
                keeps_writes = self.plan.scratch or not self.plan.is_trial
                if self.plan.observe and run.header.sweep and keeps_writes:
                    command = with_loads_recorded(command, run)
                if self.plan.observe or self.plan.is_trial:
                    command = with_observer_added_again(command, run, self.plan)
                job = Supervised(command, run, run.log, announces_timeout=True, shares_keeper=True)
            except NotStarted as failure:
                ended = failure.ended
                describer.start()
            except (StartError, OSError) as error:
                detail = f"the command did not start: {error}"
                ended = Ended(clock.now(), None, StopReason.ERROR, detail)
                describer.start()
            else:
                describer.start()
                once_started()
                ended = self._measure(job, devices)
                job.release()
            with recorder.guard("recording the job's end"):
                # Deleting the reserve makes room for this event on a full disk.
                run.reserve.unlink()
                recorder.write(replace(ended, detail=self.redactor.text(ended.detail)))
            self._snapshot("after")
            describer.join()
            if run.artifacts.provenance.exists():
                with recorder.guard("looking at the job's inputs"):
                    provenance.note_writes(self.plan.subject, run)
            return ended

    def drain_output(self) -> None:
        """Wait for the terminal to take the rest of the log, unless mltrace is interrupted."""
        while self._echo and not self._echo.drain(1.0):
            if self.interrupts.first:
                self._echo.abandon()
                return

    def _make_watchers(self, started: Started) -> list[Watcher]:
        """Return the watchers of the plan's main command."""
        plan = self.plan
        watchers: list[Watcher] = [TimeLimit("stopped at timeout_s", plan.command.timeout_s)]
        with self.recorder.guard("starting to measure"):
            watchers.append(LiveSeries(self.live, started, self.row))
        if plan.is_trial and plan.observe:
            watchers.append(Unprotected(self.live.job))
        watchers += [make(self.live) for make in plan.watchers]
        # These explain only an end for which no other watcher has a reason.
        return [*watchers, Signals(self.interrupts), SlurmSignal(self.interrupts)]

    def _measure(self, job: Supervised, devices: list[Device]) -> Ended:
        """Sample and watch the started job until it ends."""
        plan, run, recorder = self.plan, self.run_dir, self.recorder
        started = Started(job.started, {f"gpu{n}": d.gpu.memory_mib for n, d in enumerate(devices)})
        sampler = None
        with recorder.guard("starting to measure"):
            if plan.echoes:
                self._echo = Echo(run.log, self.row.write if self.row else None)
            recorder.write(started)
            problem = plan.gpus.problem
            if problem and problem != "gpus=0":
                recorder.note(f"No GPU was watched: {problem}. Set gpus=0 if the job needs none.")
            sampler = Sampler(run, devices, job.keeper_pid, plan.telemetry_hz, recorder.fault)
        self.live = LiveJob(plan, run, job, self.redactor, recorder, records=run)
        watch = Watch(job, self._make_watchers(started), recorder, self.interrupts)
        with self.interrupts.forwarded(job.stop):
            ended = plan.drive(self, watch) if plan.drive else watch.wait(_POLL_S)
        if sampler:
            sampler.stop()
        for note in job.notes:
            recorder.note(note)
        if job.suspensions:
            with recorder.guard("recording a suspension"):
                self._record_suspensions(job)
        return watch.explain(ended)

    def _record_suspensions(self, job: Supervised) -> None:
        for number, (start, end) in enumerate(job.suspensions):
            self.recorder.write(Phase(f"suspended {number}", start))
            self.recorder.write(Phase(f"continued {number}", end))
        text = (
            f"The job was suspended for {job.suspended_s:.1f} s. wall_s includes that time, and so "
            "does any other figure that spans it."
        )
        self.recorder.note(text)
        # Unlike a note, a finding is also shown when the run is compared with others.
        finding = Finding(text, suspended_s=job.suspended_s)
        self.recorder.write(Tags(with_figures({f"{tag_names.FINDING_PREFIX}suspended": finding})))

    def _snapshot(self, moment: str) -> None:
        """Add every field of the job's GPUs, as they are now, to the snapshots artifact."""
        gpus = self.plan.gpus.gpus
        if gpus:
            with self.recorder.guard("taking a snapshot of the GPUs"):
                self._snapshots[moment] = [snapshot(gpu) for gpu in gpus]
                write_json(self.run_dir.artifacts.snapshots, self._snapshots)

    def _describe(self) -> None:
        """Record the code, packages and machine. This is slow, so it has a thread of its own."""
        with self.recorder.guard("recording provenance"):
            self.recorder.write(Tags(provenance.record(self.plan.subject, self.run_dir)))
