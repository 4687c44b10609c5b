"""mltrace's settings for MLflow apply to its own clients, and never reach a job or a notebook."""

import json
import logging
import os

import pytest

from mltrace.tracking.store import Store, client_environment
from tests.helpers import PYTHON, assert_landed, commit_all
from tests.recorded import record_run

# Notes in imports.txt whether usage reports are switched off whenever a process imports MLflow.
WATCH_IMPORTS = """
    import os, sys

    def note(event, arguments):
        if event == "import" and arguments[0] == "mlflow.telemetry":
            with open(os.path.join(os.path.dirname(__file__), "imports.txt"), "a") as file:
                print(os.environ.get("MLFLOW_DISABLE_TELEMETRY"), file=file)

    sys.addaudithook(note)
"""


@pytest.fixture
def settings_at_import(ws):
    """Give the workspace a user's environment. Returns a function that reads imports.txt."""
    ws.env = {name: value for name, value in ws.env.items() if not name.startswith("MLFLOW_")}
    # MLflow obeys this too, so that it sends no report even if a test here fails.
    ws.env["DO_NOT_TRACK"] = "true"
    site = ws.write("site/sitecustomize.py", WATCH_IMPORTS).parent
    ws.env["PYTHONPATH"] = str(site)
    return lambda: (site / "imports.txt").read_text().split()


def test_a_store_changes_no_setting_of_its_process(store):
    import mlflow

    def settings():
        return dict(os.environ), logging.root.manager.disable, mlflow.get_tracking_uri()

    before = settings()
    with Store(store.tracking_uri).session():
        # Plugins such as SageMaker's read the global URI.
        assert mlflow.get_tracking_uri() == store.tracking_uri
        assert dict(os.environ) == before[0]
    assert settings() == before


def test_the_users_settings_win_except_for_asynchronous_logging(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "99")
    monkeypatch.setenv("MLFLOW_ENABLE_ASYNC_LOGGING", "true")
    before = dict(os.environ)
    with client_environment():
        assert os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] == "99"
        assert os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] == "0"
        assert os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] == "false"
    assert dict(os.environ) == before


def test_a_notebook_keeps_its_environment_and_its_tracking_uri(ws, store, settings_at_import):
    record_run(ws.path, "one")
    ws.mltrace("sync")
    notebook = """
        import logging, os, sys
        from mltrace import load_runs, load_telemetry

        def load():
            before = dict(os.environ), logging.root.manager.disable
            assert load_runs(uri=sys.argv[1])["id"].tolist() == ["one"]
            assert len(load_telemetry("one", uri=sys.argv[1])) == 10
            assert (dict(os.environ), logging.root.manager.disable) == before

        os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///from-the-environment.db"
        load()
        import mlflow

        assert mlflow.get_tracking_uri() == "sqlite:///from-the-environment.db"
        mlflow.set_tracking_uri("sqlite:///from-a-call.db")
        load()
        assert mlflow.get_tracking_uri() == "sqlite:///from-a-call.db"
    """
    ws.mltrace(store.tracking_uri, program=(PYTHON, ws.write("notebook.py", notebook)))
    assert settings_at_import() == ["true", "true"]


def test_a_job_gets_none_of_the_settings_even_when_it_is_reproduced_from_a_store(
    ws, store, settings_at_import
):
    job = "import json, os; print(json.dumps([name for name in os.environ if 'MLFLOW' in name]))"
    ws.write("code/job.py", job)
    commit_all(ws.path / "code")
    ws.mltrace("run", "cwd=code", "--", PYTHON, "job.py")
    ws.mltrace("reproduce", assert_landed(store, ws.run).info.run_id)
    assert [json.loads(run.log.read_text()) for run in ws.runs()] == [[], []]
    assert set(settings_at_import()) == {"true"}
