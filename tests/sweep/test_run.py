import shutil

import pytest

from tests.helpers import FIXTURES, OFFLINE, PYTHON, ROOT, assert_landed, stored_runs, wait_for

LOGS = FIXTURES / "logs"


@pytest.mark.parametrize(
    ("script", "settings", "status", "outcome"),
    [
        ("exit 7", [], 7, "failed"),
        ("kill -SEGV $$", [], 139, "failed"),
        (f"cat {LOGS}/h100_hf5_oom.log; exit 1", [], 1, "oom"),
        (f"cat {LOGS}/h100_hf5_oom.log; exit 1", ["allow=oom"], 0, "oom"),
        (
            f"cat {LOGS}/h100_hf5_oom.log; echo Retrying with a smaller batch; echo Done",
            [],
            0,
            "ok",
        ),
        (f"cat {LOGS}/h100_hf5_oom.log", [], 1, "oom"),
        (f"cat {LOGS}/hf5_notqdm_tokens_nan.stdout.log", [], 1, "diverged"),
        ("sleep 300", ["timeout_s=0.2", "allow=[timeout]"], 0, "timeout"),
    ],
)
def test_outcomes_and_exit_statuses(ws, script, settings, status, outcome):
    done = ws.mltrace("run", OFFLINE, *settings, "--", "sh", "-c", script, status=status)
    result = ws.run.result()
    assert result.outcome == outcome
    assert (result.cause is None) == (outcome == "ok")
    assert str(result.cause or " ok ") in done.stdout


def test_the_command_gets_its_words_environment_and_folder_untouched(ws):
    ws.env["GONE"] = "x"
    (ws.path / "sub").mkdir()
    script = 'echo "${A} ${GONE:-unset} $1 $2 $3 $(basename $PWD)"'
    settings = [OFFLINE, "cwd=sub", "env.A='a b'", "env.GONE=null", "args.k=v"]
    entrypoint = [PYTHON, ROOT / "entrypoints" / "run.py"]
    done = ws.mltrace(*settings, "--", "sh", "-c", script, "sh", "-m", program=entrypoint)
    assert done.stdout.startswith("a b unset -m --k v sub\n")
    assert "Nothing in the log matched" in done.stderr
    again = ws.mltrace(ws.run.artifacts.command, program=["sh"])
    assert again.stdout == ws.run.log.read_text()


def test_a_command_that_cannot_be_executed_is_a_failed_run(ws):
    ws.write("job", "#!/absent/interpreter\n").chmod(0o755)
    ws.mltrace("run", OFFLINE, "--", "./job", status=1)
    assert ws.run.result().cause.text.startswith("the command did not start")


def test_repeats_interleave_and_names_stay_text(ws):
    done = ws.mltrace("run", OFFLINE, "-m", "env.X='[red]a',b", "repeats=2", "name=n", "--", "true")
    assert [run.header.name for run in ws.runs()] == ["n env.X=[red]a", "n env.X=b"] * 2
    assert ["n", "env.X=[red]a", "ok", "2"] in [row.split()[:4] for row in done.stdout.splitlines()]


def test_a_running_job_shows_in_mlflow(ws, store):
    ws.replay_gpus()
    job = """
        import os, time
        print("[train] step=5 loss=2.5")
        while not os.path.exists("go"): time.sleep(0.05)
        print("bye")
    """
    ws.write("job.py", job)
    process = ws.fork("run", "tags.team=asr", "--", PYTHON, "job.py")
    ws.await_log("loss")
    wanted = {"job.log", "command.txt", "config.yaml", "telemetry.parquet", "summary.json"}

    def shown():
        for run in stored_runs(store, ws.run):
            names = {entry.path for entry in store.list_artifacts(run.info.run_id)}
            if wanted <= names and {"train/loss", "system/gpu0/power_w"} <= set(run.data.metrics):
                return run
        return None

    live = wait_for(shown, "the running job in MLflow")
    assert (live.info.status, live.data.tags["team"]) == ("RUNNING", "asr")
    assert live.data.params["tags.team"] == "asr"
    ws.write("go", "")
    assert live.info.run_id in ws.finish(process).stdout
    assert_landed(store, ws.run)
    assert "intact" in ws.mltrace("verify", live.info.run_id).stdout
    assert not ws.run.preview.root.exists()


def test_a_store_that_has_lost_its_runs_gets_them_again(ws, store, empty_database):
    ws.mltrace("run", "--", "echo", "[train] step=1 loss=2")
    shutil.copy(empty_database, ws.path)
    for _ in range(2):
        ws.mltrace("sync", "--again")
        assert_landed(store, ws.run)


def test_a_child_that_logs_to_mlflow_touches_no_run_of_ours(ws, store):
    outer = store.create_run("0").info.run_id
    ws.env["MLFLOW_RUN_ID"] = outer
    ws.write(
        "job.py", "import mlflow\nwith mlflow.start_run(): mlflow.log_param('gpus', 9)\nexit(3)"
    )
    ws.mltrace("run", "--", PYTHON, "job.py", status=3)
    assert assert_landed(store, ws.run).info.status == "FAILED"
    assert store.get_run(outer).info.status == "RUNNING"


@pytest.mark.parametrize("lost", ["$MLTRACE_RUN_DIR", "${MLTRACE_RUN_DIR%.*}"])
def test_a_sweep_fails_if_one_of_its_runs_has_no_result(ws, lost):
    done = ws.mltrace("run", OFFLINE, "-m", "--", "sh", "-c", f'rm "{lost}/mltrace.json"', status=1)
    assert "has no log or result" in done.stderr
