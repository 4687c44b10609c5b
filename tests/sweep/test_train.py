"""Whole trainings, under real torchrun."""

import ast
import re
import subprocess
from itertools import accumulate

import pytest
from playwright.sync_api import expect

from mltrace.analysis.training import Training
from mltrace.features.training.speed import measure
from mltrace.record.secrets.redact import Redactor
from tests.helpers import (
    FIXTURES,
    OFFLINE,
    PYTHON,
    ROOT,
    SAVED_VIEWS,
    assert_landed,
    free_port,
    journal_points,
    listening,
    stored_points,
    wait_for,
)


def test_the_sweep_lands_and_its_link_shows_it_in_a_browser(ws, page):
    entrypoint = [PYTHON, ROOT / "entrypoints" / "train.py"]
    done = ws.mltrace("-m", "bs=16,32,64", "steps=30", "args.layers=1", program=entrypoint)
    ws.mltrace("run", "name=stranger", "--", "true")
    client, (sweep,) = ws.client(), ws.runs(sweeps=True)
    assert assert_landed(client, sweep).data.tags["mltrace.kind"] == "sweep"
    assert sweep.artifacts.comparison.read_text() in done.stdout
    for bs, run in zip((16, 32, 64), ws.runs(), strict=False):
        stored = assert_landed(client, run)
        assert (stored.info.run_name, stored.info.status) == (f"bs={bs}", "FINISHED")
        assert stored.data.tags["mltrace.sweep"] == sweep.header.id
        assert stored.data.params["bs"] == str(bs)
        assert stored.data.params["telemetry.hz"] == "10.0"
        assert stored.data.metrics["samples_per_step"] == bs
        losses = stored_points(client, stored.info.run_id, "train/loss")
        assert [step for step, _ in losses] == [10, 20, 30]
        assert losses[0][1] > losses[1][1] > losses[2][1]
        assert re.search(rf"^bs={bs} +ok ", done.stdout, re.MULTILINE)

    port = free_port()
    ws.env["XDG_STATE_HOME"] = str(ws.path / "state")
    ws.start("ui", "--port", port, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_for(lambda: listening(port), "mltrace ui")
    to_report, link = done.stdout.replace(":5000/", f":{port}/").split()[-2:]
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(to_report)
    report = page.frame_locator("iframe")
    expect(report.locator("h1")).to_be_in_viewport(timeout=60_000)
    expect(report.locator("[id^=loss-] path")).to_have_count(3)
    report.get_by_role("row", name="bs=64").get_by_role("link", name="tables").click()
    expect(report.get_by_role("heading", name="The tables of bs=64")).to_be_in_viewport()
    report.get_by_role("row", name="bs=16").get_by_role("link", name="log").click()
    expect(report.get_by_text("[train] step=30").first).to_be_in_viewport()
    with page.context.expect_page() as opened:
        report.get_by_role("link", name=".000/job.log").click(modifiers=["ControlOrMeta"])
    run_id = assert_landed(client, ws.runs()[0]).info.run_id
    opened.value.wait_for_url(f"http://127.0.0.1:{port}/**/{run_id}/artifacts/job.log*")
    opened.value.close()

    page.goto(link)
    for bs in (16, 32, 64):
        expect(page.get_by_role("link", name=f"bs={bs}").first).to_be_visible(timeout=60_000)
    expect(page.get_by_text("stranger")).to_have_count(0)
    assert f"at http://127.0.0.1:{port}\n" in ws.mltrace("ui").stdout
    if "viewStateShareKey" not in link:
        assert not SAVED_VIEWS
        return
    section = page.get_by_test_id("draggable-chart-cards-grid").first
    cards = section.get_by_test_id("experiment-view-compare-runs-card")
    for axis, metric in (("Step", "train/loss"), ("Relative Time", "cpu_pct")):
        card = cards.filter(has_text=metric)
        expect(card.locator(".js-line").nth(2)).to_be_attached(timeout=60_000)
        for text in (axis, "bs=16", "bs=32", "bs=64"):
            expect(card).to_contain_text(text)
        expect(card).not_to_contain_text("sweep")
        # The UI makes only the charts that are on the screen.
        card.get_by_role("heading").hover()
        page.mouse.wheel(0, 400)
    page.goto("about:blank")
    page.goto(link.replace("CHART", "TABLE"))
    for column in ("_per_s", "Description"):
        header = page.get_by_role("columnheader", name=column).first
        expect(header).to_be_in_viewport(timeout=60_000)
    page.get_by_role("gridcell").filter(has_text="Group: sweep").locator("svg").first.click()
    expect(page.get_by_role("link", name=f"sweep {sweep.header.id}")).to_be_in_viewport()
    verdict = assert_landed(client, sweep).data.tags["mlflow.note.content"].strip()[:40]
    expect(page.get_by_role("gridcell").filter(has_text=verdict)).to_be_in_viewport()
    assert not {"`", "\\"} & set("".join(page.get_by_role("gridcell").all_inner_texts()))


def test_an_unmodified_trainer_script_on_two_processes(ws, store):
    script = FIXTURES / "hf_trainer.py"
    done = ws.mltrace(
        "train", f"script={script}", "nproc=2", "bs=8", "steps=60", "log_steps=7", status=None
    )
    stored, log = assert_landed(store, ws.run), ws.run.log.read_bytes().decode()
    # The script never closes its process group, so gloo now and then aborts as Python exits.
    if "terminate called without an active exception" not in log:
        assert (done.returncode, stored.data.tags["mltrace.outcome"]) == (0, "ok")
    printed = [ast.literal_eval(text) for text in re.findall(r"\{'loss'.*?\}", log)]
    assert len(printed) >= 8
    expected = [(round(float(p["epoch"]) * 100_000 / 16), float(p["loss"])) for p in printed]
    assert [step for step, _ in expected][:8] == list(range(7, 60, 7))
    assert stored_points(store, stored.info.run_id, "train/loss") == expected
    assert stored.data.metrics["steps"] == 60
    assert stored.data.metrics["samples_per_step"] == 16
    assert stored.data.tags["mltrace.samples_per_step_from"] == "the model's input"
    assert log in done.stdout


def test_a_failed_point_names_its_rank_keeps_its_data_and_the_sweep_goes_on(ws):
    ws.write(
        "job.py",
        """
        import os, sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        print("[train] step=1 loss=2.5")
        dist.barrier()
        if dist.get_rank() == 1:
            if "kill" in sys.argv:
                os.kill(os.getpid(), 9)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        dist.barrier()
        """,
    )
    done = ws.mltrace(
        "train", OFFLINE, "script=job.py", "nproc=2", "-m", "args.how=kill,oom", status=1
    )
    killed, oom = (run.result() for run in ws.runs())
    assert killed.outcome == "failed"
    assert (killed.cause.kind, killed.cause.rank) == ("killed", 1)
    assert oom.outcome == "oom"
    assert f"- args.how=oom: {oom.cause}" in done.stdout
    assert (oom.cause.kind, oom.cause.rank) == ("gpu_oom", 1)
    assert all(journal_points(run)["train/loss"] == [(1, 2.5)] for run in ws.runs())


def test_the_step_time_is_the_steady_one_and_accumulation_hides_the_samples(ws):
    """The jobs give the hints. The log's times are simulated, so that no stall can move them."""
    ws.write("job.py", "")
    pattern = r"patterns.it=iter (?P<step>\d+)"
    ws.mltrace("train", OFFLINE, "script=job.py", "bs=16", pattern, "-m", "args.grad_acc=1,4")
    times = accumulate([1.5, 0.4, *[0.08] * 58], initial=1.0)
    log = [(f"iter {step}\n".encode(), time) for step, time in enumerate(times)]
    speeds = []
    for run in ws.runs():
        training = Training(run.header.hints, Redactor())
        list(training.read(log))
        speeds.append(measure(training, None, 0))
    plain, accumulating = (speed.metrics for speed in speeds)
    expected = {"step_time_s": 0.08, "samples_per_s": 200, "warmup_s": 1.9}
    assert {name: plain[name] for name in expected} == pytest.approx(expected)
    assert "samples_per_s" not in accumulating
    assert "No samples_per_s: args.grad_acc=4" in speeds[1].notes[-1]
