"""The run directories and MLflow runs that release 1 wrote must still work."""

import json
import shutil

import pytest

import mltrace
from tests.compatibility import archive, tour
from tests.compatibility.tour import call, read_json, run_folders, stored_run
from tests.helpers import OFFLINE


@pytest.fixture
def released(ws, monkeypatch):
    """The release's run directories, each by its name, in a workspace that has their store."""
    tour.make_project(ws)
    archive.unpack(ws.path)
    # This changes nothing unless the installed MLflow is newer than the one that wrote the store.
    call(ws.path, "upgrade")
    monkeypatch.chdir(ws.path)
    headers = {folder: read_json(folder / "mltrace.json") for folder in run_folders(ws.path)}
    return {header["name"]: folder for folder, header in headers.items() if not is_sweep(folder)}


@pytest.fixture(params=["directories", "store"])
def name_of(request, ws, released, tmp_path_factory):
    """Hide either the store or the run directories. Returns how to name a run or a sweep."""
    hidden = tmp_path_factory.mktemp("hidden")
    if request.param == "store":
        shutil.move(ws.path / "outputs", hidden)
        return lambda folder: folder.name
    shutil.move(ws.path / "mlflow.db", hidden)
    shutil.move(ws.path / "mlruns", hidden)
    return str


def is_sweep(folder):
    return read_json(folder / "mltrace.json")["kind"] == "sweep"


def stored_values(client, folder):
    stored = stored_run(client, folder)
    return stored.info.status, stored.data.params, stored.data.metrics


def tags_of_new_run(ws, earlier_folders):
    (added,) = set(run_folders(ws.path)) - earlier_folders
    call(ws.path, "sync", added)
    return stored_run(ws.client(), added).data.tags


def test_compare_reads_a_sweep(ws, released, name_of):
    sweep = name_of(released["shell vars.bs=16"].with_suffix(""))
    gate = ("--metric", "samples_per_step", "--better", "lower", "--max-regression")
    compared = json.loads(call(ws.path, "compare", sweep, "--json", *gate, "200%").stdout)
    arms = [(arm["outcome"], arm["metrics"]["samples_per_step"]) for arm in compared["arms"]]
    assert arms == [("ok", 16), ("ok", 32)]
    assert compared["arms"][1]["ratio"] == 2
    call(ws.path, "compare", sweep, *gate, "5%", status=1)


def test_compare_reads_every_kind_of_run(ws, released, name_of):
    for name, folder in released.items():
        (arm,) = json.loads(call(ws.path, "compare", name_of(folder), "--json").stdout)["arms"]
        assert (arm["name"], arm["outcome"], arm["ids"]) == (name, "ok", [folder.name])


def test_the_frames_hold_every_run(released, name_of):
    runs = mltrace.load_runs(*map(name_of, released.values())).set_index("name")
    assert dict(runs["id"]) == {name: folder.name for name, folder in released.items()}
    assert runs.loc["server", "kernel/duration_ns"] == 66_728_448
    assert runs.loc["shell vars.bs=32", "params.vars.bs"] == "32"
    telemetry = mltrace.load_telemetry(name_of(released["server"]))
    assert set(telemetry["device"]) == {"gpu0", "host"}
    assert telemetry["memory_mib"].max() == runs.loc["server", "gpu/peak_memory_mib"]


def test_a_filter_finds_a_run_in_the_store(released):
    found = mltrace.load_runs(filter="tags.`mltrace.kind` = 'attention'")
    assert list(found["id"]) == [released["attention"].name]


def test_verify_accepts_every_run(ws, released, name_of):
    for folder in released.values():
        assert "intact" in call(ws.path, "verify", name_of(folder)).stdout


def test_verify_finds_a_changed_artifact(ws, released):
    (released["server"] / "artifacts" / "server.log").write_text("Something else.")
    assert "server.log" in call(ws.path, "verify", released["server"], status=1).stdout


def test_sync_knows_what_the_release_has_uploaded(ws, released):
    def stored():
        return [stored_values(ws.client(), folder) for folder in run_folders(ws.path)]

    before = stored()
    assert "uploaded to" not in call(ws.path, "sync").stdout
    assert "uploaded to" in call(ws.path, "sync", "--again").stdout
    assert stored() == before


def test_sync_fills_a_new_store_and_closes_an_open_run(ws, released, empty_database):
    from mlflow import MlflowClient

    unfinished = released["shell vars.bs=16"]
    (unfinished / "result.json").unlink()
    uri = f"sqlite:///{shutil.copy(empty_database, ws.path / 'new.db')}"
    call(ws.path, "sync", "--dead", "--uri", uri)
    for folder in run_folders(ws.path):
        status, params, metrics = stored_values(MlflowClient(uri), folder)
        old_status, old_params, old_metrics = stored_values(ws.client(), folder)
        assert (status, params) == (old_status, old_params)
        if folder == unfinished:
            assert (metrics["steps"], metrics["train/loss"]) == (8, 0.2)
        else:
            assert metrics == old_metrics


def test_reproduce_plans_every_kind_of_run(ws, released, name_of):
    commands = {"trainer": "--batch_size 8", "server": "server.py", "attention": "attention.py"}
    commands["shell vars.bs=16"] = "sh job.sh"
    for name, command in commands.items():
        asked = ("reproduce", name_of(released[name]), "--dry-run", "gpus=0")
        assert command in call(ws.path, *asked).stdout


def test_reproduce_runs_the_recorded_code(ws, released):
    original, before = released["shell vars.bs=16"], set(run_folders(ws.path))
    ws.write("job.sh", "exit 1")
    assert "identical at all 8 steps" in ws.mltrace("reproduce", original, OFFLINE).stdout
    assert tags_of_new_run(ws, before)["mltrace.reproduces"] == original.name
    # The replayed GPU is not visible in this process, and that is drift.
    assert "GPU" in call(ws.path, "reproduce", original, "--strict", "gpus=0", status=1).stdout


def test_resume_runs_only_the_point_that_lacks_a_result(ws, released):
    failed = released["shell vars.bs=32"]
    result = read_json(failed / "result.json") | {"outcome": "failed"}
    (failed / "result.json").write_text(json.dumps(result))
    before = set(run_folders(ws.path))
    tour.run_job(ws, "run", "resume=true", OFFLINE)
    tags = tags_of_new_run(ws, before)
    assert (tags["mltrace.sweep"], tags["mltrace.replaces"]) == (failed.stem, failed.name)


def test_resume_recognises_a_finished_training_sweep(ws, released):
    before = run_folders(ws.path)
    done = tour.run_job(ws, "train", "resume=true", OFFLINE)
    assert released["trainer"].stem in done.stderr
    assert run_folders(ws.path) == before
