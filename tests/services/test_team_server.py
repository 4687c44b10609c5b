"""`mlflow server` with PostgreSQL, proxied artifacts and basic authentication."""

import json

from mlflow import MlflowClient
from mlflow.server.auth.client import AuthServiceClient

from tests.helpers import ROOT, Workspace, assert_landed, commit_all, git, journal_points

PASSWORD = "the-Users-0wn-password"


def test_sweep_then_compare_and_reproduce_from_an_empty_folder(
    ws, team_server, tmp_path_factory, monkeypatch
):
    for name, value in team_server.items():
        monkeypatch.setenv(name, value)
    uri = team_server["MLFLOW_TRACKING_URI"]
    AuthServiceClient(uri).create_user("engineer", PASSWORD)
    own = {"MLFLOW_TRACKING_USERNAME": "engineer", "MLFLOW_TRACKING_PASSWORD": PASSWORD}
    ws.env |= team_server | own
    elsewhere = Workspace(tmp_path_factory.mktemp("elsewhere"))
    elsewhere.env |= own

    script = ws.write("train.py", (ROOT / "mltrace" / "workloads" / "train_lm.py").read_text())
    commit_all(ws.path)
    origin = tmp_path_factory.mktemp("origin")
    git(ws.path, "clone", "-q", "--bare", ".", origin)
    git(ws.path, "remote", "add", "origin", origin)
    script.write_text("import sys; sys.argv += ['--seed', '7']\n" + script.read_text())
    ws.mltrace("train", "script=train.py", "steps=20", "log_steps=5", "-m", "bs=4,8")
    (sweep,) = ws.runs(sweeps=True)
    client = MlflowClient(uri)
    for run in (sweep, *ws.runs()):
        assert assert_landed(client, run).info.artifact_uri.startswith("mlflow-artifacts:")
        files = run.artifacts.files().values()
        assert not any(PASSWORD.encode() in path.read_bytes() for path in files)
    sweep_id, last = sweep.header.id, ws.runs()[1]
    last_id, losses = last.header.id, journal_points(last)["train/loss"]
    kept = json.loads(sweep.artifacts.comparison.with_suffix(".json").read_text())
    ws.path.rename(ws.path.with_name("gone"))

    assert json.loads(elsewhere.mltrace("compare", sweep_id, "--json").stdout) == kept
    assert "intact" in elsewhere.mltrace("verify", last_id).stdout
    assert "identical at all 4 steps" in elsewhere.mltrace("reproduce", last_id, "--strict").stdout
    assert journal_points(elsewhere.run)["train/loss"] == losses
    assert assert_landed(client, elsewhere.run).data.tags["mltrace.reproduces"] == last_id

    elsewhere.env["MLFLOW_TRACKING_PASSWORD"] = "wrong"
    assert "refused the credentials" in elsewhere.mltrace("compare", sweep_id, status=2).stderr
