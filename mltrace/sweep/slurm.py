"""Submit points with the settings of Hydra's submitit launcher, and follow them to their end.

The launcher's own loop is not used: it needs Slurm's accounting to notice a cancelled job, gives
no job ids to cancel, and requeues a job that has hit its time limit.
"""

import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mltrace.probes import slurm
from mltrace.record import owner, tag_names
from mltrace.record.journal import read_history
from mltrace.record.rundir import RunDir
from mltrace.report.console import say
from mltrace.runner import liveness
from mltrace.sweep import allocation
from mltrace.sweep.desk import Desk
from mltrace.sweep.group import Done, report
from mltrace.sweep.points import Point, PointGroup
from mltrace.sweep.slurm_worker import work

_POLL_S = 0.5
# Questions to Slurm's controller grow rarer as the sweep grows older.
_ASK_EVERY_S = (2.0, 60.0)


@dataclass
class _Submitted:
    group: PointGroup
    job: Any
    seen: int = 0


class Cluster:
    def __init__(self, groups: Sequence[PointGroup]) -> None:
        self._on_slurm = allocation.on_slurm(groups[0])
        for warning in dict.fromkeys(w for group in groups for w in allocation.check(group)):
            say(warning)

    def _submit(self, alike: list[PointGroup], desk: Desk) -> list[Any]:
        import submitit
        from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

        asked, general = allocation.request(alike[0]), vars(BaseQueueConf())
        executor = submitit.AutoExecutor(desk.own.submitted, "slurm" if self._on_slurm else "local")
        executor.update_parameters(**{k if k in general else f"slurm_{k}": asked[k] for k in asked})
        where = (desk.outputs.resolve(), desk.own.header.id, asked["nodes"])
        with executor.batch():
            return [executor.submit(work, group, *where) for group in alike]

    def __call__(self, groups: list[PointGroup], desk: Desk) -> list[Done]:
        # submitit's files hold the configs, secrets and all.
        desk.own.submitted.mkdir(mode=0o700, exist_ok=True)
        arrays: dict[str, list[PointGroup]] = {}
        for group in groups:
            arrays.setdefault(repr(allocation.request(group)), []).append(group)
        waiting, done = list[_Submitted](), list[Done]()
        for alike in arrays.values():
            points = [point for group in alike for point in group]
            try:
                jobs = self._submit(alike, desk)
            except Exception as error:
                why = f"Submitting failed: {slurm.complaint(str(error))}. Check hydra.launcher.*."
                done += [desk.refuse(point, why) for point in points]
                continue
            waiting += map(_Submitted, alike, jobs)
            ids = [job.job_id for job in jobs]
            say(f"Submitted job {ids[0].partition('_')[0]}, for {len(points)} of the points.")
            if self._on_slurm:
                identities = {point.id: point.tags[tag_names.POINT] for point in points}
                owner.add_jobs(desk.own.owner, ids, slurm.cluster(), identities, desk.total)
        return done + self._follow(waiting, desk)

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
