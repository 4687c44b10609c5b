"""Execute and finalize the runs that go together: one job, or the replicas of a serve job."""

import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

from mltrace.finalize import nodes
from mltrace.formats.logs.lines import file_lines
from mltrace.process.supervised import own_environment, own_module
from mltrace.record.journal import Ended, read_history
from mltrace.record.model import Outcome, Result
from mltrace.record.rundir import RunDir
from mltrace.report.console import say, show
from mltrace.report.progress import Board
from mltrace.runner.execute import Execution
from mltrace.runner.serving import Lineup
from mltrace.runner.signals import SIGNAL_LATENCY_S, Interrupts
from mltrace.sweep.points import Point
from mltrace.upload.uploader import Uploader

_TAIL_LINES = 30


class Member(NamedTuple):
    point: Point
    run: RunDir


@dataclass(frozen=True)
class Done:
    point: Point
    ended: Ended | None = None
    result: Result | None = None
    run: RunDir | None = None

    @property
    def acceptable(self) -> bool:
        if self.result is None:
            # mltrace's own trouble does not change the job's status.
            return bool(self.ended and self.ended.exit_code == 0 and not self.ended.stopped)
        return self.result.outcome in self.point.plan.allow


def finalize(run: RunDir, uploader: Uploader) -> Result | None:
    if run.is_gone:
        say(f"{run.path} was deleted or moved while it ran, so it has no log, samples or result.")
        uploader.nudge()
        return None
    done = subprocess.run(
        [*own_module("finalize.steps"), str(run.path)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=own_environment(),
        process_group=0,
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        advice = "What was recorded is kept: remove the cause, then run `mltrace sync`."
        say(f"Cannot summarise {run.path} ({reason}).{'' if run.is_gone else f' {advice}'}")
        # The notes say what was not recorded, and no result will show them now.
        for note in read_history(run.journal).notes:
            say(note)
    uploader.nudge()
    return None if run.damage() else run.result()


def report(point: Point, run: RunDir, ended: Ended, result: Result) -> None:
    if point.plan.service and result.outcome in (Outcome.FAILED, Outcome.OOM, Outcome.TIMEOUT):
        # These logs are not copied to the terminal, as those of several replicas would mingle.
        log = run.client_log if ended.part == "client" else run.log
        lines = list(file_lines(log, last_bytes=1 << 16))[-_TAIL_LINES:] if log.exists() else []
        tail = "".join(f"\n  {line[:500]}" for line in lines)
        say(f"{point.name}: {result.cause}\nThe end of {log}:{tail or ' (empty)'}")
    capture = point.plan.hints.capture
    if capture and capture.survey and run.artifacts.ncu_shapes.exists():
        show(f"\n{point.name}:\n{run.artifacts.ncu_shapes.read_text()}")
    for note in result.notes:
        say(f"{point.name}: {note}")


def run_together(
    members: Sequence[Member],
    interrupts: Interrupts,
    uploader: Uploader,
    board: Board | None = None,
) -> list[Done]:
    """With a board, output is labelled and shown there."""
    lineup = Lineup(len(members))

    def run_one(point: Point, run: RunDir) -> Done:
        try:
            gpus = ",".join(str(gpu.index) for gpu in point.plan.gpus.gpus)
            row = board.row(point.name, gpus, point.hints.steps) if board else None
            execution = Execution(point.plan, run, point.redactor, interrupts, lineup, row)
            ended = execution.run(uploader.start)
        finally:
            lineup.arrive(run)
        if point.plan.place and not point.plan.node_rank:
            nodes.await_others(run, lambda: interrupts.first is not None)
        result = finalize(run, uploader)
        # The run is safe by now, however slow the terminal is.
        execution.drain_output()
        if row:
            row.close(result.outcome if result else "no result")
        if result:
            report(point, run, ended, result)
        return Done(point, ended, result, run)

    with ThreadPoolExecutor(len(members) or 1) as pool:
        futures = [pool.submit(run_one, *member) for member in members]
        while wait(futures, SIGNAL_LATENCY_S).not_done:
            pass
        return [future.result() for future in futures]
