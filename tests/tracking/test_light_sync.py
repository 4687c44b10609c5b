"""The sync process leaves large libraries to the preview process, and to MLflow's plugins."""

import io
import json
import os
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from mltrace.record.journal import Started, append_events
from mltrace.record.secrets.redact import Redactor
from mltrace.tracking.store import Store
from mltrace.tracking.sync import Shipment
from mltrace.upload.previews import Preview
from mltrace.upload.uploader import Uploader
from tests.helpers import assert_landed, stored_runs, wait_for
from tests.recorded import STARTED, record_run

# Makes MLflow need pandas on import, as a future version might.
NEEDS_PANDAS = """
    import sys

    def require(event, arguments):
        if event == "import" and arguments[0] == "mlflow.tracking":
            import pandas

    sys.addaudithook(require)
"""


def running_run(ws):
    run = record_run(ws.path, "one", final=False)
    run.journal.unlink()
    append_events(run.journal, [Started(STARTED)])
    return run


@pytest.mark.e2e
def test_a_running_job_is_uploaded_without_the_large_libraries(ws, store):
    run, uploader = running_run(ws), Uploader()
    uploader.add(run, store.tracking_uri)
    uploader.start()

    def has_preview():
        runs = stored_runs(store, run)
        names = {entry.path for one in runs for entry in store.list_artifacts(one.info.run_id)}
        return names >= {"job.log", "summary.json", "telemetry.parquet"}

    try:
        wait_for(has_preview, "the preview in MLflow")
        process = psutil.Process(uploader._process.pid)
        files = " ".join(region.path for region in process.memory_maps())
    finally:
        uploader.finish(20, lambda: True)
    assert "/pydantic_core/" in files
    assert not [name for name in ("numpy", "pandas", "pyarrow", "scipy") if f"/{name}/" in files]


@pytest.mark.e2e
def test_an_mlflow_that_needs_pandas_still_gets_the_run(ws, store, monkeypatch):
    site = ws.write("site/sitecustomize.py", NEEDS_PANDAS).parent
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    run, uploader = record_run(ws.path, "one"), Uploader()
    uploader.add(run, store.tracking_uri)
    uploader.finish(20, lambda: False)
    assert_landed(store, run)


def test_the_hdfs_store_gets_arrow_when_it_needs_it(ws, store, monkeypatch):
    # This is how the light import leaves the module.
    monkeypatch.delattr("mlflow.store.artifact.hdfs_artifact_repo.HadoopFileSystem")
    written = []
    cluster = SimpleNamespace(open_output_stream=lambda path: written.append(path) or io.BytesIO())
    monkeypatch.setattr("pyarrow.fs.HadoopFileSystem", lambda **_: cluster)
    store.create_experiment("mltrace", "hdfs://127.0.0.1/runs")
    run = record_run(ws.path, "one")
    shipment = Shipment(run, Store(store.tracking_uri), lambda: None)
    shipment.ship()
    assert shipment.cursor.done
    assert [path.partition("/artifacts/")[2] for path in written] == list(run.artifacts.files())


def test_the_previewed_log_has_only_whole_masked_lines(ws, monkeypatch):
    run = running_run(ws)
    monkeypatch.setattr(run, "redactor", lambda: Redactor(["correct-horse"]))
    run.log.write_text("old\n" * 300_000 + "key correct-horse\nkey correct-ho")
    Preview(run).refresh(may_start_process=False)
    lines = run.preview.log("run").read_text().splitlines()
    assert lines[0] == "[earlier output follows when the job ends]"
    assert set(lines[1:-1]) == {"old"}
    assert lines[-1].startswith("key") and "correct" not in lines[-1]


@pytest.mark.e2e
def test_a_summary_is_written_when_it_is_due_and_never_after_its_removal(ws):
    run = running_run(ws)
    preview = Preview(run)
    header = run.header
    for age_s, is_due in ((1, False), (10, True), (20, False), (40, True)):
        run.header = replace(header, created=time.time() - age_s)
        preview.refresh(may_start_process=True)
        assert preview.is_writing() == is_due
        if age_s == 10:
            wait_for(lambda: not preview.is_writing(), "the summary")
            metrics = json.loads(run.preview.summary.read_text())["metrics"]
            assert metrics["step_time_s"] == pytest.approx(0.1, rel=1e-3)
    preview.remove()
    assert not preview.is_writing()
    assert not run.preview.root.exists()
