import random
import shutil
import subprocess
import time
from contextlib import suppress

import psutil
import pyarrow.parquet
import pytest

from tests.helpers import (
    OFFLINE,
    PYTHON,
    alive,
    assert_landed,
    child_running,
    journal_points,
    wait_for,
)

JOB = """
    import itertools, os, sys, time
    for step in itertools.count(1):
        print(f"[train] step={step} loss={1 / step}")
        if step == int(sys.argv[1]) or os.path.exists("go"): break
        time.sleep(0.02)
"""


def start(ws, *settings, steps=0):
    ws.write("job.py", JOB)
    return ws.start("run", *settings, "--", PYTHON, "job.py", steps)


def kill_with_helpers(process):
    """Kills mltrace's own processes. The keeper is left to stop the job."""
    helpers = [child_running(process, name) for name in ("upload.sync_process", "finalize.steps")]
    for member in (process, *filter(None, helpers)):
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def is_finalizing_or_over(process):
    return process.poll() is not None or child_running(process, "finalize.steps")


def assert_whole(client, run):
    assert_landed(client, run)
    # A job can be stopped between a line and its line end.
    printed = len(run.log.read_text().splitlines()) if run.log.exists() else 0
    losses = journal_points(run).get("train/loss", [])
    assert losses[:1000] == [(step, 1 / step) for step in range(1, printed + 1)][:1000]


def test_sigkill_at_seeded_moments_loses_nothing(ws, store):
    ws.replay_gpus(gpus=2)
    rng = random.Random(3)
    for attempt in range(14):
        process = start(ws, steps=100 if attempt < 9 else 20)
        if attempt < 9:
            wait_for(lambda n=attempt: len(ws.runs()) > n, "the run directory")
            time.sleep(rng.uniform(0, 0.3 * attempt))
        else:
            wait_for(lambda p=process: is_finalizing_or_over(p), "finalizing")
            time.sleep(rng.uniform(0, 0.4 if attempt < 12 else 1))
        if process.poll() is None:
            kill_with_helpers(process)
    for run in ws.runs():
        for path in (run.journal, run.gpu_samples):
            # A finalize process has the lock until it has died.
            with run.lock("finalize"):
                if run.result() is None and path.exists():
                    with path.open("a") as file:
                        file.write('{"event": "points", "poi' if path == run.journal else "17981")
    for _ in range(2):
        syncing = ws.fork("sync")
        while b"uploaded" not in (line := syncing.stdout.readline()):
            assert line
        time.sleep(rng.uniform(0, 0.2))
        syncing.kill()
    ws.mltrace("sync")
    for run in ws.runs():
        assert_whole(store, run)
    assert {run.result().outcome for run in ws.runs()} == {"lost", "ok"}
    assert len(store.search_runs(["1"])) == 14


def test_a_killed_sweep_is_lost_up_to_its_last_second_and_a_live_run_is_left_alone(ws, store):
    ws.replay_gpus()
    doomed = start(ws, "-m", "env.X=1,2")
    ws.await_log("step=100")
    killed_at = time.time()
    family = psutil.Process(doomed.pid).children(recursive=True)
    doomed.kill()
    wait_for(lambda: not any(alive(member.pid) for member in family), "its processes to end")
    dead = ws.run
    living = start(ws, OFFLINE)
    wait_for(lambda: len(ws.runs()) == 2, "the second run")
    output = ws.mltrace("sync").stdout
    assert f"{dead.header.id}: closed as lost" in output
    assert "still running; left alone" in output
    assert_whole(store, dead)
    assert assert_landed(store, ws.runs(sweeps=True)[0]).info.status == "KILLED"
    times = pyarrow.parquet.read_table(dead.artifacts.telemetry)["time"].to_pylist()
    assert max(times) > killed_at - 1
    assert "wall_s" not in dead.result().metrics
    ws.write("go", "")
    ws.finish(living)
    assert [run.result().outcome for run in ws.runs() if run.path != dead.path] == ["ok"]


def test_the_sync_process_is_killed_in_the_stores_first_creation_and_again_later(ws):
    ws.forks_helpers = False
    process = start(ws)
    wait_for(
        lambda: [p for p in ws.path.glob(".mltrace/.mlflow.db.new-*") if p.exists()],
        "the migration",
    )
    child_running(process, "upload.sync_process").kill()
    assert not (ws.path / "mlflow.db").exists()
    wait_for(lambda: list(ws.run.cursors.glob("*.json")), "an upload")
    child_running(process, "upload.sync_process").kill()
    ws.write("go", "")
    ws.finish(process)
    assert_whole(ws.client(), ws.run)
    assert not list(ws.path.glob(".mltrace/.mlflow.db.new-*"))


def test_eight_at_once_on_a_fresh_store(ws):
    ws.write("job.py", JOB)
    for process in [ws.fork("run", "--", PYTHON, "job.py", 20) for _ in range(8)]:
        assert "In MLflow" in ws.finish(process).stdout
    assert len(ws.runs()) == 8
    for run in ws.runs():
        assert_whole(ws.client(), run)


def test_a_fault_in_parsing_never_ends_the_job(ws):
    ws.write(
        "site/sitecustomize.py",
        """
        from mltrace.formats.logs.readers.tagged import TaggedReader
        TaggedReader.read = lambda self, line: 1 / 0
        """,
    )
    ws.env["PYTHONPATH"] = str(ws.path / "site")
    done = ws.finish(start(ws, OFFLINE, steps=150))
    assert "A fault in deriving live series (ZeroDivisionError" in done.stderr
    assert ws.run.result().outcome == "ok"
    assert "step=150" in ws.run.artifacts.log("run").read_text()


def test_a_full_disk_is_named_and_the_job_goes_on(ws):
    """On a real, small file system that only this test's processes can see."""
    private = ["unshare", "--user", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs user namespaces")
    job = "cat /dev/zero > outputs/filler 2> /dev/null; sleep 5; touch finished"
    script = f"""
        mkdir outputs; mount -t tmpfs -o size=1m tmpfs outputs
        {PYTHON} -m mltrace run {OFFLINE} -- sh -c 'sleep 1; {job}'; echo status $?
        {PYTHON} -m mltrace run {OFFLINE} -- true; echo status $?
        rm outputs/filler; {PYTHON} -m mltrace sync
    """
    ws.replay_gpus()
    ws.forks_helpers = False
    done = ws.mltrace("sh", "-c", script, program=private)
    assert (ws.path / "finished").exists()
    assert "status 1\nstatus 2\n" in done.stdout
    for doing in ("A fault in writing samples", "Cannot summarise", "Cannot write"):
        assert any(
            doing in line and "the disk is full" in line for line in done.stderr.splitlines()
        )
    (stored,) = ws.client().search_runs(["1"])
    assert stored.data.tags["mltrace.outcome"] == "ok"
