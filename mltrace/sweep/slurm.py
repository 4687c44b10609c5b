"""Submit points with the settings of Hydra's submitit launcher, and follow them to their end.

The launcher's own loop is not used: it needs Slurm's accounting to notice a cancelled job, gives
no job ids to cancel, and requeues a job that has hit its time limit.
"""

import shutil
import signal
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mltrace.errors import UsageError
from mltrace.jobs.attention import has_gpu
from mltrace.jobs.common import JobConfig
from mltrace.probes import slurm
from mltrace.record import owner
from mltrace.record.journal import read_history
from mltrace.record.rundir import RunDir
from mltrace.report.console import say
from mltrace.runner import liveness
from mltrace.runner.signals import Interrupts
from mltrace.sweep.points import Point, PointGroup, points_in
from mltrace.sweep.runs import PointResult, RunRegistry
from mltrace.sweep.serial import show_details
from mltrace.sweep.session import DetachedError
from mltrace.sweep.slurm_worker import run_on_node

_UNUSED_KEYS = ("_target_", "submitit_folder", "max_num_timeout", "signal_delay_s")
_GPU_KEYS = {"gpus_per_node", "gpus_per_task", "gres"}
_CPU_KEYS = {"cpus_per_task", "cpus_per_gpu"}
# The signal with which submitit warns of the time limit would kill the job. CONT does nothing.
_SBATCH_DEFAULTS = {"signal": "CONT@1", "no-requeue": True}
_POLL_S = 0.5
# Slurm's controller is asked less often as the sweep grows older, within these limits.
_MIN_QUERY_PAUSE_S = 2.0
_MAX_QUERY_PAUSE_S = 60.0


def _uses_slurm(group: PointGroup) -> bool:
    """Return False for submitit's local launcher, which starts processes on this machine."""
    return str(group[0].draft.launcher["_target_"]).endswith("SlurmLauncher")


def _gpu_count(config: JobConfig) -> int:
    if config.gpus is None:
        return config.default_gpu_count()
    if type(config.gpus) is not int:
        raise UsageError("Slurm chooses the GPUs. Give gpus as a count.")
    return config.gpus


def _request(group: PointGroup) -> dict[str, Any]:
    """Return what to ask the launcher for: the user's settings, and the group's GPUs and nodes."""
    config, launcher = group[0].config, group[0].draft.launcher
    if "submitit" not in launcher["_target_"]:
        raise UsageError(
            "Of Hydra's launchers, mltrace can use submitit's. On one node, use parallel=true."
        )
    request = {k: v for k, v in launcher.items() if k not in _UNUSED_KEYS and v is not None}
    if request["tasks_per_node"] != 1:
        raise UsageError("torchrun starts a node's processes. Set nproc, not tasks_per_node.")
    nodes = config.node_count(request["nodes"])
    if nodes is not None:
        request["nodes"] = nodes
    elif request["nodes"] != 1:
        raise UsageError("Only `mltrace train` spans nodes. Drop hydra.launcher.nodes.")
    if not _uses_slurm(group):
        if has_gpu(config.gpus, config.env) or request.get("gpus_per_node") or request["nodes"] > 1:
            raise UsageError("submitit_local cannot share out GPUs or nodes. Use parallel=true.")
        return request
    gpus = sum(_gpu_count(point.config) for point in group)
    if gpus and _GPU_KEYS.isdisjoint(request):
        request["gpus_per_node"] = gpus
    return request | {"additional_parameters": _SBATCH_DEFAULTS | request["additional_parameters"]}


def describe_request(group: PointGroup) -> str:
    """Return the line that a dry run shows, as the command depends on the GPUs that Slurm gives."""
    settings = (f"{k}={v}" for k, v in _request(group).items() if k != "additional_parameters")
    return f"# Planned on its node, after asking for: {' '.join(settings)}"


@dataclass
class _Submission:
    """A group that has been submitted as one job."""

    group: PointGroup
    # A submitit.Job.
    job: Any
    # The run directories that the job has created so far, in the order of the group.
    runs: list[RunDir] = field(default_factory=list)


class SlurmRunner:
    """Submits each group as a job. The jobs record their runs, and this process uploads them."""

    def __init__(
        self, runs: RunRegistry, interrupts: Interrupts, groups: Sequence[PointGroup]
    ) -> None:
        """Raise UsageError unless `groups`, the points known so far, can be submitted."""
        self._runs = runs
        self._interrupts = interrupts
        self._uses_slurm = _uses_slurm(groups[0])
        requests = [_request(group) for group in groups]
        if self._uses_slurm and not shutil.which("sbatch"):
            raise UsageError("There is no sbatch on PATH. Submit from a login node.")
        if any(_GPU_KEYS & item.keys() and _CPU_KEYS.isdisjoint(item) for item in requests):
            say(
                "Slurm may give a point one CPU for all its GPUs. Set hydra.launcher.cpus_per_task."
            )

    def run(self, groups: list[PointGroup]) -> list[PointResult]:
        results, submissions = [], []
        # Groups with the same request are submitted as one job array.
        arrays = defaultdict(list)
        for group in groups:
            try:
                arrays[repr(_request(group))].append(group)
            except UsageError as error:
                results += self._runs.refuse_or_raise(group, error)
        sweep = self._runs.sweep
        assert sweep
        # submitit's files hold the configs, with their secrets.
        sweep.submitted.mkdir(mode=0o700, exist_ok=True)
        for array in arrays.values():
            points = points_in(array)
            try:
                jobs = self._submit(array, sweep)
            except Exception as error:
                why = (
                    f"Submitting failed: {slurm.sbatch_error(str(error))}. Check hydra.launcher.*."
                )
                results += [self._runs.refuse(point, why) for point in points]
                continue
            submissions += list(map(_Submission, array, jobs))
            ids = [job.job_id for job in jobs]
            say(f"Submitted job {ids[0].partition('_')[0]}, for {len(points)} of the points.")
            if self._uses_slurm:
                # With these, `mltrace sync` and resume=true can go on without this process.
                identities = {point.id: point.identity for point in points}
                owner.add_jobs(sweep.owner, ids, slurm.cluster(), identities, self._runs.total)
        return results + self._follow(submissions)

    def _submit(self, array: list[PointGroup], sweep: RunDir) -> list[Any]:
        """Submit one job array, and return its jobs."""
        import submitit
        from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

        request = _request(array[0])
        executor = submitit.AutoExecutor(sweep.submitted, "slurm" if self._uses_slurm else "local")
        # submitit wants a prefix on the keys that only Slurm has.
        general = vars(BaseQueueConf())
        settings = {key if key in general else f"slurm_{key}": request[key] for key in request}
        executor.update_parameters(**settings)
        nodes = request["nodes"]
        with executor.batch():
            return [executor.submit(run_on_node, group, sweep.path, nodes) for group in array]

    def _follow(self, waiting: list[_Submission]) -> list[PointResult]:
        """Wait for the jobs to end, and return their results. An interruption cancels them."""
        results = []
        cancelled = False
        began = query_due = time.monotonic()
        self._runs.uploader.start()
        while waiting:
            if self._interrupts.hurried or self._interrupts.first == signal.SIGHUP:
                say("The jobs are left to Slurm. When they have ended, run `mltrace sync`.")
                raise DetachedError
            if self._interrupts.first and not cancelled:
                self._cancel([submission.job for submission in waiting])
                cancelled = True
                began = query_due = time.monotonic()
            final_states = {}
            if time.monotonic() >= query_due:
                final_states = self._final_states([submission.job for submission in waiting])
                pause_s = max((time.monotonic() - began) / 20, _MIN_QUERY_PAUSE_S)
                query_due = time.monotonic() + min(pause_s, _MAX_QUERY_PAUSE_S)
            # The folder is listed each time, because NFS remembers that a name was not there.
            present = {path.name for path in self._runs.outputs.iterdir()}
            for submission in list(waiting):
                self._find_new_runs(submission, present)
                state = final_states.get(submission.job.job_id)
                all_started = len(submission.runs) == len(submission.group)
                if state is not None or (all_started and all(r.result() for r in submission.runs)):
                    waiting.remove(submission)
                    results += self._results_of(submission, state or "")
            if waiting:
                time.sleep(_POLL_S)
        return results

    def _cancel(self, jobs: list[Any]) -> None:
        say("Cancelling the jobs. Another Ctrl-C leaves without waiting for them.")
        if self._uses_slurm:
            slurm.cancel([job.job_id for job in jobs])
        else:
            for job in jobs:
                job.cancel(check=False)

    def _final_states(self, jobs: list[Any]) -> dict[str, str]:
        """Return the last state of each job that has ended, by its id. "" means unknown."""
        if self._uses_slurm:
            return slurm.ended([job.job_id for job in jobs])
        return {job.job_id: "" for job in jobs if job.done(force_check=True)}

    def _find_new_runs(self, submission: _Submission, present: set[str]) -> None:
        """Update the runs that the job has created, and start to upload the new ones."""
        folders = [self._runs.outputs / p.id for p in submission.group if p.id in present]
        runs = [run for folder in folders for run in RunDir.all_under(folder)]
        for point, run in list(zip(submission.group, runs, strict=False))[len(submission.runs) :]:
            self._runs.announce(point)
            self._runs.upload(run, point)
            self._runs.uploader.start()
        submission.runs = runs

    def _results_of(self, submission: _Submission, state: str) -> list[PointResult]:
        """Return the results of a job that has ended, also for the points that it never started."""
        started = zip(submission.group, submission.runs, strict=False)
        results = [self._result_of_run(point, run, state) for point, run in started]
        if self._interrupts.first:
            return results
        stopped, reason = slurm.ENDINGS.get(state, ("error", "its Slurm job ended at once"))
        with suppress(Exception):
            output = (submission.job.stderr() or submission.job.stdout() or "").strip()
            last_line = output.rpartition("\n")[2]
            if last_line and stopped == "error":
                reason += f" ({last_line})"
        not_started = submission.group[len(submission.runs) :]
        return results + [self._runs.refuse(point, reason, stopped) for point in not_started]

    def _result_of_run(self, point: Point, run: RunDir, state: str) -> PointResult:
        """Return a run's result. If the job was killed before it had one, finalize the run here."""
        result = run.result() or self._runs.finalize(run, liveness.slurm_ending(run, state))
        self._runs.uploader.nudge()
        ended = read_history(run.journal).ended
        if result:
            cause = f" ({result.cause})" if result.cause else ""
            say(f"{point.name}: {result.outcome}{cause}")
            if ended:
                show_details(point, run, ended, result)
        return PointResult(point, ended, result, run)
