"""A fault in one collector does not cost the run its other figures."""

import errno

import pytest

from mltrace.finalize import collectors
from mltrace.finalize.collectors import Collector, Stage
from mltrace.finalize.steps import finalize
from tests.recorded import record_run


def add_failing_collector(monkeypatch, error, stage):
    def fail(evidence):
        raise error

    table = [Collector("reading tea leaves", fail, stage), *collectors.COLLECTORS]
    monkeypatch.setattr(collectors, "COLLECTORS", table)


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    monkeypatch.setattr("mltrace.report.plots.draw", lambda _: {})


@pytest.mark.parametrize("stage", [Stage.MEASURED, Stage.FINAL])
def test_a_fault_becomes_a_note(tmp_path, monkeypatch, stage):
    expected = record_run(tmp_path, "sound").result()
    add_failing_collector(monkeypatch, KeyError("cup"), stage)
    result = record_run(tmp_path, "faulty").result()
    assert (result.outcome, result.metrics) == ("ok", expected.metrics)
    (note,) = set(result.notes) - set(expected.notes)
    assert note.startswith("mltrace failed in reading tea leaves (KeyError('cup')).")


def test_a_full_disk_leaves_the_run_open_for_another_attempt(tmp_path, monkeypatch):
    run = record_run(tmp_path, "run", final=False)
    with monkeypatch.context() as patch:
        add_failing_collector(patch, OSError(errno.ENOSPC, "full"), Stage.FINAL)
        with pytest.raises(OSError, match="full"):
            finalize(run)
    assert run.result() is None
    assert finalize(run).metrics["steps"] == 100
