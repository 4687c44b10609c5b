"""A new reason to stop a job is one watcher."""

import signal
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from mltrace.process.command import Command
from mltrace.process.supervised import Supervised
from mltrace.record.journal import Journal, StopReason, read_history
from mltrace.record.rundir import RunDir
from mltrace.runner.recorder import Recorder
from mltrace.runner.signals import Interrupts
from mltrace.runner.watchers import Signals, TimeLimit, Watch, Watcher


@dataclass
class StopAtWord(Watcher):
    log: Path

    def check(self):
        return (StopReason.INVALID, "it said enough") if "enough" in self.log.read_text() else None


class Broken(Watcher):
    def check(self):
        return 1 / 0


@pytest.fixture
def run(tmp_path):
    run = RunDir(tmp_path)
    run.raw.mkdir()
    return run


def watch(run, script, watcher, timeout_s=None):
    job = Supervised(Command(("sh", "-c", script), run.path, timeout_s=timeout_s), run, run.log)
    interrupts = Interrupts()
    watchers = [TimeLimit("stopped at timeout_s", timeout_s), Signals(interrupts), watcher]
    with closing(Recorder(Journal(run.journal))) as recorder:
        waiting = Watch(job, watchers, recorder, interrupts)
        return waiting.explain(waiting.wait(0.05))


def test_a_watcher_stops_the_job_for_its_own_reason(run):
    ended = watch(run, "echo enough; exec sleep 100", StopAtWord(run.log))
    assert (ended.stopped, ended.detail) == ("invalid", "it said enough")
    assert ended.exit_code == -signal.SIGTERM


def test_the_time_limit_holds_beside_a_watcher_that_fails(run):
    ended = watch(run, "exec sleep 100", Broken(), timeout_s=2)
    assert (ended.stopped, ended.detail) == ("timeout", "stopped at timeout_s=2")
    (note,) = read_history(run.journal).notes
    assert note.startswith("A fault in watching the job (ZeroDivisionError")
