"""Run an arm's pass before its first timed run, and two more for the baseline."""

import json
import os
import re
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from mltrace.console import say
from mltrace.errors import UsageError
from mltrace.features.check import distances, reading, verdict
from mltrace.features.check.recording import Recording
from mltrace.formats.logs.lines import file_lines
from mltrace.jobs.common import JobConfig, SteppedConfig
from mltrace.process.command import Command
from mltrace.process.supervised import StartError, Supervised
from mltrace.record import clock, tag_names
from mltrace.record.files import read_lines
from mltrace.record.journal import Ended, StopReason
from mltrace.record.rundir import RunDir
from mltrace.runner.execute import Execution, NotStarted
from mltrace.runner.observer import launch_text, with_observer
from mltrace.runner.plan import Plan
from mltrace.runner.trials import Unprotected, with_files_kept, with_observer_added_again
from mltrace.runner.watchers import Watch, Watcher

_POLL_S = 0.1
# A pass is stopped after this long, unless timeout_s is set, or once it has been silent this long
# after its steps. It may be evaluating at the end of an epoch then.
_TIMEOUT_S, _EPOCH_END_S = 900.0, 15.0
# A job that has not imported torch by now is taken not to use it.
_IMPORT_S = 120.0
# If a script has none of these, it is stopped as soon as its models' outputs are recorded.
_MAY_TRAIN = re.compile(r"backward|optim\b|optimizer|Trainer|\.fit\(|(?<!pre)train", re.IGNORECASE)
# A pass that fails after this many steps, as at the end of an epoch, has recorded all of them.
_ENOUGH_STEPS = 8
_RECORD_TYPE = re.compile(rb'\{"type": "(\w+)", "rank": (\d+), "ranks": (\d+)')


@dataclass
class _Finished(Watcher):
    """Kills the job once its ranks have recorded all. It gets no chance to save anything."""

    folder: Path
    job: Supervised
    _offsets: dict[Path, int] = field(default_factory=dict)
    # For each type of record, the ranks that have written one.
    _ranks: dict[bytes, set[bytes]] = field(default_factory=dict)
    _world_size: int = 1
    _last_record: float = 0.0

    def check(self) -> None:
        for path in self.folder.glob("*.jsonl"):
            for line, end in read_lines(path, self._offsets.get(path, 0)):
                self._offsets[path] = end
                if found := _RECORD_TYPE.match(line):
                    self._ranks.setdefault(found[1], set()).add(found[2])
                    self._world_size = max(self._world_size, int(found[3]))
                    self._last_record = time.monotonic()
        compared, done = (len(self._ranks.get(kind, ())) for kind in (b"compared", b"done"))
        is_silent = (compared or done) and time.monotonic() > self._last_record + _EPOCH_END_S
        lacks_torch = not self._ranks and self.job.running_s() > _IMPORT_S
        if lacks_torch or done >= self._world_size or is_silent or b"fault" in self._ranks:
            self.job.stop(signal.SIGKILL)


def _command(plan: Plan, run: RunDir, scratch: RunDir, is_disturbed: bool) -> Command:
    command = plan.command.filled(scratch.out)
    settings = {
        "folder": str(scratch.observer),
        "disturbed": is_disturbed,
        "may_train": bool(_MAY_TRAIN.search(launch_text(command, plan))) or not plan.script,
    }
    if not plan.is_trial:
        # With the same cache, a timed run would seem to compile faster than it does.
        shared = Path(tempfile.gettempdir(), f"torchinductor_{os.getuid()}")
        cache = command.environment(os.environ).get("TORCHINDUCTOR_CACHE_DIR") or shared
        command = command.with_env(TORCHINDUCTOR_CACHE_DIR=f"{cache}/mltrace_check")
    command = with_observer(command, scratch, plan).with_env(
        MLTRACE_OBSERVER_DIR=None,
        MLTRACE_OBSERVER_STEPS=None,
        MLTRACE_OBSERVER_CHECK=json.dumps(settings),
        MLTRACE_OBSERVER_TRACKERS=str(scratch.observer),
        PYTHONHASHSEED=command.environment(os.environ).get("PYTHONHASHSEED", "0"),
        # This cache could take a graph without dropout for the job's own.
        TORCHINDUCTOR_AUTOGRAD_CACHE="0",
        MLFLOW_RUN_ID=None,
        MLFLOW_EXPERIMENT_ID=None,
        WANDB_MODE="disabled",
    )
    # A timed run that is no trial must not wait for other runs' passes to have its files put back.
    command = with_files_kept(command, run, plan, None if plan.is_trial else run.originals)
    command = with_observer_added_again(command, run, replace(plan, is_trial=True))
    left_s = max(plan.deadline - clock.now(), _POLL_S)
    return replace(command, timeout_s=min(command.timeout_s or _TIMEOUT_S, left_s))


def _why_it_ended(ended: Ended, log: Path) -> str:
    if ended.stopped == StopReason.TIMEOUT:
        return "its pass timed out"
    if ended.stopped == StopReason.ERROR:
        return ended.detail
    if ended.exit_code and not ended.stopped:
        lines = [line.strip() for line in file_lines(log, last_bytes=1 << 16) if "Error" in line]
        error = f" ({lines[0][:200]})" if lines else ""
        return f"its pass exited with status {ended.exit_code}{error}; see raw/check/"
    return ""


def _run_pass(execution: Execution, name: str) -> Recording:
    """Run the job once, and undo what it wrote. Raises NotStarted if mltrace is interrupted."""
    plan, run, interrupts = execution.plan, execution.run_dir, execution.interrupts
    scratch = RunDir(run.check / name)
    scratch.make_out()
    try:
        job = Supervised(_command(plan, run, scratch, name == "disturbed"), run, scratch.log)
    except StartError as error:
        return Recording(problem=f"its command did not start ({error})")
    watchers = [_Finished(scratch.observer, job), Unprotected(job)]
    watch = Watch(job, watchers, execution.recorder, interrupts)
    with interrupts.forwarded(job.stop):
        ended = watch.wait(_POLL_S)
    if interrupts.first:
        detail = f"stopped by {signal.Signals(interrupts.first).name}"
        raise NotStarted(Ended(clock.now(), None, StopReason.INTERRUPTED, detail))
    recording = reading.read(scratch.observer)
    for folder in (scratch.observer, scratch.out, run.written):
        shutil.rmtree(folder, ignore_errors=True)
    problem = recording.problem or _why_it_ended(ended, scratch.log)
    if not recording.steps:
        problem = problem or "it called no torch.nn.Module that has parameters"
    is_cut = problem and len(recording.steps) < _ENOUGH_STEPS
    return Recording(problem=execution.redactor.text(problem)) if is_cut else recording


def _succeeds(change: Callable[[], None]) -> bool:
    """Make or remove a folder, which only one of a sweep's runs can do."""
    try:
        change()
    except (FileExistsError, FileNotFoundError):
        return False
    return True


def _with_noise(execution: Execution, recording: Recording) -> Recording:
    say(f"{execution.run_dir.header.name}: two more passes measure its rounding noise.")
    again, disturbed = (_run_pass(execution, name) for name in ("again", "disturbed"))
    if not (again.steps and disturbed.steps):
        return recording
    if unrepeatable := verdict.unrepeatable(recording, again):
        return replace(recording, unrepeatable=unrepeatable)
    return distances.with_noise(recording, again, disturbed)


def _prepare(execution: Execution) -> Plan:
    run = execution.run_dir
    if execution.plan.command.profiler_argument:
        execution.recorder.note("check=true made no pass, as ncu runs the job.")
        return execution.plan
    # The first run of each arm claims its pass. If the baseline fails, the next arm stands in.
    claim = run.sweep_or_self.check / run.header.tags[tag_names.POINT]
    vacancy = claim.with_name("needs_baseline")
    # In a resumed sweep, a run repeats the passes of those that it replaces.
    replaced = filter(None, run.header.tags.get(tag_names.REPLACES, "").split(","))
    earlier = [RunDir(run.path.with_name(name)).check for name in replaced]
    if not (_succeeds(partial(claim.mkdir, parents=True)) or any(map(Path.exists, earlier))):
        return execution.plan
    is_first = run.header.id in (run.sweep_or_self.path.name, f"{run.header.sweep}.000")
    # A search may leave its first runs unchecked.
    is_first |= execution.plan.is_trial and list(claim.parent.iterdir()) == [claim]
    had_noise = any((folder / "again").exists() for folder in earlier)
    owes_noise = _succeeds(vacancy.rmdir) or is_first or had_noise
    try:
        say(f"{run.header.name}: a short pass records what the job computes.")
        recording = _run_pass(execution, "plain")
        if recording.steps and owes_noise:
            recording, owes_noise = _with_noise(execution, recording), False
        recording.write(run.artifacts.check)
    finally:
        if owes_noise:
            vacancy.mkdir(exist_ok=True)
        if not run.artifacts.check.exists():
            claim.rmdir()
    return execution.plan


def _add_passes(plan: Plan, config: JobConfig) -> Plan:
    if not config.check:
        return plan
    if not isinstance(config, SteppedConfig):
        raise UsageError(f"check=true is for train and run jobs, not for {plan.kind}. Remove it.")
    if not plan.observe:
        raise UsageError("check=true must look inside the job. Remove observe=false.")
    if plan.place:
        raise UsageError("check=true runs on one node. Set nodes.count=1, or remove it.")
    return plan.with_preparation(_prepare)


WATCHERS = [_add_passes]
