"""Submit points with the settings of Hydra's submitit launcher, and follow them to their end.

The launcher's own loop is not used: it needs Slurm's accounting to notice a cancelled job, gives
no job ids to cancel, and requeues a job that has hit its time limit.
"""

import shutil
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mltrace.errors import UsageError
from mltrace.jobs.common import JobConfig
from mltrace.jobs.train import TrainConfig
from mltrace.launch.desk import Desk
from mltrace.launch.group import Done, report
from mltrace.launch.in_turn import InTurn
from mltrace.launch.kinds import plan_here
from mltrace.launch.points import Group, Point
from mltrace.probes import slurm
from mltrace.record import owner
from mltrace.record.journal import read_history
from mltrace.record.rundir import RunDir, new_id
from mltrace.report.console import say
from mltrace.runner import liveness

_POLL_S = 0.5
# Questions to Slurm's controller grow rarer as the sweep grows older.
_ASK_EVERY_S = (2.0, 60.0)
_GPU_KEYS = ("gpus_per_node", "gpus_per_task", "gres")


def _work(group: Group, outputs: Path, sweep_id: str) -> None:
    """On the compute node, which plans the points for its own GPUs and only records."""
    desk = Desk(outputs, sweep_id, uploads=False, total=len(group))
    desk.interrupts.install()
    try:
        planned = [
            replace(point, config=config, plan=plan_here(point.draft.job, config))
            for point, config in zip(group, group[0].draft.resolve().values(), strict=True)
        ]
        for check in (check for point in planned for check in point.plan.checks):
            check()
    except UsageError as error:
        for point in () if slurm.task_rank() else group:
            desk.refuse(point, str(error))
        return
    if planned[0].plan.node_rank:
        desk.sweep_id, planned = None, [replace(planned[0], id=new_id())]
    InTurn()([planned], desk)


def _gpus_of(config: JobConfig) -> int:
    if config.gpus is None:
        return (config.nproc if isinstance(config, TrainConfig) else None) or 1
    if type(config.gpus) is not int:
        raise UsageError("Slurm chooses the GPUs. Give gpus as a count.")
    return config.gpus


@dataclass
class _Submitted:
    group: Group
    job: Any
    seen: int = 0


class Cluster:
    def __init__(self, launcher: DictConfig, groups: Sequence[Group]) -> None:
        if "submitit" not in launcher._target_:
            raise UsageError(
                "Of Hydra's launchers, mltrace can use submitit's. On one node, use parallel=true."
            )
        self._launcher = launcher
        self._on_slurm = launcher._target_.endswith("SlurmLauncher")
        if self._on_slurm and not shutil.which("sbatch"):
            raise UsageError("There is no sbatch on PATH. Submit from a login node.")
        if launcher.tasks_per_node != 1:
            raise UsageError("torchrun starts a node's processes. Set nproc, not tasks_per_node.")
        for group in groups:
            self._resources(group)

    def _resources(self, group: Group) -> tuple[tuple[str, int], ...]:
        """What a point asks for, where the launcher's keys leave it open."""
        config, asked = group[0].config, {}
        gpus = sum(_gpus_of(point.config) for point in group)
        if gpus and all(self._launcher.get(key) is None for key in _GPU_KEYS):
            asked["gpus_per_node"] = gpus
        if isinstance(config, TrainConfig):
            asked["nodes"] = config.nodes.count or self._launcher.nodes
        elif self._launcher.nodes != 1:
            raise UsageError("Only `mltrace train` spans nodes. Drop hydra.launcher.nodes.")
        return tuple(asked.items())

    def _executor(self, folder: Path, resources: dict[str, int]) -> Any:
        import submitit
        from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

        unused = ("_target_", "submitit_folder", "max_num_timeout", "signal_delay_s")
        kept = OmegaConf.masked_copy(
            self._launcher, [str(k) for k in self._launcher if k not in unused]
        )
        kept._set_parent(self._launcher._get_parent())
        settings: Any = OmegaConf.to_container(kept, resolve=True)
        settings |= resources
        if self._on_slurm:
            # submitit's warning signal would kill the job's processes; this one does nothing.
            own = {"signal": "CONT@1", "no-requeue": True}
            settings["additional_parameters"] = own | settings["additional_parameters"]
        general = vars(BaseQueueConf())
        executor = submitit.AutoExecutor(folder, cluster="slurm" if self._on_slurm else "local")
        executor.update_parameters(
            **{k if k in general else f"slurm_{k}": v for k, v in settings.items()}
        )
        return executor

    def __call__(self, groups: list[Group], desk: Desk) -> list[Done]:
        own = RunDir(desk.outputs / str(desk.sweep_id))
        # submitit's files hold the configs, secrets and all.
        own.submitted.mkdir(mode=0o700, exist_ok=True)
        waiting, done = list[_Submitted](), list[Done]()
        for resources in dict.fromkeys(map(self._resources, groups)):
            alike = [group for group in groups if self._resources(group) == resources]
            try:
                executor = self._executor(own.submitted, dict(resources))
                with executor.batch():
                    where = (desk.outputs.resolve(), desk.sweep_id)
                    jobs = [executor.submit(_work, group, *where) for group in alike]
            except Exception as error:
                why = f"Slurm refused it: {slurm.complaint(str(error))}. Check hydra.launcher.*."
                done += [desk.refuse(point, why) for group in alike for point in group]
                continue
            waiting += map(_Submitted, alike, jobs)
            ids = [job.job_id for job in jobs]
            say(f"Submitted {len(ids)} points as job {ids[0].partition('_')[0]}.")
            if self._on_slurm:
                owner.add_jobs(own.owner, ids, slurm.cluster(), [p.id for g in alike for p in g])
        done += self._follow(waiting, desk)
        for pickle in () if desk.detached else own.submitted.glob("*.pkl"):
            pickle.unlink()
        return sorted(done, key=lambda one: (len(one.point.id), one.point.id))

    def _follow(self, waiting: list[_Submitted], desk: Desk) -> list[Done]:
        done: list[Done] = []
        began, ask_due, cancelled = time.monotonic(), 0.0, False
        desk.uploader.start()
        while waiting:
            if desk.interrupts.hurried or desk.interrupts.first == signal.SIGHUP:
                say("The jobs are left to Slurm. When they have ended, run `mltrace sync`.")
                desk.detached = True
                break
            if desk.interrupts.first and not cancelled:
                self._cancel([one.job for one in waiting])
                began, ask_due, cancelled = time.monotonic(), 0.0, True
            ended: dict[str, str] = {}
            if time.monotonic() >= ask_due:
                pause_s = min(
                    max((time.monotonic() - began) / 20, _ASK_EVERY_S[0]), _ASK_EVERY_S[1]
                )
                ended, ask_due = self._ended(waiting), time.monotonic() + pause_s
            # Listed anew each time, as NFS remembers that a name was not there.
            present = {path.name for path in desk.outputs.iterdir()}
            for one in list(waiting):
                runs = self._notice(one, present, desk)
                finished = len(runs) == len(one.group) and all(run.result() for run in runs)
                if finished or one.job.job_id in ended:
                    waiting.remove(one)
                    done += self._conclude(one, ended.get(one.job.job_id, ""), desk)
            time.sleep(_POLL_S * bool(waiting))
        return done

    def _cancel(self, jobs: list[Any]) -> None:
        say("Cancelling the jobs. Another Ctrl-C leaves without waiting for them.")
        if self._on_slurm:
            slurm.cancel([job.job_id for job in jobs])
        for job in () if self._on_slurm else jobs:
            job.cancel(check=False)

    def _ended(self, waiting: list[_Submitted]) -> dict[str, str]:
        """The jobs that are over, each with its last state."""
        if self._on_slurm:
            return slurm.ended([one.job.job_id for one in waiting])
        return {one.job.job_id: "" for one in waiting if one.job.done(force_check=True)}

    @staticmethod
    def _notice(one: _Submitted, present: set[str], desk: Desk) -> list[RunDir]:
        """The group's runs that have begun. A new one is shipped from now on."""
        folders = (desk.outputs / point.id for point in one.group if point.id in present)
        runs = [run for folder in folders for run in RunDir.all_under(folder)]
        for point, run in list(zip(one.group, runs, strict=False))[one.seen :]:
            desk.announce(point)
            desk.ship(run, point)
            desk.uploader.start()
        one.seen = len(runs)
        return runs

    def _conclude(self, one: _Submitted, state: str, desk: Desk) -> list[Done]:
        done = [self._of_run(point, state, desk) for point in one.group[: one.seen]]
        if desk.interrupts.first:
            return done
        stopped, why = slurm.ENDINGS.get(state, ("error", "its Slurm job ended at once"))
        with suppress(Exception):
            said = (one.job.stderr() or one.job.stdout() or "").strip().rpartition("\n")[2]
            why += f" ({said})" if said and stopped == "error" else ""
        return done + [desk.refuse(point, why, stopped) for point in one.group[one.seen :]]

    @staticmethod
    def _of_run(point: Point, state: str, desk: Desk) -> Done:
        run = RunDir(desk.outputs / point.id)
        result = run.result() or desk.close(run, liveness.slurm_ending(run, state))
        desk.uploader.nudge()
        ended = read_history(run.journal).ended
        if result:
            say(f"{point.name}: {result.outcome}{f' ({result.cause})' if result.cause else ''}")
            if ended:
                report(point, run, ended, result)
        return Done(point, ended, result, run)
