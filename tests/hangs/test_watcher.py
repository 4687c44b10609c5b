"""The watcher and its snapshots, on real processes but without the rest of mltrace."""

import os
import shutil
import signal
import textwrap
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from mltrace.features.hangs import asking, exchange, watcher
from mltrace.features.hangs.diagnosis import headline
from mltrace.features.hangs.snapshots import gpu_states
from mltrace.features.hangs.stacks import ProcessState, Snapshot
from mltrace.features.hangs.text import as_text
from mltrace.finalize.steps import finalize
from mltrace.formats.observer_files import ProcessReader
from mltrace.probes.nvml import Gpu
from mltrace.process.command import Command
from mltrace.process.supervised import Supervised
from mltrace.record import clock
from mltrace.record.journal import Journal, Started, Tags, append_events, read_events
from mltrace.record.model import Header, Hints
from mltrace.record.rundir import RunDir, new_id
from mltrace.record.secrets.redact import Redactor
from mltrace.runner.live_job import LiveJob
from mltrace.runner.observer import with_observer
from mltrace.runner.plan import Plan
from mltrace.runner.recorder import Recorder
from mltrace.runner.signals import Interrupts
from mltrace.runner.watchers import TimeLimit, Watch
from tests.helpers import OFFLINE, PYTHON, wait_for

SECRET = "s3cr3t_Value_91"
NO_GPUS = SimpleNamespace(gpus=(), variable=None)


@pytest.fixture
def run(tmp_path):
    run = RunDir(tmp_path / new_id())
    lock = run.create(Header(run.path.name, "run", "job", 0, "test", None), Redactor())
    yield run
    lock.release()


class JobClock:
    """Stands still until a test moves it, so that a slow machine causes no stall."""

    seconds = 1.0

    def __call__(self):
        return self.seconds


@pytest.fixture
def job_clock():
    return JobClock()


@pytest.fixture
def start(run, job_clock):
    """A function that starts a script, and returns the Watch of it."""
    jobs = []

    def start(code, stall_s=None, timeout_s=None):
        (run.path / "job.py").write_text(textwrap.dedent(code).lstrip())
        command = Command((PYTHON, "-u", "job.py"), run.path, timeout_s=timeout_s)
        plan = Plan("job", command, NO_GPUS, Hints(), None, None, run.path)
        job = Supervised(with_observer(command, run, plan), run, run.log, announces_timeout=True)
        jobs.append(job)
        live = LiveJob(plan, run, job, Redactor([SECRET]), recorder, run)
        limit = TimeLimit("stopped at timeout_s", timeout_s)
        return Watch(job, [limit, watcher.Hangs(live, stall_s, job_clock)], recorder, Interrupts())

    with closing(Recorder(Journal(run.journal))) as recorder:
        yield start
    for job in jobs:
        job.stop(signal.SIGKILL)
        job.wait(60)


def ask(run, watch, name="command"):
    """Return a snapshot from after the job has printed "ready"."""
    wait_for(lambda: "ready" in run.log.read_text(), "the job")
    return exchange.gather([run], exchange.new_name(name), lambda: watch.poll(0))


# The job stays in each phase until the test deletes that phase's file.
PAUSING = """
    import os, time, torch
    def stay(phase, work=lambda: None):
        open(phase, "w").close()
        while os.path.exists(phase): work(), time.sleep(0.02)
    class Slow:
        def __reduce__(self):
            return stay("saving") or (int, ())
    def step():
        model(torch.ones(1)).backward()
        optimizer.step()
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    stay("starting")
    stay("training", step)
    stay("loading", iter(torch.utils.data.DataLoader(range(10**6))).__next__)
    stay("training", step)
    model.eval()
    stay("evaluating")
    model.train()
    stay("training", step)
    torch.save(Slow(), "checkpoint.pt")
    stay("training", step)
    model.eval()
    model.train()
    stay("stalled", lambda: print("heartbeat"))
    stay("training", step)
    stay("stalled")
"""


@pytest.mark.e2e
def test_only_a_real_stall_draws_a_warning_and_the_job_goes_on(
    run, start, job_clock, monkeypatch, capfd
):
    monkeypatch.setattr(watcher, "WARN_FACTOR", 0)
    watch, reader = start(PAUSING), ProcessReader(run.observer)

    def await_progress():
        before = sum(process.progress for process in reader.read())
        wait_for(lambda: sum(process.progress for process in reader.read()) > before, "progress")

    has_stalled = False
    pauses = ("starting", "loading", "evaluating", "saving", "stalled", "stalled")
    for phase in [name for pause in pauses for name in ("training", pause)][1:]:
        wait_for((run.path / phase).exists, phase)
        watch.poll(0)
        if phase in ("training", "loading"):
            await_progress()
        elif phase == "stalled":
            wait_for(lambda: "heartbeat" in run.log.read_text(), "output, which is no progress")
        job_clock.seconds += 1.5 * watcher.WARN_AFTER_S
        watch.poll(0)
        has_stalled |= phase == "stalled"
        assert bool(run.snapshots("warning")) == has_stalled, phase
        (run.path / phase).unlink()
    ended = watch.wait(0.05)
    assert (ended.exit_code, ended.stopped) == (0, None)
    (event,) = (event for event, _ in read_events(run.journal))
    assert isinstance(event, Tags)
    assert "the job is at job.py:4 in stay." in event.tags["mltrace.finding.stall"]
    assert capfd.readouterr().err.count("job may have hung") == 1


@pytest.mark.parametrize(("slow_until_s", "stopped_at_s"), [(0, 10), (29, 40), (1000, 100)])
def test_the_step_after_slow_work_gets_the_whole_limit(
    run, job_clock, monkeypatch, slow_until_s, stopped_at_s
):
    def processes(*_):
        is_slow = job_clock() < slow_until_s
        return [ProcessState(2, 1, "python", "running", rank=0, is_evaluating=is_slow)]

    monkeypatch.setattr(asking, "collect", processes)
    job = SimpleNamespace(keeper_pid=1, started=0, is_stopping=False, is_overdue=False)
    plan = Plan("job", None, NO_GPUS, Hints(), None, None, run.path)
    with closing(Recorder(Journal(run.journal))) as recorder:
        hangs = watcher.Hangs(LiveJob(plan, run, job, Redactor(), recorder, run), 10, job_clock)
        while not hangs.check():
            job_clock.seconds += 1
    assert job_clock() == stopped_at_s
    assert not list(read_events(run.journal))


def test_output_is_progress_without_steps_and_a_busy_loop_is_found(run, start, job_clock):
    code = """
        import os, time
        while not os.path.exists("go"): print("working"), time.sleep(0.02)
        print("ready")
        while True: pass
    """
    watch = start(code, stall_s=2)
    for _ in range(3):
        size = run.log.stat().st_size
        wait_for(lambda size=size: run.log.stat().st_size > size, "more output")
        job_clock.seconds += 3
        assert watch.poll(0) is None and not watch.job.is_stopping
    (run.path / "go").touch()
    wait_for(lambda: "ready\n" in run.log.read_text(), "the busy loop")
    watch.poll(0)
    job_clock.seconds += 2
    assert watch.wait(0.05).stopped == "hung"
    (path,) = run.snapshots("hung")
    assert headline([Snapshot.parse(path.read_bytes())]) == "the job is at job.py:4"


def test_stacks_are_masked_hold_no_values_and_leave_the_job_running(run, start):
    code = f"""
        import sys, time
        def wait(private="private value"):
            print("ready"), time.sleep(100)
        wait.__code__ = wait.__code__.replace(co_filename="{SECRET}\\x1b[2J")
        wait()
    """
    watch = start(code)
    nodes = wait_for(lambda: (found := ask(run, watch))[0].processes[0].frames and found, "a stack")
    assert "> ***?[2J:3 wait\n" in as_text(nodes, "")
    stored = "".join(path.read_text() for path in run.snapshots("*"))
    assert SECRET not in stored and "private" not in stored
    assert watch.poll(0) is None


def test_a_job_that_handles_the_signal_itself_never_gets_it(run, start):
    code = """
        import signal, time
        print(signal.signal(signal.SIGURG, lambda *_: print("got it")).name)
        print("ready"), time.sleep(100)
    """
    (node,) = ask(run, start(code), "timeout")
    assert node.processes[0].frames == [] or shutil.which("py-spy")
    assert run.log.read_text() == "SIG_DFL\nready\n"


def test_a_stopped_process_of_a_live_job_is_not_continued(run, start):
    code = "import os, signal; print('ready'); os.kill(os.getpid(), signal.SIGSTOP); print('on')"
    watch = start(code)
    (process,) = psutil.Process(watch.job.keeper_pid).children()
    wait_for(lambda: process.status() == "stopped", "the stop")
    (node,) = ask(run, watch)
    assert headline([node]).startswith("the job is stopped by a signal")
    assert (process.status(), run.log.read_text()) == ("stopped", "ready\n")


def test_py_spy_adds_the_frames_in_c(run, start):
    if not shutil.which("py-spy") or os.geteuid():
        pytest.skip("this needs py-spy, and the right to trace a process")
    watch = start("import time; print('ready'); time.sleep(100)")
    wait_for(lambda: "sleep (libc" in as_text(ask(run, watch), ""), "a frame of the C library")
    assert headline(ask(run, watch)) == "the job is at job.py:1"


def test_a_gpus_state_is_the_mean_of_its_last_samples(run):
    now = clock.now()
    rows = [(now - 60, "gpu0", 0, 70), (now + 60, "gpu0", 100, 110), (now + 60, "gpu0", "", 130)]
    lines = ["time,device,util_pct,power_w", *(",".join(map(str, row)) for row in rows)]
    run.gpu_samples.write_text("\n".join(lines) + "\n")
    states = gpu_states(run, [Gpu(0, "GPU-a", "H100"), Gpu(1, "GPU-b", "H100")])
    assert states == [("gpu0", "GPU-a", {"util_pct": 100, "power_w": 120})]


def test_the_stacks_at_timeout_s_are_from_before_the_signal(run, start, job_clock):
    code = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        open("ready", "w"), time.sleep(100)
    """
    watch = start(code, timeout_s=0.01)
    # At the time limit, the keeper waits for the watchers to have their last look.
    wait_for((run.path / "ready").exists, "the job")
    job_clock.seconds = 3
    wait_for(lambda: watch.job.wait(0) or watch.job.is_overdue, "the time limit")
    ended = watch.explain(watch.wait(0.05))
    append_events(run.journal, [Started(watch.job.started), ended])
    result = finalize(run)
    assert (result.outcome, result.exit_code) == ("timeout", 3)
    assert str(result.cause) == "stopped at timeout_s=0.01: the job is at job.py:3"
    assert "job.py:3 <module>" in run.artifacts.stacks.read_text()


def test_stall_s_must_be_positive(command):
    printed = command("run", OFFLINE, "stall_s=0", "--", "true", status=2)
    assert "stall_s=0.0 makes no sense" in printed
