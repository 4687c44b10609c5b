"""Choosing between the observer's clock and the log's, and counting a log's steps for `until`."""

from collections import deque

import pytest

from mltrace.analysis.gpu.diagnosis import diagnose
from mltrace.analysis.training import Training
from mltrace.features.training.log_clock import steps_taken
from mltrace.features.training.speed import measure
from mltrace.record.model import Hints
from mltrace.record.notes import Note, NoteKind
from mltrace.record.secrets.redact import Redactor
from mltrace.report.progress import ProgressLine
from tests.analysis.test_observed import PACE, process


def logged(steps, pace=PACE, until=float("inf"), **hints):
    training = Training(Hints(**hints), Redactor(()), until)
    lines = [f"[train] step={step} loss=1.0\n".encode() for step in steps]
    deque(training.read((line, 1 + n * pace) for n, line in enumerate(lines, 1)), maxlen=0)
    return training


def speed(training, *processes):
    return measure(training, processes, 0.0)


@pytest.mark.parametrize(("factor", "has_note"), [(1.04, False), (1.06, True), (0.9, True)])
def test_the_observer_is_preferred_and_a_log_that_disagrees_is_noted(factor, has_note):
    result = speed(logged(range(1, 201), factor * PACE), process())
    assert result.metrics["step_time_s"] == pytest.approx(PACE)
    assert result.tags["mltrace.step_time_from"] == "optimizer"
    assert any(Note.of(note).kind == NoteKind.CLOCKS_DISAGREE for note in result.notes) == has_note


def test_the_log_is_used_if_the_observer_saw_nothing_or_only_the_beginning():
    for processes in ([], [process(20)]):
        result = speed(logged(range(1, 201)), *processes)
        assert result.tags["mltrace.step_time_from"] == "log"
        assert ("observer saw only the first steps" in str(result.notes)) == bool(processes)
    assert not any("observer" in n for n in measure(logged(range(1, 201)), None, 0.0).notes)


@pytest.mark.parametrize(
    ("hints", "samples", "log_pace", "expected"),
    [
        ({"samples_per_step": 5, "global_batch": 3}, 8, PACE, 5),
        ({"global_batch": 3}, 8, PACE, 8),
        ({"global_batch": 3}, None, PACE, 3),
        # The log counts four batches in each of the optimizer's steps.
        ({"global_batch": 3}, None, PACE / 4, None),
    ],
)
def test_where_the_samples_come_from(hints, samples, log_pace, expected):
    result = speed(logged(range(1, 201), log_pace, **hints), process(samples=samples))
    assert result.metrics.get("samples_per_step") == expected
    assert ("samples_per_s" in result.metrics) == bool(expected)


@pytest.mark.parametrize(
    ("steps", "taken"),
    [
        (range(10, 101, 10), 100),
        (range(5001, 5031), 30),
        ([1, 2, 3, 4, 5, *range(9001, 9011)], 15),
        ([9000], 0),
    ],
)
def test_steps_before_a_resumed_checkpoint_were_not_taken(steps, taken):
    assert steps_taken(logged(steps)) == taken


def test_steps_that_are_logged_while_the_job_stops_do_not_count():
    assert measure(logged(range(1, 201), until=1 + 100.5 * PACE), None, 0).metrics["steps"] == 100


@pytest.mark.parametrize(("wait_pct", "findings"), [(60, ["starved"]), (5, [])])
def test_a_job_without_a_gpu_can_be_starved(wait_pct, findings):
    assert list(diagnose({}, {"step_time_s": 1, "input_wait_pct": wait_pct}, False)) == findings


def test_the_progress_line_shows_the_observers_steps():
    line = ProgressLine("a", None, 100, False, observed_steps=7)
    assert line.cells()[1:3] == ["7/100", "-"]
    line.progress = 14, 0.5
    assert line.cells()[1:3] == ["7/100", "0.5"]
