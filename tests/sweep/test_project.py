"""`mlflow run`, with the local environment manager."""

import shutil
import sysconfig
from pathlib import Path

import pytest

from mltrace.sweep.mlflow_project import Project
from tests import preloaded
from tests.helpers import PYTHON, assert_landed, free_port, git, listening, wait_for


@pytest.fixture
def mlflow_run(ws, store):
    ws.env["PATH"] = f"{sysconfig.get_path('scripts')}:{ws.env['PATH']}"
    # Relative, so that in the project's folder it names another file.
    ws.env["MLFLOW_TRACKING_URI"] = "sqlite:///mlflow.db"

    def run(uri, entry, *params, flags=(), status=0):
        words = ["run", uri, "-e", entry, "--env-manager", "local", *flags]
        words += [word for param in params for word in ("-P", param)]
        return ws.mltrace(*words, program=preloaded.command("mlflow"), status=status)

    return run


def test_a_secret_among_the_params_draws_a_warning(monkeypatch, capfd):
    monkeypatch.setenv("MLFLOW_RUN_ID", "a" * 32)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    for word, is_secret in (
        ("--overrides=bs=4", False),
        ("--overrides=env.HF_TOKEN=hush0hush", True),
    ):
        monkeypatch.setattr("sys.argv", ["mltrace", "run", word])
        Project.find()
        assert ("has logged a secret" in capfd.readouterr().err) == is_secret


def test_a_sweep_takes_mlflows_run_as_its_own(ws, store, source, mlflow_run):
    params = ("overrides=-m bs=4,8 name='a b' steps=99", "steps=10", "lr=1e-3")
    mlflow_run(source, "train", *params, flags=["--experiment-name", "team"])
    assert not (source / "mlflow.db").exists()
    assert store.get_experiment_by_name("mltrace") is None
    runs = store.search_runs([store.get_experiment_by_name("team").experiment_id])
    by_name = {run.info.run_name: run for run in runs}
    (sweep,) = ws.runs(sweeps=True)
    assert len(runs) == 3
    assert by_name.keys() == {sweep.header.name, "a b bs=4", "a b bs=8"}
    own = by_name[sweep.header.name]
    assert (own.data.tags["mlflow.project.entryPoint"], own.info.status) == ("train", "FINISHED")
    assert (own.data.params["lr"], own.data.params["log_steps"]) == ("1e-3", "10")
    assert "report.html" in [entry.path for entry in store.list_artifacts(own.info.run_id)]
    assert by_name["a b bs=8"].data.metrics["steps"] == 10
    assert not any(run.rejected.exists() for run in [sweep, *ws.runs()])


def test_a_job_from_a_git_url_and_its_reproduction(ws, store, source, mlflow_run):
    git(ws.path, "clone", "-q", "--bare", source, "project.git")
    port = free_port()
    serve = ("--export-all", f"--base-path={ws.path}", "--listen=127.0.0.1", f"--port={port}")
    ws.start(*serve, program=("git", "daemon"))
    wait_for(lambda: listening(port), "git's daemon")
    commit = git(source, "rev-parse", "HEAD")
    command = "command=sh -c 'echo ${MLFLOW_RUN_ID:-unset} $A; ls MLproject'"
    flags = ["--version", commit, "--run-name", "mine"]
    mlflow_run(f"git://127.0.0.1:{port}/project.git", "run", command, "env.A=x", flags=flags)
    (first,) = store.search_runs(["0"])
    assert (first.info.run_name, first.data.tags["mltrace.outcome"]) == ("mine", "ok")
    assert ws.run.log.read_text() == "unset x\nMLproject\n"

    shutil.rmtree(ws.path / "outputs")
    mlflow_run(source, "reproduce", f"run={first.info.run_id}", "env.A=y")
    second, _ = store.search_runs(["0"])
    assert second.data.tags["mltrace.reproduces"] == first.data.tags["mltrace.id"]
    assert second.data.tags["mlflow.source.git.commit"] == commit
    assert ws.run.log.read_text() == "unset y\nMLproject\n"


def test_a_run_that_is_no_projects_is_left_alone(ws, store):
    theirs = store.create_run(store.create_experiment("mltrace")).info
    ws.env |= {"MLFLOW_RUN_ID": theirs.run_id, "MLFLOW_EXPERIMENT_ID": theirs.experiment_id}
    ws.env["MLFLOW_TRACKING_URI"] = store.tracking_uri
    ws.mltrace("run", "--", "true")
    assert assert_landed(store, ws.run).info.run_id != theirs.run_id
    assert store.get_run(theirs.run_id).info.status == "RUNNING"


def test_dry_runs_and_resumed_sweeps_leave_no_empty_run(ws, store, source, mlflow_run):
    ws.write("broken", "")
    sweep = (f"command=sh -c 'test $A = a -o ! -e {ws.path}/broken'", "overrides=-m env.A=a,b")
    mlflow_run(source, "run", *sweep, status=1)
    (own,) = ws.runs(sweeps=True)

    before = {path: path.read_bytes() for path in own.path.parent.rglob("*.json*")}
    shown = mlflow_run(source, "run", *sweep, "resume=true", "dry_run=true")
    assert [line for line in shown.stdout.splitlines() if line[:1] == "#"] == ["# env.A=b"]
    assert "1 of its points can be skipped" in shown.stderr
    assert {path: path.read_bytes() for path in own.path.parent.rglob("*.json*")} == before

    (ws.path / "broken").unlink()
    mlflow_run(source, "run", *sweep, "resume=true")
    resumed, dry = [run for run in store.search_runs(["0"]) if "mltrace.id" not in run.data.tags]
    assert resumed.info.run_name == f"resume of sweep {own.header.id}"
    assert resumed.data.tags["mltrace.resumes"] == own.header.id
    assert "report.html" in [entry.path for entry in store.list_artifacts(resumed.info.run_id)]
    assert (dry.info.run_name, dry.info.status) == ("dry run", "FINISHED")
    commands = store.download_artifacts(dry.info.run_id, "dry_run.txt", str(ws.path))
    assert Path(commands).read_text() == shown.stdout


def test_a_projects_run_stays_for_the_script_that_called_mltrace(ws, store):
    theirs = store.create_run("0", tags={"mlflow.source.type": "PROJECT"}).info
    ws.env |= {"MLFLOW_RUN_ID": theirs.run_id, "MLFLOW_EXPERIMENT_ID": "0"}
    ws.env["MLFLOW_TRACKING_URI"] = store.tracking_uri
    ws.mltrace(f"{PYTHON} -m mltrace run dry_run=true -- true; true", program=("sh", "-c"))
    assert "mltrace.dry_run" not in store.get_run(theirs.run_id).data.tags
