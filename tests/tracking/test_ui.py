"""What MLflow's pages get to show: views, colours, descriptions, logs, and the port of links."""

import base64
import json
import os
import socket
import zlib

import pytest

from mltrace.comparison.compare import compare
from mltrace.finalize.steps import finalize
from mltrace.record.colors import GREY, arm_color
from mltrace.report import forms
from mltrace.report.log_text import with_line_breaks
from mltrace.tracking import address, local_ui, view
from mltrace.tracking.store import Store
from tests.helpers import FIXTURES, SAVED_VIEWS, assert_landed, made_run
from tests.recorded import record_run


@pytest.fixture
def saved_view(store, monkeypatch):
    """A function that saves the view of some runs, and returns its state as the UI reads it."""
    if not SAVED_VIEWS:
        pytest.skip("this MLflow gets a plain link")
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def save(*runs, sweep="s"):
        comparison = json.loads(forms.as_json(compare([runs], 0.02)))
        key = view.save(Store(store.tracking_uri), "0", sweep, comparison, 0)
        packed = json.loads(store.get_experiment("0").tags[f"mlflow.sharedViewState.{key}"])
        return json.loads(zlib.decompress(base64.b64decode(packed["state"].partition(";")[2])))

    return save


@pytest.mark.parametrize(("failed_s", "has_bars"), [(1, False), (15, True)])
def test_a_failed_run_is_never_the_best_bar(saved_view, failed_s, has_bars):
    runs = [made_run(name, {"wall_s": seconds}) for name, seconds in (("a", 10), ("b", 20))]
    state = saved_view(*runs, made_run("b", {"wall_s": failed_s}, "failed"))
    assert any(chart["type"] == "BAR" for chart in state["compareRunCharts"]) == has_bars
    assert state["compareRunSections"][0]["name"] == "This sweep. Grey runs are not ok"


def test_no_two_sweeps_share_a_chart_whose_labels_the_ui_would_keep(saved_view):
    first, second = (saved_view(made_run("a", {"wall_s": 1}), sweep=name) for name in "st")
    ids = [chart["uuid"] for state in (first, second) for chart in state["compareRunCharts"]]
    assert len(set(ids)) == len(ids) > 2


def test_attention_curves_get_the_width_that_their_titles_need(saved_view):
    means = {
        f"attention/{kind}/tp{tp}/geomean_us": 1 for kind in ("decode", "prefill") for tp in (4, 8)
    }
    state = saved_view(made_run("a", means))
    columns = {section["uuid"]: section["columns"] for section in state["compareRunSections"]}
    curves = [chart for chart in state["compareRunCharts"] if "attention" in chart["metricKey"]]
    assert [columns[chart["metricSectionId"]] for chart in curves] == [1] * 4


def test_a_failed_run_is_grey_and_its_description_begins_with_its_cause(ws, store, command):
    run = record_run(ws.path, "bad", final=False)
    with run.log.open("a") as log:
        log.write('Traceback (most recent call last):\n  File "a.py", line 1\nKeyError: labels\n')
    run.journal.write_text(run.journal.read_text().replace('"exit_code":0', '"exit_code":1'))
    finalize(run)
    command("sync")
    tags = assert_landed(store, run).data.tags
    assert tags["mlflow.note.content"].startswith("KeyError: labels (outcome: failed)")
    assert tags["mlflow.runColor"] == GREY
    assert len({GREY, *map(arm_color, range(200))}) == 201


def test_links_name_the_port_that_the_ui_had_to_take(ws, store, command, monkeypatch):
    started = []
    monkeypatch.setenv("XDG_STATE_HOME", str(ws.path / "state"))
    monkeypatch.setattr(os, "execve", lambda _, words, _env: started.append(words))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        usual = taken.getsockname()[1]
        monkeypatch.setattr(local_ui, "DEFAULT_PORT", usual)
        local_ui.remember(store.tracking_uri, local_ui.Server(usual, os.getpid()))
        assert "Cannot listen" in command("ui", "--port", usual, status=2)
        printed = command("ui")
    port = started[0][started[0].index("--port") + 1]
    assert f"change {usual} to {port}." in printed
    assert address.run_page(store.tracking_uri, "0", "r").startswith(f"http://127.0.0.1:{port}/")
    assert address.run_page("sqlite:////other.db", "0", "r").startswith("http://127.0.0.1:5000/")
    command("ui")
    assert started[1] == started[0]


def test_losses_start_their_lines_and_only_overwritten_bars_are_dropped():
    log = (FIXTURES / "logs" / "h100_hf5_bs16.log").read_bytes()
    lines = with_line_breaks(log).split(b"\n")
    assert b"\r" not in b"".join(lines)
    assert sum(line.startswith(b"{'loss'") for line in lines) == log.count(b"{'loss'") > 5
    assert sum(b"%|" in line for line in lines) < log.count(b"%|") / 5
    kept = b"\r 1%|#| 1/99 [00:01<00:09, 9it/s, loss=2]\rstep 2\rdone\r\n\r\nend"
    assert with_line_breaks(kept) == kept.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    assert with_line_breaks(b"a\r\r\n\rb\r\rc\n\r\nd") == b"a\nb\nc\n\nd"
