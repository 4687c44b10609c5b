"""The traced steps among the processes of a job."""

from dataclasses import asdict

import pytest

from mltrace.features.traces import findings, window
from mltrace.features.traces.formulas import Cost
from mltrace.features.traces.profile import Flops, Phase, Place, Profile, Row, Shape
from mltrace.features.traces.profiler import Window
from mltrace.formats.observer import Identity, Process, Span, WindowState, is_trace_pending
from mltrace.inside import window as inside


def process(steps, started=0, rank=0, **state):
    spans = [Span(step, started + step / 10, 0, 0, 0, 0, {}) for step in range(1, steps + 1)]
    return Process(Identity(rank), spans=spans, window=WindowState(**state))


def test_a_job_does_not_wait_for_the_trace_of_a_process_that_another_has_followed():
    short, traced = process(3, state="waiting"), process(40, 9, state="closed", last_step=20)
    assert is_trace_pending([short])
    assert not is_trace_pending([traced, short])
    assert is_trace_pending([traced, process(3, rank=1, state="waiting")])


def test_a_job_is_not_stopped_in_the_step_that_finds_the_lines_of_its_waits():
    jobs = ([process(steps, state="closed", last_step=20)] for steps in (20, 21, 22))
    assert list(map(is_trace_pending, jobs)) == [True, True, False]


def test_a_requested_trace_delays_a_stop_and_holds_only_for_its_own_kind_of_step():
    job = process(40)
    job.add({"type": "window", "request": "a", "state": "open", "first_step": 41})
    assert is_trace_pending([job])
    job.add({"type": "window", "request": "a", "state": "closed"})
    assert not (is_trace_pending([job]) or job.requested["a"].is_outdated or job.window.state)
    job.add({"type": "process"})
    assert job.requested["a"].is_outdated


def test_the_trace_of_a_short_process_is_not_fitted_to_the_steps_of_another():
    short, long = process(4), process(40, 9)
    assert not window.is_timed(short, [short, long])
    assert window.is_timed(long, [short, long])
    assert window.is_timed(short, [short, process(40, rank=1)])


@pytest.mark.parametrize(
    ("util_pct", "clock_mhz", "idle_s"),
    [(99.53, 1836, 0.005), (99.53, 1950, 0.06), (90, 1836, 0.074), (99.53, None, 0.074)],
)
def test_a_clock_that_rose_under_the_profiler_is_not_idle_time(util_pct, clock_mhz, idle_s):
    """The first case has the figures of nanoGPT on an H200 at its power limit."""
    rows = [Row("matmul", "aten::mm", "gemm", 22_000, 0.941)]
    places = [Place(Phase.FORWARD, "GPT", True, "matmul", 22_000, 0.941)]
    profile = Profile(True, 5, 1.6, 0, rows, 0.941, syncs=1, places=places).fitted(1.015, 0)
    throttling = {"clock_mhz": clock_mhz, "top_clock_mhz": 1980} if clock_mhz else {}
    found = window.at_steady_clock(profile, {"gpu/steady_util_pct": util_pct}, throttling)
    assert found.idle_s == pytest.approx(idle_s, abs=0.001)
    assert found.rows[0].seconds == found.metrics()["step/forward_s"] == found.compute_s
    assert ("host_waits" in findings.find(found)) == (idle_s > 0.05)


@pytest.mark.parametrize(
    ("size", "metrics"),
    [(102, {"step/flops", "tflops_per_s"}), (80, {"step/flops"}), (40, None), (200, None)],
)
def test_traced_steps_with_inputs_of_another_size_give_no_rate(size, metrics):
    job = process(40, first_step=11, last_step=15)
    for index, span in enumerate(job.spans):
        elements = size if 11 <= span.step <= 15 else 100
        job.spans[index] = span._replace(models={"a": {"elements": elements}})
    flops = Flops([Shape(Cost("matmul", "fp32", 1000, 0), 1, 1, 0.05, [])])
    profile = Profile(False, 5, 0.1, 0, [], 0.05, flops=flops)
    fitted = window.fitted(profile, {"step_time_s": 0.1}, job)
    assert (fitted and fitted.work_metrics().keys()) == metrics


@pytest.mark.parametrize(
    ("first", "last", "rollout_s", "is_fitted"),
    [
        *((18, 22, 1.0, False), (14, 18, 1.0, False), (18, 33, 1.0, True), (18, 49, 1.0, True)),
        (18, 22, 0.01, True),
    ],
)
def test_a_trace_needs_its_share_of_the_rollouts_that_matter(first, last, rollout_s, is_fitted):
    job, time = process(0, first_step=first, last_step=last), 0
    for step in range(1, 162):
        has_rollout = step % 16 == 0
        time += 0.01 + rollout_s * has_rollout
        # Every step also calls a target network.
        job.spans.append(Span(step, time, 0, 0, 0, 0, {}, {"inferences": 1 + 128 * has_rollout}))
    profile, metrics = Profile(False, 5, 0.3, 0, [], 0.008), {"step_time_s": time / 161}
    assert bool(window.fitted(profile, metrics, job)) == is_fitted


@pytest.mark.parametrize(
    ("step_s", "wait_pct", "is_fitted"), [(0.11, 0, True), (0.15, 0, False), (0.15, 33, True)]
)
def test_work_that_the_trace_missed_is_not_called_idle_time(step_s, wait_pct, is_fitted):
    profile = Profile(True, 5, 0.1, 0, [], 0.099)
    metrics = {"step_time_s": step_s, "input_wait_pct": wait_pct}
    assert bool(window.fitted(profile, metrics, process(40))) == is_fitted


@pytest.mark.parametrize(
    ("steps", "state", "files"), [(2, "waiting", []), (3, "closed", ["rank0.json"])]
)
def test_only_a_window_with_a_whole_step_leaves_a_trace(monkeypatch, tmp_path, steps, state, files):
    torch = pytest.importorskip("torch")
    settings = asdict(Window(start=3)) | {"folder": str(tmp_path)}
    written = {}
    monkeypatch.setattr(inside, "SETTINGS", settings)
    monkeypatch.setattr(inside.records, "write", lambda _, **fields: written.update(fields))
    opened = inside.Window(torch)
    for step in range(1, steps + 1):
        opened.step_ended(step)
    opened.close()
    assert (written["state"], [path.name for path in tmp_path.iterdir()]) == (state, files)
