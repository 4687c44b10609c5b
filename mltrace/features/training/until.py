"""Stop a loop where `until` says: after a number of steps, or once its step time is known."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from mltrace.console import say_once
from mltrace.errors import UsageError
from mltrace.features.training import accumulation, log_clock, speed
from mltrace.features.training.intervals import total
from mltrace.features.training.stopping import SafeStop
from mltrace.formats.observer import Process, is_trace_pending
from mltrace.jobs.common import JobConfig, SteppedConfig
from mltrace.jobs.values import text_of
from mltrace.record import clock, tag_names
from mltrace.record.journal import Ended, Phase, StopReason, read_history
from mltrace.record.peers import peers
from mltrace.runner.live_job import LiveJob
from mltrace.runner.observer import launch_text
from mltrace.runner.plan import Plan
from mltrace.runner.watchers import Watcher

# until=steady stops a job whose step time is known to this share, from this much steady training.
# The share grows in step with the time, up to the last. A job whose pace is that restless also
# varies from run to run, so more repeats then tell more than a longer run would.
_STEADY_UNCERTAINTY, _STEADY_S, _LOOSEST_UNCERTAINTY = 0.01, 3.0, 0.05
# A loop without gradients goes on for this long first, if there are signs that training may follow.
_EVALUATION_S, _SAYS_AFTER_S = 60.0, 10.0
_TRAINING_WORD = re.compile(r"train|fine.?tun", re.IGNORECASE)
# A job whose pace varies too much for that is stopped after this much steady training.
_LONGEST_S, _LONGEST_STEPS = 120.0, 100
# Timing a long job again and again may take at most this share of a core.
_CHECK_SHARE = 0.02


def _steps_of_all(processes: Sequence[Process]) -> int:
    """Return the steps that each rank has taken, in any of its processes: one may have ended."""
    furthest_last = sorted(processes, key=lambda process: process.steps)
    by_rank = {process.identity.rank: process.steps for process in furthest_last if process.steps}
    return min(by_rank.values(), default=0)


class Until(Watcher):
    poll_s = 0.1

    def __init__(
        self,
        live: LiveJob,
        last_step: int | None,
        now: Callable[[], float] = clock.now,
        may_train: bool = False,
        longest: tuple[float, int] = (_LONGEST_S, _LONGEST_STEPS),
    ) -> None:
        """Without `last_step`, the job is stopped once its step time is known."""
        live.keeps_ticks = True
        live.keeps_spans |= last_step is None
        self._live, self._last_step, self._now = live, last_step, now
        self._setting = f"until={last_step or 'steady'}"
        self._may_train, self._longest = may_train, longest
        self._next_check = 0.0
        # When a loop was first seen that may be only an evaluation before the training.
        self._evaluating_since: float | None = None
        # This is set once the job has run as far as it was to.
        self._stop: SafeStop | None = None

    def check(self) -> tuple[StopReason, str] | None:
        live, began = self._live, self._now()
        if began < self._next_check:
            return None
        logged_steps, processes = self._logged_steps(), live.read_processes()
        if self._stop:
            is_due = self._stop.is_due(processes, logged_steps)
            live.is_held = bool(self._stop.held_since)
            return (StopReason.UNTIL, f"stopped at {self._setting}") if is_due else None
        log_counts = accumulation.is_ruled_out(processes, logged_steps)
        if not log_counts and self._may_be_evaluating(processes):
            is_done = False
        elif self._last_step:
            is_done = (logged_steps if log_counts else _steps_of_all(processes)) >= self._last_step
        else:
            is_done = not is_trace_pending(processes) and self._is_steady(processes, log_counts)
        stop_time = min(self._now() if is_done else math.inf, self._first_stop_of_other_nodes())
        if math.isinf(stop_time):
            self._next_check = began + (self._now() - began) / _CHECK_SHARE
            return None
        self._stop = SafeStop(live.run, live.job, self._logged_steps)
        with live.recorder.guard("recording the job's stop"):
            live.recorder.write(Phase(Phase.STOPPING, stop_time))
            self._stop.request(live.read_processes())
        name = live.run.header.name
        say_once(f"{name} has reached {self._setting}, and will be stopped at its next step.")
        return None

    def _logged_steps(self) -> int:
        self._live.read_log()
        return log_clock.steps_taken(self._live.training)

    def _may_be_evaluating(self, processes: Sequence[Process]) -> bool:
        loops = [
            p for p in processes if p.steps and (p.identity.may_be_prelude or p.awaits_training)
        ]
        has_optimizer = any(process.has_optimizer for process in loops)
        if not (loops and (has_optimizer or self._may_train or loops[0].identity.may_train)):
            return False
        self._evaluating_since = self._evaluating_since or self._now()
        if self._now() - self._evaluating_since >= _SAYS_AFTER_S:
            say_once(
                f"{self._setting} waits, as the job's training may be yet to take its "
                f"first step. To stop this loop, add step_on={loops[0].identity.step_on}."
            )
        return has_optimizer or self._now() - self._evaluating_since < _EVALUATION_S

    def explain(self, ended: Ended) -> Ended:
        """Excuse a job that failed because another of its nodes was stopped first."""
        if ended.exit_code and not ended.stopped:
            with self._live.recorder.guard("reading the other nodes' runs"):
                if any(other.stop_signalled.exists() for _, other in peers(self._live.run)):
                    stop_time = min(self._first_stop_of_other_nodes(), ended.time)
                    self._live.recorder.write(Phase(Phase.STOPPING, stop_time))
                    detail = f"stopped at {self._setting}"
                    return replace(ended, stopped=StopReason.UNTIL, detail=detail)
        return ended

    def _first_stop_of_other_nodes(self) -> float:
        histories = (read_history(other.journal) for _, other in peers(self._live.run))
        times = (history.phases.get(Phase.STOPPING, math.inf) for history in histories)
        return min((time for time in times if time > self._live.job.started), default=math.inf)

    def _is_steady(self, processes: Sequence[Process], log_counts: bool) -> bool:
        training, started = self._live.training, self._live.job.started
        # The job is measured as it would be if it were stopped now.
        found = speed.measure(training, [replace(p, was_cut=True) for p in processes], started)
        if found.tags.get(tag_names.STEP_TIME_FROM, speed.LOG) == speed.LOG:
            if not log_counts:
                # The optimizer may yet give a step time, and the log's may be that of a batch.
                return False
            # Under a profiler the log gives no step time, but its pace still shows when to stop.
            found = found if found.steady else log_clock.measure(training, started)
        steady = total(found.steady)
        allowed = min(_STEADY_UNCERTAINTY * steady.seconds / _STEADY_S, _LOOSEST_UNCERTAINTY)
        is_known = found.uncertainty <= allowed and steady.seconds >= _STEADY_S
        is_long = steady.seconds >= self._longest[0] and steady.steps >= self._longest[1]
        return (is_known and not found.may_stall) or is_long


def _add_watcher(plan: Plan, config: JobConfig) -> Plan:
    if not isinstance(config, SteppedConfig) or config.until is None:
        return plan
    until = config.until
    if until != "steady" and not (type(until) is int and until > 0):
        raise UsageError(
            f"until={text_of(until)} is not valid. Give until=steady, or a number of steps."
        )
    last_step = None if until == "steady" else until
    # A shell script may run one program that evaluates, and then another that trains.
    is_shell = plan.command.argv[0].endswith("sh")
    may_train = is_shell and bool(_TRAINING_WORD.search(launch_text(plan.command, plan)))
    watched = plan.with_watcher(partial(Until, last_step=last_step, may_train=may_train))
    return watched.with_observer_settings(STEPS=str(last_step or 0))


def shortened(plan: Plan, seconds: float, steps: int) -> Plan:
    """Have until=steady stop the job after this much steady training, however its pace varies."""
    watchers = [
        partial(Until, **make.keywords, longest=(seconds, steps))
        if isinstance(make, partial) and make.func is Until
        else make
        for make in plan.watchers
    ]
    return replace(plan, watchers=tuple(watchers))


WATCHERS = [_add_watcher]
