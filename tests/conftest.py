"""Fixtures for all tests, and the option `--fast`."""

import compileall
import gc
import logging
import os
import re
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest
from filelock import FileLock

from mltrace.cli import main
from tests import preloaded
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

NOT_INHERITED = ("MLFLOW_", "MLTRACE_RUN", "SLURM", "PYTHONPATH")
for name in [name for name in os.environ if name.startswith(NOT_INHERITED)]:
    del os.environ[name]
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    GLOO_SOCKET_IFNAME="lo",
    # Idle threads of torch and NumPy spin, which takes the cores that the other test workers need.
    OMP_NUM_THREADS="1",
    OMP_WAIT_POLICY="PASSIVE",
    # The same tests pass on a machine with GPUs.
    CUDA_VISIBLE_DEVICES="",
)

# These fixtures start a server or a browser, or prepare an installation.
END_TO_END_FIXTURES = {"server", "page", "source", "cluster", "postgresql"}
LONGEST_TESTS = (
    "tests/tune/test_jobs.py",
    "tests/sweep/test_train.py",
    "tests/inside/test_in_torch.py",
    "tests/load/test_driver.py",
    "tests/test_packaging.py",
)
STARTS_MLTRACE = re.compile(r"(-m|from|import) mltrace\b|tests\.preloaded")


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="skip the end-to-end tests")


def pytest_configure(config):
    gc.set_threshold(50_000)
    if not hasattr(config, "workerinput"):
        preloaded.install_start_up()
        # A shell starts a background job with SIGINT ignored, which mltrace would inherit.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # Where Python keeps no bytecode, every process that a test starts would compile mltrace.
        compileall.compile_dir(ROOT / "mltrace", quiet=1)


def pytest_collection_modifyitems(items):
    """Run the longest tests first, so that no worker is left alone with one of them at the end."""
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST_TESTS))


def pytest_collection_finish():
    """With torch and MLflow loaded, searching all objects for garbage takes much of the time."""
    gc.freeze()


def skip_end_to_end(*_args, **_options):
    pytest.skip("--fast skips the end-to-end tests")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_marked = item.get_closest_marker("e2e") is not None
    has_fixture = not END_TO_END_FIXTURES.isdisjoint(item.fixturenames)
    if item.config.getoption("fast") and (is_marked or has_fixture):
        skip_end_to_end()


@pytest.fixture(autouse=True)
def skip_when_mltrace_starts(request, monkeypatch):
    """With `--fast`, skip a test at the moment when it would start mltrace as a process.

    So a new end-to-end test stays out of `make test-fast` by itself. It needs the mark `e2e` only
    if it starts mltrace from another thread, where it cannot be skipped, or after slow preparation.
    """
    if not request.config.getoption("fast"):
        return
    start_process = subprocess.Popen.__init__

    def start_unless_mltrace(process, args, *other_args, **options):
        if STARTS_MLTRACE.search(args if isinstance(args, str) else " ".join(map(str, args))):
            skip_end_to_end()
        start_process(process, args, *other_args, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", start_unless_mltrace)
    monkeypatch.setattr(Workspace, "start", skip_end_to_end)


@pytest.fixture
def ws(tmp_path):
    workspace = Workspace(tmp_path)
    yield workspace
    for process in workspace.started:
        end_tree(process)


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """A function that runs mltrace and returns its output. It is quick: no process, no plots."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mltrace.report.plots.draw", lambda _: {})
    monkeypatch.setattr("mltrace.features.attention.charts.figures", lambda *_: {})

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
def empty_database(tmp_path_factory, pytestconfig):
    """A new MLflow database. Its migrations take seconds, so pytest's cache keeps the result."""
    folder = tmp_path_factory.mktemp("database")
    path = folder / "mlflow.db"
    cache = pytestconfig.cache.mkdir("mlflow")
    template = cache / f"mlflow-{version('mlflow')}-sqlalchemy-{version('sqlalchemy')}.db"
    with FileLock(cache / "lock"):
        if not template.exists():
            code = "import mlflow; mlflow.MlflowClient('sqlite:///mlflow.db').search_experiments()"
            subprocess.run([PYTHON, "-c", code], cwd=folder, check=True, capture_output=True)
            Path(shutil.copy(path, cache / "incomplete.db")).replace(template)
    shutil.copy(template, path)
    # The template's default experiment still points to the folder in which it was created.
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE experiments SET artifact_location = ?", [f"{folder}/mlruns/0"])
    return path


@pytest.fixture
def store(ws, empty_database):
    """A client of the workspace's mlflow.db, which is copied from the template."""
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
    from playwright.sync_api import sync_playwright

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
