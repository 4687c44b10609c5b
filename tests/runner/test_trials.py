"""A search's trials leave the user's files as they were, however the job changes them."""

import os
import py_compile
import signal
import subprocess
from pathlib import Path

import pytest

from mltrace.process import originals
from mltrace.runner.observer import SITE
from tests.helpers import OFFLINE, PYTHON, child_running, wait_for

FILES = ["torch.pt", "open.pt", "jit.pt", "weights.safetensors", "array.npy", "replaced.pt"]
FILES += ["best.pt", "appended.log", "patched.bin", "rotated.pt", "cut.bin", "moved/a", "gone/b/c"]
FILES += ["shell/rm/a", "shell/mv", "shell/cp", "shell/into/a", "swapped/old", "target.pt"]
EVERY_WAY = """
    import os, pathlib, shutil, subprocess, sys, numpy, safetensors.torch, torch
    os.chdir("out")
    assert open("torch.pt").read() == "torch.pt" and not os.path.exists("new")
    if not os.path.exists("data"):
        print("downloading")
        pathlib.Path("data").write_text("a data set")
    torch.save({}, "step_0.pt")
    torch.optim.SGD([torch.zeros(1)]).step()
    state = {"x": torch.ones(2)}
    torch.save(state, "torch.pt")
    with open("open.pt", "wb") as file:
        torch.save(state, file)
    torch.jit.script(torch.nn.Linear(1, 1)).save("jit.pt")
    safetensors.torch.save_file(state, "weights.safetensors")
    numpy.save("array.npy", [1])
    torch.save(state, "tmp")
    os.replace("tmp", "replaced.pt")
    shutil.copyfile("torch.pt", "best.pt")
    print("more", file=open("appended.log", "a"), flush=True)
    numpy.memmap("patched.bin")[0] = 0
    os.rename("rotated.pt", "previous.pt")
    torch.save(state, "previous.pt")
    os.truncate("cut.bin", 1)
    os.rename("moved", "elsewhere")
    pathlib.Path("elsewhere/a").write_text("changed")
    shutil.rmtree("gone")
    os.makedirs("new/deep")
    torch.save(state, "new/deep/new.pt")
    shutil.copytree("new", "staged")
    shutil.rmtree("swapped")
    os.rename("staged", "swapped")
    torch.save(state, "latest")
    os.remove("latest")
    os.symlink("new", "latest")
    os.remove("linked")
    os.mkdir("linked")
    torch.save(state, "linked/a")
    subprocess.run("rm -r linked_too/; true", shell=True)
    shell = "cp -r rm/. into; cp ../torch.pt x; cp x cp; cp x into/a; mv x mv; rm -rf rm"
    subprocess.run(shell, shell=True, cwd="shell", check=True)
    assert torch.load("best.pt").keys() == state.keys()
    assert open("appended.log").read() == "appended.logmore\\n"
"""
OVERWRITES = """
    import sys, time
    open("out/torch.pt", "w").write("changed")
    print("saved")
    time.sleep(int(sys.argv[1]))
"""
SEARCH = ("run", OFFLINE, "gpus=0", "search.key=args.n", "args.n=1", "search.max=2")


def state(folder):
    """Return what each path holds. A file must also be the same one, with the same time."""

    def of(path):
        if path.is_symlink():
            return path.readlink()
        status = path.stat()
        return path.is_dir() or (path.read_bytes(), status.st_ino, status.st_mtime_ns)

    return {str(path.relative_to(folder)): of(path) for path in folder.rglob("*")}


@pytest.fixture
def out(ws):
    for name in FILES:
        ws.write(f"out/{name}", name)
    (ws.path / "out/latest").symlink_to("target.pt")
    (ws.path / "out/gone/empty").mkdir()
    for name in ("linked", "linked_too"):
        ws.write(f"out/scratch/{name}/a", "mine")
        (ws.path / "out" / name).symlink_to(f"scratch/{name}")
    return ws.path / "out"


def test_every_way_to_change_a_file_is_undone(ws, out):
    before = state(out)
    ws.mltrace(*SEARCH, "--", PYTHON, ws.write("job.py", EVERY_WAY))
    after = state(out)
    assert after.pop("data")[0] == b"a data set"
    assert after == before
    first, second = ws.runs()
    assert ["downloading" in run.log.read_text() for run in (first, second)] == [True, False]
    assert (
        ws.runs(sweeps=True)[0].raw / "written" / out.relative_to("/") / "new/deep/new.pt"
    ).is_file()


@pytest.mark.parametrize(
    ("launch", "setting"),
    [
        ("PYTHONPATH=. python job.py 0", "repeats=1"),
        ("export PYTHONPATH=${PYTHONPATH:-.}; python job.py 0", "repeats=1"),
        ("PATH=$BIN:$PATH; : activate; export PYTHONPATH=.; python job.py 0", "repeats=1"),
        ("rm -r out/moved; python job.py 0", "observe=false"),
        ("python job.py 1", "parallel=true repeats=2"),
    ],
)
def test_however_the_job_is_started(ws, out, launch, setting):
    ws.env["PATH"] = f"{Path(PYTHON).parent}:{ws.env['PATH']}"
    ws.env["BIN"] = str(Path(PYTHON).parent)
    ws.write("job.py", OVERWRITES)
    before = state(out)
    ws.mltrace(*SEARCH, *setting.split(), "--", "bash", ws.write("launch.sh", launch))
    assert all("saved" in run.log.read_text() for run in ws.runs())
    assert state(out) == before


def test_an_empty_file_is_empty_again_and_a_lock_stays_the_same_file(ws):
    results, lock = ws.write("results.csv", ""), ws.write("data.lock", "")
    job = """
        import os
        print("a row", file=open("results.csv", "a"), flush=True)
        print("inode", os.fstat(os.open("data.lock", os.O_RDWR | os.O_TRUNC)).st_ino)
    """
    inode = (ws.path / lock).stat().st_ino
    ws.mltrace(*SEARCH, "--", PYTHON, ws.write("job.py", job))
    assert (ws.path / results).read_text() == ""
    assert (ws.path / lock).stat().st_ino == inode
    assert [f"inode {inode}" in run.log.read_text() for run in ws.runs()] == [True, True]


@pytest.mark.parametrize("folder", ["huggingface", "wandb", "mlruns"])
def test_a_project_may_lie_under_a_folder_with_a_tools_name(tmp_path, folder):
    project = tmp_path / folder / "project"
    project.mkdir(parents=True)
    paths = [f"{project}/last.pt", f"{project}/__pycache__/a", "/home/a/.cache/huggingface/hub/b"]
    code = f"from _mltrace_inside.files import is_users; print(*map(is_users, {paths}))"
    env = {"PYTHONPATH": str(SITE), "MLTRACE_OBSERVER_ORIGINALS": str(tmp_path)}
    output = subprocess.check_output([PYTHON, "-B", "-c", code], cwd=project, env=env)
    assert output == b"True False False\n"


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_tuning_keeps_the_bytecode_that_an_image_lacks(tmp_path, is_compiled):
    home, kept, library = tmp_path / "home", tmp_path / "kept", tmp_path / "torch.py"
    home.mkdir()
    kept.mkdir()
    library.touch()
    if is_compiled:
        py_compile.compile(library)
    env = {f"MLTRACE_OBSERVER_{name}": str(kept) for name in ("ORIGINALS", "TRACKERS")}
    env |= {"PYTHONPATH": str(SITE), "HOME": str(home)}
    subprocess.run([PYTHON, "-B", "-c", "import torch"], cwd=tmp_path, env=env, check=True)
    assert len(list(home.glob(".cache/mltrace/**/torch.*.pyc"))) == (not is_compiled)
    assert not list(kept.glob("*.created"))


def test_a_trial_that_cannot_be_protected_is_stopped(ws):
    job = ws.write("job.py", "import time; time.sleep(600)")
    ws.mltrace(*SEARCH, "--", PYTHON, "-E", job, status=1)
    assert "could overwrite your checkpoints" in str(ws.run.result().cause)


@pytest.mark.parametrize("kills_keeper", [False, True])
def test_the_files_come_back_after_a_crash(ws, out, kills_keeper):
    before = state(out)
    process = ws.start(*SEARCH, "--", PYTHON, ws.write("job.py", OVERWRITES), "600")
    ws.await_log("saved")
    keeper = child_running(process, "process.keeper")
    process.send_signal(signal.SIGSTOP)
    if kills_keeper:
        keeper.kill()
    process.kill()
    process.wait()
    if kills_keeper:
        ws.mltrace("sync", status=None)
    wait_for(lambda: (out / "torch.pt").exists() and state(out) == before, "the user's files")


def test_what_the_user_has_saved_since_a_crash_stays(tmp_path):
    path, folder = tmp_path / "last.pt", tmp_path / "originals"
    folder.mkdir()
    (folder / "a.existed").write_text(str(path))
    (folder / "a.content").write_text("older")
    path.write_text("newer")
    os.utime(path, (2000, 2000))
    (note,) = originals.put_back(folder, last_alive=1000)
    assert path.read_text() == "newer"
    assert Path(note.split()[-1].rstrip(".")).read_text() == "older"
