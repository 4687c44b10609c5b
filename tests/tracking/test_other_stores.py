"""Artifact stores, plugins and Databricks. Nothing here can reach beyond this machine."""

import os
import subprocess
import sys

import psutil
import pytest

from mltrace.errors import UsageError
from mltrace.record import tag_names
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor, whereabouts
from mltrace.upload.uploader import NORMAL_PRIORITY, Uploader
from tests.helpers import PYTHON, assert_landed, end_tree, stored_runs, wait_for
from tests.recorded import record_run

ARN = "arn:aws:sagemaker:us-east-1:123456789012:mlflow-tracking-server/team"


def test_without_boto3_the_runs_are_closed_and_the_package_is_named(
    ws, store, command, monkeypatch
):
    monkeypatch.setitem(sys.modules, "boto3", None)
    store.create_experiment("mltrace", "s3://bucket/runs")
    runs = [record_run(ws.path, name) for name in ("one", "two", "three")]
    said = command("sync", status=1)
    assert "the artifact store s3://bucket/runs" in said
    assert "pip install boto3" in said
    for run in runs:
        (stored,) = stored_runs(store, run)
        assert stored.info.status == "FINISHED"
        assert stored.data.metrics["train/loss"] == 0.01
        assert "pip install boto3" in stored.data.tags[tag_names.UPLOAD_INCOMPLETE]


def test_artifacts_follow_once_their_store_can_be_written(ws, store, command):
    obstacle = ws.write("artifacts", "A file, where a folder is needed.")
    store.create_experiment("mltrace", (obstacle / "runs").as_uri())
    run = record_run(ws.path, "one")
    assert f"the artifact store {obstacle.as_uri()}" in command("sync", status=1)
    assert stored_runs(store, run)[0].info.status == "FINISHED"
    obstacle.unlink()
    command("sync")
    assert tag_names.UPLOAD_INCOMPLETE not in assert_landed(store, run).data.tags


@pytest.mark.parametrize(
    ("uri", "advice"),
    [
        ("azureml://127.0.0.1/mlflow/v1.0", "pip install azureml-mlflow"),
        (ARN, "pip install sagemaker-mlflow"),
        ("unheard-of://127.0.0.1", "no plugin for the scheme 'unheard-of'"),
        ("mysql+pymysql://127.0.0.1/mlflow", "pip install pymysql"),
    ],
)
def test_a_missing_plugin_or_driver_is_named(ws, command, monkeypatch, uri, advice):
    from mlflow.tracking._tracking_service.utils import _tracking_store_registry

    # Where these are installed, they would try to connect.
    monkeypatch.setitem(sys.modules, "pymysql", None)
    for scheme in ("azureml", "arn"):
        monkeypatch.delitem(_tracking_store_registry._registry, scheme, raising=False)
    record_run(ws.path, "one")
    assert advice in command("sync", "--uri", uri, status=1)


@pytest.mark.parametrize("uri", ["mlruns", "file:///tmp/mlruns", "localhost:5000", "sqlite://a.db"])
def test_what_no_plugin_could_open_is_refused_at_once(uri):
    with pytest.raises(UsageError, match="is not a store"):
        address.configured(uri)


def test_a_secret_in_a_query_is_not_shown():
    assert (
        address.public("azureml://host/v1?auth-type=a&auth=key") == "azureml://host/v1?auth-type=a"
    )
    assert address.public("postgresql://me@host/db?password=pw") == "postgresql://me@host/db"


def test_a_uri_copied_from_a_message_gets_its_password_from_the_environment(monkeypatch):
    whole = "postgresql://me:pw@127.0.0.1/db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", whole)
    assert address.configured(address.public(whole)) == whole
    assert address.configured("postgresql://me@127.0.0.2/db") == "postgresql://me@127.0.0.2/db"


def test_a_job_lands_in_the_store_of_a_plugin(ws, store):
    ws.write("site/local-1.dist-info/METADATA", "Name: local\nVersion: 1\n")
    ws.write(
        "site/local-1.dist-info/entry_points.txt", "[mlflow.tracking_store]\narn = local:open_store"
    )
    ws.write(
        "site/local.py",
        f"""
        import numpy

        def open_store(store_uri, artifact_uri):
            from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
            return SqlAlchemyStore("{store.tracking_uri}", "{ws.path / "files"}")
        """,
    )
    ws.env["PYTHONPATH"] = str(ws.path / "site")
    shown = ws.mltrace("run", "tracking.uri=arn:local:team", "--", "true").stdout
    assert f"run {assert_landed(store, ws.run).info.run_id}" in shown
    assert "127.0.0.1" not in shown


def test_databricks_gets_an_absolute_experiment_path_and_its_own_links(
    ws, proxy, remote, command, monkeypatch
):
    def workspace(request):
        if request.path != "/api/2.0/preview/scim/v2/Me":
            return None
        return {"userName": "me@example.com"}

    proxy.fault = workspace
    monkeypatch.setenv("DATABRICKS_HOST", proxy.uri)
    monkeypatch.setenv("DATABRICKS_TOKEN", "made-up")
    # The SDK would look for other ways to log in.
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
    paths = {"plain": "/Users/me@example.com/plain", "/Shared/team": "/Shared/team"}
    for number, (name, path) in enumerate(paths.items()):
        experiment = remote.create_experiment(path, (ws.path / "files").as_uri())
        run = record_run(ws.path, f"run{number}", experiment=name)
        command("sync", "--uri", "databricks")
        (stored,) = remote.search_runs([experiment])
        link = whereabouts(Cursor.load(run, "databricks"), None).splitlines()[-1]
        assert link == f"{proxy.uri}/ml/experiments/{experiment}/runs/{stored.info.run_id}"


def test_a_replaced_database_names_the_step_that_works(ws, store, empty_database, command):
    run = record_run(ws.path, "one")
    Cursor(store.tracking_uri, "1", "0" * 32, described=True).save(run)
    said = command("sync", status=1)
    assert "no longer has the run" in said
    assert said.rstrip().endswith("Run `mltrace sync --again`.")
    command("sync", "--again")
    assert_landed(store, run)


@pytest.mark.e2e
def test_an_upload_that_is_starved_after_the_job_gets_the_normal_priority(ws, store):
    run, uploader = record_run(ws.path, "one"), Uploader()
    uploader.add(run, store.tracking_uri)
    uploader.start()
    starved = psutil.Process(wait_for(lambda: uploader._process, "its start").pid)
    core = [min(os.sched_getaffinity(0))]
    rival = subprocess.Popen([PYTHON, "-c", "while True: pass"], start_new_session=True)
    command_lines = []

    def watch():
        if uploader._process.pid != starved.pid and not command_lines:
            command_lines.append(uploader._process.args)
            end_tree(rival)
        return False

    try:
        psutil.Process(rival.pid).cpu_affinity(core)
        starved.cpu_affinity(core)
        uploader.finish(20, watch)
    finally:
        end_tree(rival)
    assert [words[-1] for words in command_lines] == [NORMAL_PRIORITY]
    assert_landed(store, run)
