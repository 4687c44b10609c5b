"""The jobs of a sweep take turns under one keeper, and none inherits anything of the last."""

import signal

import psutil
import pytest

from mltrace.process.command import Command
from mltrace.process.supervised import Supervised, keepers_reused
from mltrace.record.rundir import RunDir
from tests.helpers import alive, wait_for


@pytest.fixture
def start(tmp_path):
    def start(name, script):
        command = Command(("sh", "-c", script), tmp_path)
        return Supervised(command, RunDir(tmp_path), tmp_path / name, shares_keeper=True)

    return start


def finish(job):
    ended = wait_for(lambda: job.wait(1), "the job to end")
    job.release()
    return ended.exit_code, ended.stopped


def test_late_requests_and_output_stay_with_their_own_job(start, tmp_path):
    with keepers_reused():
        first = start("first", "echo one; exit 3")
        keeper = psutil.Process(first.keeper_pid)
        wait_for(lambda: keeper.cwd() == "/", "the keeper to have no job")
        descriptors = keeper.num_fds()
        # SIGUSR1 has the number of a line break.
        first.pass_on(signal.SIGUSR1)
        first.stop(signal.SIGKILL)
        keeper.terminate()
        assert finish(first) == (3, None)
        second = start("second", "echo two; until [ -e go ]; do sleep 0.01; done")
        first.stop(signal.SIGKILL)
        (tmp_path / "go").touch()
        assert finish(second) == (0, None)
        assert (second.keeper_pid, keeper.num_fds()) == (keeper.pid, descriptors)
    assert not alive(keeper.pid)
    assert [(tmp_path / name).read_text() for name in ("first", "second")] == ["one\n", "two\n"]


def test_a_keeper_that_was_killed_is_replaced(start):
    with keepers_reused():
        first = start("first", "true")
        finish(first)
        psutil.Process(first.keeper_pid).kill()
        wait_for(lambda: not alive(first.keeper_pid), "the keeper to end")
        assert finish(start("second", "exit 4")) == (4, None)
