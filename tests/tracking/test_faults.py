"""A real MLflow server behind a proxy that fails."""

import base64
import json
import time
import uuid
from collections import Counter

import pytest

from tests.helpers import OFFLINE, PYTHON, assert_landed, journal_points, stored_runs, wait_for

JOB = """
    import os, time
    print("[train] step=1 loss=nan")
    while not os.path.exists("go"): time.sleep(0.05)
    for step in range(2, 801): print(f"[train] step={step} loss={1 / step} lr=0.1")
    exit(5)
"""


def start(ws, *settings, go=True):
    ws.write("job.py", JOB)
    if go:
        ws.write("go", "")
    return ws.fork("run", *settings, "--", PYTHON, "job.py")


def recovers(ws, proxy, remote):
    proxy.fault = lambda request: None
    assert "uploaded" in ws.mltrace("sync").stdout
    assert_landed(remote, ws.run)
    assert len(journal_points(ws.run)["train/loss"]) == 800


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("down", "cannot be reached"),
        ("hang", "did not answer"),
        (429, "HTTP 429"),
        (503, "HTTP 503"),
    ],
)
def test_a_server_that_is_out_from_the_start(ws, proxy, remote, fault, message):
    if fault == "down":
        proxy.down()
    proxy.fault = lambda request: fault
    process = start(ws, "tracking.wait_s=3", go=False)
    if fault == "hang":
        wait_for(lambda: proxy.requests, "a request")
    else:
        assert any(message.encode() in line for line in iter(process.stderr.readline, b""))
    ws.write("go", "")
    last = ws.finish(process, status=5).stderr.splitlines()[-1]
    assert message in last
    assert last.endswith("run `mltrace sync`.")
    if fault == "down":
        assert message in ws.mltrace("sync", status=1).stderr
        proxy.up()
    recovers(ws, proxy, remote)


def test_a_server_that_dies_midway(ws, proxy, remote):
    ws.write("job.py", JOB)
    # New interpreters, so that the light import of MLflow meets a server.
    ws.forks_helpers = False
    process = ws.start("run", "tracking.wait_s=2", "--", PYTHON, "job.py")
    ws.await_log("loss")
    wait_for(
        lambda: any("train/loss" in r.data.metrics for r in stored_runs(remote, ws.run)), "a loss"
    )
    proxy.down()
    ws.write("go", "")
    assert "mltrace sync" in ws.finish(process, status=5).stderr
    proxy.up()
    recovers(ws, proxy, remote)


def test_every_reply_is_dropped_once_after_the_server_has_stored_the_request(ws, proxy, remote):
    seen = Counter()

    def drop_first(request):
        seen[key := (request.path, request.body)] += 1
        reads = request.command == "GET" or "search" in request.path
        return "drop" if seen[key] == 1 and not reads else None

    proxy.fault = drop_first
    done = ws.finish(start(ws, f"tracking.experiment={uuid.uuid4()}"), status=5)
    assert "mltrace sync" not in done.stderr, done.stderr
    assert_landed(remote, ws.run)
    assert sum("runs/create" in path for path in proxy.requests) == 1


def test_a_creation_that_the_server_carries_out_late_leaves_no_twin(ws, proxy, remote):
    ws.finish(start(ws, OFFLINE), status=5)
    proxy.fault = lambda request: 504 if "runs/create" in request.path else None
    ws.mltrace("sync", status=1)

    def late(request):
        if "runs/create" in request.path:
            asked = json.loads(request.body)
            remote.create_run(asked["experiment_id"], tags={"mltrace.id": ws.run.header.id})

    proxy.fault = late
    ws.mltrace("sync")
    assert assert_landed(remote, ws.run).data.params


def test_an_artifact_may_take_longer_than_a_request_and_than_the_wait(ws, proxy, remote):
    def slow(request):
        if request.path.endswith("report.html"):
            time.sleep(12)

    proxy.fault = slow
    ws.env["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "8"
    done = ws.finish(start(ws, "tracking.wait_s=8"), status=5)
    assert "Not all is uploaded" not in done.stderr
    assert_landed(remote, ws.run)
    assert sum(path.endswith("report.html") for path in proxy.requests) == 1


def test_offline_never_tries(ws, proxy, remote):
    assert "mltrace sync" in ws.finish(start(ws, OFFLINE), status=5).stderr
    assert not proxy.requests
    recovers(ws, proxy, remote)
    proxy.requests.clear()
    assert "Nothing to upload" in ws.mltrace("sync").stdout
    assert not proxy.requests


def test_rejected_records_are_set_aside_and_block_no_other(ws, proxy, remote):
    proxy.fault = lambda request: 413 if request.path.endswith("series.csv") else None
    done = ws.finish(start(ws, "tags.bad$key=1", "tags.good=2"), status=5)
    assert "MLflow rejected 3 of" in done.stderr
    rejected = [json.loads(line) for line in ws.run.rejected.read_text().splitlines()]
    assert [r.get("key") or r["artifact"] for r in rejected] == [
        "tags.bad$key",
        "bad$key",
        "series.csv",
    ]
    (stored,) = stored_runs(remote, ws.run)
    assert (stored.info.status, stored.data.tags["good"]) == ("FAILED", "2")
    assert len(stored.data.params) == len(ws.run.header.params) - 1


def test_wrong_credentials_are_named_and_right_ones_never_stored(ws, proxy, remote):
    right = "Basic " + base64.b64encode(b"me:right-pw").decode()
    proxy.fault = lambda request: None if request.headers["Authorization"] == right else 401
    ws.env["MLFLOW_TRACKING_URI"] = proxy.uri.replace("//", "//me:wrong-pw@")
    done = ws.finish(start(ws), status=5)
    assert f"{proxy.uri} refused the credentials" in done.stderr
    ws.env["MLFLOW_TRACKING_URI"] = proxy.uri.replace("//", "//me:right-pw@")
    ws.mltrace("sync")
    assert_landed(remote, ws.run)
    assert not [p for p in ws.run.path.rglob("*") if p.is_file() and b"-pw" in p.read_bytes()]


def test_a_deleted_run_or_experiment_is_named(ws, proxy, remote):
    process = start(ws, f"tracking.experiment={uuid.uuid4()}", go=False)
    ws.await_log("loss")
    (stored,) = wait_for(lambda: stored_runs(remote, ws.run), "the run")
    remote.delete_run(stored.info.run_id)
    ws.write("go", "")
    assert f"restore --run-id {stored.info.run_id}" in ws.finish(process, status=5).stderr
    remote.delete_experiment(stored.info.experiment_id)
    assert f"'{ws.run.header.experiment}' was deleted" in ws.mltrace("sync", status=1).stderr
    remote.restore_experiment(stored.info.experiment_id)
    recovers(ws, proxy, remote)
    assert not ws.run.rejected.exists()
