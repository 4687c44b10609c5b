import logging
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from playwright.sync_api import sync_playwright

from mltrace.cli import main
from tests.helpers import (
    PYTHON,
    ROOT,
    Workspace,
    commit_all,
    end_tree,
    free_port,
    listening,
    wait_for,
)
from tests.standins.proxy import Proxy

for name in [name for name in os.environ if name.startswith(("MLFLOW_", "MLTRACE_RUN", "SLURM"))]:
    del os.environ[name]
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    GLOO_SOCKET_IFNAME="lo",
    # The same tests pass on a machine with GPUs.
    CUDA_VISIBLE_DEVICES="",
)


@pytest.fixture
def ws(tmp_path):
    workspace = Workspace(tmp_path)
    yield workspace
    for process in workspace.started:
        end_tree(process)


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs mltrace in this process, and without plots: both spare seconds. Returns its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mltrace.report.plots.draw", lambda _: {})
    monkeypatch.setattr("mltrace.report.attention.figures", lambda _: {})

    def run(*args, status=0):
        # Opening a store sets MLflow's variables, and silences logging.
        with mock.patch.dict(os.environ):
            code = main(list(map(str, args)))
        logging.disable(logging.NOTSET)
        printed = "".join(capfd.readouterr())
        assert code == status, printed
        return printed

    return run


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("database")
    code = "import mlflow; mlflow.MlflowClient('sqlite:///mlflow.db').search_experiments()"
    subprocess.run([PYTHON, "-c", code], cwd=folder, check=True, capture_output=True)
    return folder / "mlflow.db"


@pytest.fixture
def store(ws, empty_database):
    """A client of the workspace's mlflow.db, which is spared its migrations."""
    shutil.copy(empty_database, ws.path)
    return ws.client()


@pytest.fixture(scope="session")
def server(tmp_path_factory, empty_database):
    """The port of a real `mlflow server`, with proxied artifacts."""
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    shutil.copy(empty_database, folder)
    command = [PYTHON, "-m", "mlflow", "server", "--backend-store-uri", "sqlite:///mlflow.db"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        wait_for(lambda: listening(port), "the MLflow server")
        yield port
    finally:
        end_tree(process)


@pytest.fixture
def remote(server):
    from mlflow import MlflowClient

    return MlflowClient(f"http://127.0.0.1:{server}")


@pytest.fixture
def proxy(ws, server):
    """The workspace's store, as MLFLOW_TRACKING_URI: the server behind a proxy that can fail."""
    front = Proxy(server)
    ws.env["MLFLOW_TRACKING_URI"] = front.uri
    yield front
    front.down()


@pytest.fixture
def page():
    """A page of headless Chromium, which can reach only this machine."""
    if not (chromium := shutil.which("chromium")):
        assert not os.environ.get("CI")
        pytest.skip("this needs chromium on PATH")
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[loopback_only])
        opened = browser.new_page(viewport={"width": 2200, "height": 1000})
        opened.set_default_timeout(120_000)
        yield opened


@pytest.fixture
def public_samples():
    if not os.environ.get("MLTRACE_SAMPLES"):
        pytest.skip("MLTRACE_SAMPLES is not set")
    return Path(os.environ["MLTRACE_SAMPLES"])


@pytest.fixture
def source(tmp_path_factory):
    """A git repository of the project as it stands."""
    copy = tmp_path_factory.mktemp("source")
    for name in ("mltrace", "conf", "entrypoints"):
        shutil.copytree(ROOT / name, copy / name)
    for name in (".gitignore", "pyproject.toml", "README.md", "MLproject", "python_env.yaml"):
        shutil.copy(ROOT / name, copy)
    commit_all(copy)
    return copy
