"""`mltrace compare`, the end of a sweep, and the frames for notebooks."""

import csv
import json
import os
import shutil

import pytest

import mltrace
from mltrace.comparison.compare import compare
from mltrace.errors import UsageError
from mltrace.report.gate import regressions
from mltrace.tracking import search, view
from mltrace.tracking.store import Store
from tests.helpers import FIXTURES, OFFLINE, PYTHON, SAVED_VIEWS, Workspace, assert_landed, made_run

# Reports its given time, with a little more on each run.
JOB = """
    import os, pathlib
    count = len(list(pathlib.Path("outputs").iterdir()))
    print("Avg sec/step:", float(os.environ["PACE"]) + count / 10_000)
"""
PACE = "reported/avg_sec_per_step"
HOSTILE = "=1+1 <script>document.title='x'</script> $a_b$ | [x](y)"


def test_a_sweep_gives_verdicts_and_another_machine_gets_the_same(
    ws, proxy, remote, tmp_path_factory
):
    ws.write("job.py", JOB)
    settings = ("-m", "env.PACE=1.0,0.8,1.2", "repeats=2", f"compare.metric={PACE}")
    done = ws.mltrace("run", *settings, "--", PYTHON, "job.py")
    assert [run.header.params["env.PACE"] for run in ws.runs()] == ["1.0", "0.8", "1.2"] * 2
    assert f"as fast as env.PACE=1.0 in {PACE} (95% interval: 1.2" in done.stdout
    assert ("viewStateShareKey" in done.stdout) == SAVED_VIEWS
    colors = [run.header.tags["mlflow.runColor"] for run in ws.runs()]
    assert (len(set(colors)), colors[:3]) == (3, colors[3:])
    (sweep,) = ws.runs(sweeps=True)
    assert "times as fast" in assert_landed(remote, sweep).data.tags["mlflow.note.content"]
    kept = json.loads(sweep.artifacts.comparison.with_suffix(".json").read_text())
    assert [(a["runs"], a["verdict"]) for a in kept["arms"]] == [
        (2, None),
        (2, "better"),
        (2, "worse"),
    ]

    elsewhere = Workspace(tmp_path_factory.mktemp("elsewhere"))
    asked = ("compare", sweep.header.id, "--uri", proxy.uri, "--metric", PACE)
    gated = elsewhere.mltrace(
        *asked, "--json", "--html", "r.html", "--max-regression", "5%", status=1
    )
    gate = {
        "passed": False,
        "reasons": [f"env.PACE=1.2 is 20.0% worse than its baseline in {PACE}"],
    }
    assert json.loads(gated.stdout) == kept | {"gate": gate}
    assert "env.PACE=1.2 is 20.0% worse" in gated.stderr
    assert "env.PACE=0.8 is 1.2" in (elsewhere.path / "r.html").read_text()
    ws.mltrace("compare", sweep.path, "--metric", PACE, "--max-regression", "25%")

    before = dict(os.environ)
    frame = mltrace.load_runs(sweep.header.id, uri=proxy.uri)
    assert frame.groupby("params.env.PACE")[PACE].mean().tolist() == pytest.approx(
        [0.8, 1, 1.2], abs=1e-3
    )
    assert "elapsed_s" in mltrace.load_telemetry(frame["id"][0], uri=proxy.uri)
    assert dict(os.environ) == before


def test_the_gate_compares_each_arm_with_the_arm_of_the_same_name(ws, command):
    ws.write(
        "job.py", JOB.replace("+ count / 10_000", "* float(os.environ.get(f'X{count % 3}', 1))")
    )
    for slowed in ({}, {}, {"X0": "4"}):
        ws.env |= slowed
        ws.mltrace("run", OFFLINE, "-m", "env.PACE=1.0,0.2", "--", PYTHON, "job.py")
    old, same, new = (sweep.header.id for sweep in ws.runs(sweeps=True))
    gate = ("--metric", PACE, "--max-regression", "20%")
    command("compare", old, same, *gate)
    assert "is 300.0% worse" in command("compare", old, new, *gate, status=1)


def test_the_gate_sees_a_slowdown_in_an_arm_that_loses_a_repeat_in_both_sweeps():
    def sweep(speed):
        runs = [made_run(name, {"samples_per_s": speed}) for name in ("a", "b")]
        return [*runs, made_run("b", {}, "oom"), made_run("c", {}, "oom")]

    found = regressions(compare([sweep(100), sweep(50)], 0.02), 0.05)
    assert [line[0] for line in found if "is 50.0% worse" in line] == ["a", "b"]
    assert len(found) == 2


def test_a_run_named_twice_is_no_repeat_and_a_failure_fails_the_gate(ws, command):
    ws.run_python("", "name=good")
    ws.run_python("1 / 0", "name=bad", status=1)
    good, bad = (run.header.id for run in ws.runs())
    done = ws.mltrace("compare", good, good, bad, "--json", "--max-regression", "5%", status=1)
    assert [(a["runs"], a["ratio"]) for a in json.loads(done.stdout)["arms"]] == [(1, 1), (1, None)]
    assert "bad has a run that is not ok: failed" in done.stderr
    refused = ws.mltrace("compare", good, "--max-regression", "0.05", status=2)
    assert "write it as 5%" in refused.stderr
    for wrong, message in (
        (("--baseline", "best"), "There is no arm 'best'"),
        (("--metric", "absent_s"), "No run that is ok has a absent_s"),
    ):
        assert message in command("compare", good, *wrong, status=2)


def test_names_and_logs_stay_text_and_the_report_needs_nothing_else(ws, page):
    for name in ("starved", "fed"):
        run = shutil.copytree(FIXTURES / "h100_runs" / name, ws.path / "outputs" / name)
        header = json.loads((run / "mltrace.json").read_text())
        (run / "mltrace.json").write_text(json.dumps(header | {"name": f"{HOSTILE} {name}"}))
        with (run / "raw" / "job.log").open("a") as log:
            log.write(f"</pre>{HOSTILE}\n")
        ws.mltrace(run, program=(PYTHON, "-m", "mltrace.finalize.steps"))
    rows = csv.DictReader(ws.mltrace("compare", "outputs", "--csv").stdout.splitlines())
    assert [row["arm"] for row in rows] == [f"'{HOSTILE} fed", f"'{HOSTILE} starved"]
    markdown = ws.mltrace("compare", "outputs", "--markdown", "--html", "r.html").stdout
    assert r"\<script\>" in markdown
    assert r"\$a\_b\$ \| \[x\](y)" in markdown
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    for path, curves in (("r.html", 2), ("outputs/starved/artifacts/report.html", 1)):
        page.goto((ws.path / path).as_uri())
        assert page.locator("script").count() == 0
        assert page.get_by_title(f"{HOSTILE} starved").count() == 1
        assert page.locator("[id^=power_w-] path").count() == curves
        assert "The GPU is often idle" in page.inner_text("body")
    assert f"</pre>{HOSTILE}" in page.text_content("pre")
    assert len(requests) == 2
    frame = mltrace.load_telemetry(ws.path / "outputs" / "fed")
    assert frame["memory_mib"].max() == 5229


def test_attention_is_compared_on_the_shapes_that_both_have(ws):
    small = ("tp=8", "grid.prefill_lengths=8", "grid.mixed.decode_batches=[]")
    done = ws.mltrace("attention", OFFLINE, *small, "-m", "grid.decode_batches=[1,4],[4,16]")
    assert "of 3 common shapes" in done.stdout
    (sweep,) = ws.runs(sweeps=True)
    _, arm = json.loads(sweep.artifacts.comparison.with_suffix(".json").read_text())["arms"]
    ratios = [change["after"] / change["before"] for change in arm["changes"]]
    assert ratios == sorted(ratios)
    assert arm["ratio"] ** 3 == pytest.approx(ratios[0] * ratios[1] * ratios[2])
    assert "Shape by shape" in sweep.artifacts.report.read_text()


def test_every_page_of_a_search_is_read(ws, store, monkeypatch):
    monkeypatch.setattr(search, "_PAGE", 3)
    for number in range(8):
        tags = {"mltrace.kind": "run", "mltrace.outcome": "ok"} if number else {}
        store.log_metric(store.create_run("0", 5, tags).info.run_id, "wall_s", number)
    assert sorted(mltrace.load_runs(uri=store.tracking_uri)["wall_s"]) == list(range(1, 8))
    assert len(mltrace.load_runs(filter="metrics.wall_s > 3", uri=store.tracking_uri)) == 4
    with pytest.raises(UsageError, match="cannot use the filter"):
        mltrace.load_runs(filter="wall_s >> 3", uri=store.tracking_uri)
    with pytest.raises(UsageError, match="has no run or sweep"):
        mltrace.load_runs("x' or name != '", uri=store.tracking_uri)


@pytest.mark.skipif(not SAVED_VIEWS, reason="this MLflow gets a plain link")
def test_hundreds_of_sweeps_leave_few_views_and_spare_the_users_own(store, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    store.set_experiment_tag("0", "mlflow.sharedViewState.mine", "{}")
    opened = Store(store.tracking_uri)
    comparison = {"metric": None, "arms": [], "differing_params": ["bs"], "columns": []}
    keys = [view.save(opened, "0", f"s{n:03}", comparison, n) for n in range(200)]
    views = {tag.rpartition(".")[2] for tag in store.get_experiment("0").tags}
    assert views == {"mine", *keys[-30:]}


def test_a_job_prints_the_json_that_compare_would(ws, command):
    ws.write("job.py", "print('[train] step=1 loss=2.5')")
    for settings in ((), ("-m", "env.A=1,2")):
        done = ws.mltrace("run", "--json", OFFLINE, *settings, "--", PYTHON, "job.py", "--json")
        assert json.loads(done.stdout) == json.loads(command("compare", "latest", "--json"))
        assert "loss=2.5" in done.stderr
    series = mltrace.load_series("latest~1")
    assert series[["key", "step", "value"]].values.tolist() == [["train/loss", 1, 2.5]]
    with pytest.raises(UsageError, match="Run it with profiler=timeline"):
        mltrace.load_modules("latest~1")


def test_a_finding_gives_programs_its_kind_and_figures(ws, command):
    shutil.copytree(FIXTURES / "h100_runs" / "starved", ws.path / "outputs" / "starved")
    ws.mltrace("outputs/starved", program=(PYTHON, "-m", "mltrace.finalize.steps"))
    (arm,) = json.loads(command("compare", "starved", "--json"))["arms"]
    figures = {finding["kind"]: finding["figures"] for finding in arm["findings"]}
    assert round(figures["starved"]["util_pct"]) == 29
    assert json.loads(command("show", "starved", "--json"))["figures"] == figures
