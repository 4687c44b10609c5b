"""When `until` decides to stop a job, which here is only its files and a simulated clock."""

import json
import random
import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest

from mltrace.features.training.stopping import SafeStop
from mltrace.features.training.until import Until
from mltrace.finalize.steps import finalize
from mltrace.formats.observer import LATEST_SPANS, Span
from mltrace.record.arrivals import RECORD
from mltrace.record.journal import Ended, Journal, Phase, Started, read_history
from mltrace.record.model import Header
from mltrace.record.notes import NoteKind
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.runner.live_job import LiveJob
from mltrace.runner.recorder import Recorder
from tests.recorded import STARTED

BATCH_S = 0.05


class Job:
    """Logs a step after each batch. Its optimizer steps once in `accumulation` batches."""

    def __init__(self, live):
        self.live, self.run = live, live.run
        self.now, self.batches = STARTED + 1, 0

    def observe(self, process, kind, **fields):
        with (self.run.observer / f"{process}.jsonl").open("a") as file:
            file.write(json.dumps({"type": kind, **fields}) + "\n")

    def step(self, process, step, unclear_steps=0, **pauses):
        span = Span(step, self.now, 0, None, 0.0, unclear_steps, pauses)
        self.observe(process, "span", **span._asdict())

    def batch(self, accumulation=None):
        self.now, self.batches = self.now + BATCH_S, self.batches + 1
        with self.run.log.open("ab") as log, self.run.arrivals.open("ab") as arrivals:
            log.write(f"[train] step={self.batches} loss=1.0\n".encode())
            arrivals.write(RECORD.pack(log.tell(), self.now))
        if accumulation and self.batches % accumulation == 0:
            self.step("main", self.batches // accumulation)

    def run_until(self, last_step, accumulation=None):
        """Train until the watcher has decided to stop the job."""
        until = Until(self.live, last_step, lambda: self.now)
        if accumulation:
            self.observe("main", "optimizer")
        while Phase.STOPPING not in read_history(self.run.journal).phases:
            assert self.batches < 1000
            self.batch(accumulation)
            until.check()

    def result(self):
        self.live.recorder.write(Ended(self.now + 1, -15, "until"))
        return finalize(self.run)


@pytest.fixture
def job(tmp_path):
    run = RunDir(tmp_path / "run")
    run.create(Header("run", "run", "job", STARTED, "test", None), Redactor()).release()
    run.observer.mkdir()
    # This process would not do as the keeper: its servers write files, as a job that saves does.
    keeper = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    supervised = SimpleNamespace(started=STARTED, keeper_pid=keeper.pid)
    with keeper, closing(Recorder(Journal(run.journal))) as recorder:
        recorder.write(Started(STARTED))
        yield Job(LiveJob(None, run, supervised, Redactor(), recorder, run))


def test_it_waits_for_the_optimizer_however_far_the_log_is_ahead(job):
    job.run_until(3, accumulation=40)
    assert job.batches == 120
    assert any("the optimizer stepped only 3 times" in note for note in job.result().notes)


def test_the_backward_passes_of_a_first_accumulation_are_no_steps(job):
    job.observe("main", "optimizer")
    job.observe("main", "process", step_kind="backward", is_chosen=True, series="backward")
    job.observe("main", "span", series="backward", **Span(7, job.now, 0, 0, 0, 0, {})._asdict())
    Until(job.live, 3, lambda: job.now).check()
    assert Phase.STOPPING not in read_history(job.run.journal).phases


def test_a_step_that_was_logged_just_before_a_save_does_not_end_that_save(job):
    job.live.job.is_stopping = False
    logged = 4
    stop = SafeStop(job.run, job.live.job, lambda: logged)
    # The log showed step 5. Then the job logged step 6, and deleted its old checkpoint.
    logged = 6
    job.run.file_changes.write_text(".")
    assert not stop.is_due([], 5)
    assert not stop.is_due([], 6)


def test_it_is_not_held_back_by_a_process_that_has_ended(job):
    job.step("short", 2)
    job.run_until(30, accumulation=2)
    assert job.batches == 60


@pytest.mark.parametrize(
    ("accumulation", "clock"), [(None, "log"), (1, "optimizer"), (40, "optimizer")]
)
def test_the_step_time_that_ends_a_steady_job_is_the_one_that_it_reports(job, accumulation, clock):
    job.run_until(None, accumulation)
    result = job.result()
    assert (result.outcome, result.tags["mltrace.step_time_from"]) == ("ok", clock)
    assert result.metrics["step_time_s"] == pytest.approx(BATCH_S * (accumulation or 1), rel=1e-4)
    assert 3 <= result.metrics["steady_s"] <= max(3.1, 5.1 * result.metrics["step_time_s"])
    kinds = [note.kind for note in result.notes]
    assert (NoteKind.CLOCKS_DISAGREE in kinds) == (accumulation == 40)


def run_steadily(job, extra_s, **pauses):
    """Return the metrics of a job whose step takes longer by `extra_s(step)`."""
    until, step = Until(job.live, None, lambda: job.now), 0
    while Phase.STOPPING not in read_history(job.run.journal).phases:
        step += 1
        job.now += BATCH_S + extra_s(step)
        job.step("main", step, **(pauses if extra_s(step) else {}))
        if step % 3 == 0:
            until.check()
    return job.result().metrics


@pytest.mark.parametrize("period", [25, 40, 55])
def test_it_goes_on_until_a_stall_has_recurred(job, period):
    metrics = run_steadily(job, lambda step: 1.0 * (step % period == 0))
    assert metrics["step_time_s"] == pytest.approx(BATCH_S + 1 / period, rel=0.01)
    assert metrics["steps"] <= 4 * period


def test_a_stall_that_does_not_recur_is_left_out(job):
    metrics = run_steadily(job, lambda step: 1.0 * (step == 50))
    assert metrics["step_time_s"] == pytest.approx(BATCH_S)
    assert 150 <= metrics["steps"] <= 220


def test_it_goes_on_until_a_long_pause_has_recurred(job):
    metrics = run_steadily(job, lambda step: 4.0 * (step % 50 == 0), evaluation=0.0)
    assert metrics["step_time_with_pauses_s"] == pytest.approx(BATCH_S + 4 / 50)


def test_a_restless_pace_is_stopped_soon_with_its_precision(job):
    generator = random.Random(0)
    extras = [generator.expovariate(1 / BATCH_S) / 2 for _ in range(2000)]
    metrics = run_steadily(job, extras.__getitem__)
    assert metrics["steady_s"] < 20
    assert 1 < metrics["step_time_error_pct"] <= 5
    assert metrics["step_time_s"] == pytest.approx(1.5 * BATCH_S, rel=0.06)


def test_a_profiled_job_whose_steps_only_the_log_counts_is_stopped_too(job):
    job.step("main", 10, unclear_steps=5, trace=0.0)
    job.run_until(None)
    assert "step_time_s" not in job.result().metrics


def test_a_job_without_until_leaves_no_history_in_memory(job):
    for _ in range(100):
        job.batch(accumulation=1)
    job.live.read_log()
    (process,) = job.live.read_processes()
    assert (process.steps, len(process.spans)) == (100, LATEST_SPANS)
    assert len(job.live.points) == 100
    assert not job.live.training.sources
