import hashlib
import json
import subprocess
from pathlib import Path

from mltrace.probes import provenance
from tests.helpers import PYTHON, assert_landed, wait_for


def git(folder, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *args], cwd=folder, text=True).strip()


def test_a_run_keeps_its_code_and_verify_names_what_changed(ws, store):
    script = ws.write("repo/src/job.py", "open('checkpoint.pt', 'w').write('weights')\n")
    repo = ws.path / "repo"
    for args in (
        ["init", "-q"],
        ["config", "diff.noprefix", "true"],
        ["add", "."],
        ["commit", "-qm", "x"],
    ):
        git(repo, *args)
    script.write_text(script.read_text() + "print('edited')\n")
    ws.write("repo/new.py", "")
    ws.replay_gpus()
    ws.env |= {"NCCL_DEBUG": "WARN", "UNRELATED": "x"}
    ws.mltrace("run", "--", PYTHON, script)

    stored, artifacts = assert_landed(store, ws.run), ws.run.artifacts
    tags, facts = stored.data.tags, json.loads(artifacts.provenance.read_text())
    assert tags["mlflow.source.git.commit"] == git(repo, "rev-parse", "HEAD")
    assert tags["mltrace.script_sha256"] == hashlib.sha256(script.read_bytes()).hexdigest()
    assert (tags["mltrace.gpu"], tags["mltrace.git_dirty"]) == ("NVIDIA H100 80GB HBM3", "true")
    assert (facts["driver"], facts["git"]["untracked"]) == ("580.178.04", ["new.py"])
    assert facts["env"]["NCCL_DEBUG"] == "WARN"
    assert "UNRELATED" not in facts["env"]
    assert "\ntorch==" in artifacts.packages.read_text()
    assert stored.info.start_time < stored.info.end_time
    assert not [name for name in artifacts.files() if "checkpoint" in name]
    git(repo, "checkout", ".")
    git(repo, "apply", artifacts.diff)
    assert script.read_bytes() == (artifacts.script_copies / "job.py").read_bytes()

    uploaded = Path(stored.info.artifact_uri.removeprefix("file://"))
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=uploaded, check=True)
    (uploaded / "job.log").write_text("forged")
    (uploaded / "config.yaml").unlink()
    (uploaded / "notes.md").write_text("mine")
    report = ws.mltrace("verify", ws.run.header.id, status=1).stdout
    assert report.splitlines()[:3] == [
        "missing: config.yaml",
        "changed: job.log",
        "added: notes.md",
    ]
    assert "intact" in ws.mltrace("verify", ws.run.path).stdout
    artifacts.manifest.write_text("")
    assert "changed: SHA256SUMS" in ws.mltrace("verify", ws.run.path, status=1).stdout
    assert "has no run 'absent'" in ws.mltrace("verify", "absent", status=2).stderr


def test_secrets_reach_the_job_and_not_mlflow_even_after_a_crash(ws, store):
    secrets = [f"hush{n}hush" for n in range(5)]
    ws.env["HF_TOKEN"] = secrets[0]
    ws.write(
        "job.py",
        """
        import os, sys, time
        said = f"{os.environ['HF_TOKEN']} {os.environ['DB_PASSWORD']} {sys.argv}"
        api_key = "hush9hush"
        print(api_key)
        print(f"[profile] step=1 {os.environ['HF_TOKEN']}=3ms {said}")
        time.sleep(float(os.environ["SLEEP"]))
        raise ValueError(said)
        """,
    )
    settings = [f"env.DB_PASSWORD={secrets[1]}", f"args.api_key={secrets[2]}"]
    settings += [f"args.data='https://me:{secrets[3]}@example.com'"]
    command = ["--", PYTHON, "job.py", "--token", secrets[4]]
    ws.mltrace("run", "env.SLEEP=0", *settings, *command, status=1)
    doomed = ws.start("run", "env.SLEEP=300", *settings, *command)
    wait_for(
        lambda: len(list(ws.path.glob(".mltrace/*/*/artifacts/job.log"))) == 2,
        "the running job's log",
    )
    assert_hidden(ws)
    doomed.kill()
    doomed.wait()
    del ws.env["HF_TOKEN"]
    ws.mltrace("sync")
    for run in ws.runs():
        assert all(secret in run.log.read_text() for secret in secrets)
        assert assert_landed(store, run).data.params["args.data"] == "https://me:***@example.com"
        assert not (run.raw / "secrets.json").exists()
    assert_hidden(ws)


def assert_hidden(ws):
    stored = [ws.path / "mlflow.db", *(p for p in ws.path.glob(".mltrace/**/*") if p.is_file())]
    assert not [path for path in stored if b"hush" in path.read_bytes()]


def test_doctor_says_what_is_missing_and_how_to_fix_it(ws):
    ws.replay_gpus(errors={"driver": 9})
    ws.run_python("")
    report = ws.mltrace("doctor").stdout
    assert "no GPU metrics. Install the NVIDIA driver" in report
    assert "1 runs are not uploaded. Run `mltrace sync`" in report
    ws.write("mlflow.db", "this is not a database, but somebody's file")
    assert "file is not a database" in ws.mltrace("doctor", status=1).stdout


def test_a_package_that_is_installed_between_two_points_is_listed(tmp_path):
    def listed():
        return provenance._packages(PYTHON, tmp_path, {"PYTHONPATH": str(tmp_path / "site")})

    before = listed()
    assert listed() is before
    (tmp_path / "site" / "toy-1.dist-info").mkdir(parents=True)
    (tmp_path / "site" / "toy-1.dist-info" / "METADATA").write_text("Name: toy\nVersion: 1\n")
    assert before.startswith("# Python ")
    assert set(listed().splitlines()) ^ set(before.splitlines()) == {"toy==1"}


def test_packages_are_listed_again_once_pyenv_is_told_another_version(tmp_path):
    shim = tmp_path / ".pyenv" / "shims" / "python"
    shim.parent.mkdir(parents=True)
    shim.write_text(f'#!/bin/sh\nexec {PYTHON} "$@"\n')
    shim.chmod(0o755)
    first, second = (provenance._packages(str(shim), tmp_path, {}) for _ in range(2))
    assert first.startswith("# Python ")
    assert second is first
    (tmp_path / ".python-version").write_text("3.12")
    assert provenance._packages(str(shim), tmp_path, {}) is not first
