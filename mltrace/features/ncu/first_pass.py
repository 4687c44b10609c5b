"""The first pass of `profiler.top`: run the job until a trace shows its longest kernels."""

import signal
from dataclasses import dataclass, replace

from mltrace.console import say
from mltrace.features.hangs.watcher import Hangs
from mltrace.features.ncu import top
from mltrace.features.traces import window
from mltrace.features.traces.profiler import Window
from mltrace.features.traces.trace import read_trace
from mltrace.features.training import ranks
from mltrace.formats.logs.lines import file_lines
from mltrace.formats.observer import Process, is_trace_pending
from mltrace.formats.text import FormatError
from mltrace.process.supervised import Supervised
from mltrace.record import clock
from mltrace.record.files import write_json
from mltrace.record.journal import Ended, StopReason
from mltrace.record.rundir import TOP_KERNELS, RunDir
from mltrace.runner.execute import Execution, NotStarted
from mltrace.runner.live_job import LiveJob
from mltrace.runner.observer import with_observer
from mltrace.runner.plan import Plan
from mltrace.runner.trials import with_files_kept
from mltrace.runner.watchers import Signals, TimeLimit, Watch, Watcher

_POLL_S = 0.25
# The pass is stopped once it has a trace, and this much steady training to give a step time.
_STEADY_S = 1.0


@dataclass
class _Traced(Watcher):
    live: LiveJob

    def check(self) -> tuple[StopReason, str] | None:
        processes = self.live.read_processes()
        if not any(process.window.state for process in processes) or is_trace_pending(processes):
            return None
        metrics = ranks.combine(processes, self.live.job.started).metrics
        return (StopReason.UNTIL, "") if metrics.get("steady_s", 0) >= _STEADY_S else None


def _why_no_trace(scratch: RunDir, processes: list[Process], ended: Ended) -> str:
    if ended.exit_code and not ended.stopped:
        lines = [line.strip() for line in file_lines(scratch.log, last_bytes=1 << 16)]
        errors = [line for line in lines if "Error" in line] or [line for line in lines if line]
        error = "".join(errors[:1])
        return f"the job exited with status {ended.exit_code} ({error}); see {scratch.log}"
    if any(process.window.state == "own_profiler" for process in processes):
        return "the job runs a profiler of its own, which cannot share a process with ncu"
    steps = max((process.steps for process in processes), default=0)
    return f"the job ended after {steps} steps, before its pace was steady; run it for longer"


def _choose(live: LiveJob, count: int, ended: Ended) -> tuple[list[top.TopKernel], int]:
    """Return the longest kernels, and the first traced step. Raises FormatError."""
    scratch, processes = live.records, live.read_processes()
    traced = next((process for process in processes if process.window.state == "closed"), None)
    if traced is None:
        raise FormatError(_why_no_trace(scratch, processes, ended))
    trace = read_trace(scratch.traces / traced.window.file)
    profile = window.profile_of(trace, traced)
    if not (profile and profile.on_gpu and profile.compute_s):
        raise FormatError("the traced steps launched no kernel; check that the job uses the GPU")
    if window.is_timed(traced, processes):
        metrics = ranks.combine(processes, live.job.started).metrics
        profile = window.fitted(profile, metrics, traced) or profile
    return top.choose(trace, profile, count), traced.window.first_step


def run_first_pass(execution: Execution, count: int, stall_s: float | None) -> Plan:
    """Return the plan that captures the longest kernels. Raises NotStarted."""
    plan, run, interrupts = execution.plan, execution.run_dir, execution.interrupts
    (first,) = plan.earlier_commands
    scratch = RunDir(run.first_pass)
    scratch.make_out()
    say(f"{run.header.name}: a first pass traces the job, to find its longest kernels.")
    command = with_observer(first.filled(scratch.out), scratch, Window().added_to(plan, scratch))
    # The second pass must not resume from what this one saves.
    command = with_files_kept(command, run, plan)
    job = Supervised(command, run, scratch.log, announces_timeout=True)
    live = LiveJob(plan, run, job, execution.redactor, execution.recorder, records=scratch)
    live.keeps_spans = True
    watchers = [
        TimeLimit("the first pass was stopped at timeout_s", command.timeout_s),
        Hangs(live, stall_s),
        Signals(interrupts),
        _Traced(live),
    ]
    watch = Watch(job, watchers, execution.recorder, interrupts)
    with interrupts.forwarded(job.stop):
        ended = watch.explain(watch.wait(_POLL_S))
    if interrupts.first:
        detail = f"stopped by {signal.Signals(interrupts.first).name}"
        raise NotStarted(Ended(clock.now(), None, StopReason.INTERRUPTED, detail))
    if ended.stopped not in (None, StopReason.UNTIL):
        raise NotStarted(ended)
    try:
        kernels, first_step = _choose(live, count, ended)
    except FormatError as error:
        detail = f"the first pass of profiler.top found no kernel: {error}"
        raise NotStarted(Ended(clock.now(), None, StopReason.ERROR, detail)) from error
    write_json(run.top_kernels, [kernel._asdict() for kernel in kernels])
    expression = "|".join(dict.fromkeys(top.pattern(kernel.name) for kernel in kernels))
    argv = tuple(word.replace(TOP_KERNELS, expression) for word in plan.command.argv)
    capture = Window(steps=1, start=first_step, for_ncu=True)
    return capture.added_to(replace(plan, command=replace(plan.command, argv=argv)), run)
