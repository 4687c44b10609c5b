"""`mltrace bisect` on real repositories. Its decisions are tested in sweep/test_bisection.py."""

import json
import os
import signal
import subprocess
import sysconfig
import venv
from types import SimpleNamespace

import pytest

from mltrace.config import arguments, compose
from mltrace.features.searches.bisecting import wording
from mltrace.features.searches.bisecting.bisection import Bisection
from mltrace.features.searches.bisecting.checkouts import Checkouts
from mltrace.features.searches.bisecting.repository import Repository
from mltrace.record.catalogue import in_words
from mltrace.record.run import Run
from mltrace.sweep.search import drive
from tests.helpers import OFFLINE, PYTHON, Workspace, git
from tests.simulated import at_once


@pytest.fixture
def repo(ws, tmp_path, monkeypatch):
    """A workspace that is a repository, with a folder beside it for temporary files."""
    ws.path = tmp_path / "repo"
    ws.write(".gitignore", "outputs/\ndata/\n*.so\n.venv/\n__pycache__/\n")
    git(ws.path, "init", "-q", "-b", "main")
    (tmp_path / "tmp").mkdir()
    ws.env["TMPDIR"] = str(tmp_path / "tmp")
    monkeypatch.chdir(ws.path)
    return ws


def commit(repo: Workspace, files=None):
    for name, text in (files or {}).items():
        repo.write(name, text)
    git(repo.path, "add", ".")
    git(repo.path, "commit", "-qm", f"Change {', '.join(files or ())}", "--allow-empty")
    return git(repo.path, "rev-parse", "HEAD")


def run_at(repo, at, *words, links=()):
    """Plan a job for a commit, and run its command. Return its output and the checkouts."""
    with compose.hydra_session("run", arguments.parse("run", ["gpus=0", *words])) as composer:
        (config,) = composer.draft({}).resolve().values()
    checkouts = Checkouts(Repository(repo.path), repo.path.with_name("tmp"), list(links))
    plan = checkouts.plan(at, "run", config)
    options = {"cwd": plan.command.cwd, "env": plan.subject.env, "text": True}
    return subprocess.check_output(plan.command.argv, **options).strip(), checkouts


JOB = """
    import os, pathlib, time, model
    if os.environ["MLTRACE_RUN_DIR"].endswith(".003"):
        print("waiting")
        time.sleep(200)
    speed = float(pathlib.Path("../data/speed").read_text()) / model.COST
    print({"train_loss": 1.0, "train_runtime": 1.0, "train_samples_per_second": speed})
"""


def test_an_interrupted_search_is_resumed_and_finds_the_commit_and_leaves_no_trace(repo, tmp_path):
    repo.write("data/speed", "100")
    good = commit(repo, {"sub/job.py": JOB, "sub/model.py": "COST = 1"})
    slow = commit(repo, {"sub/model.py": "COST = 1.15"})
    bad = commit(repo, {"sub/model.py": "COST = 1.150"})
    repo.write("sub/model.py", "COST = 9")
    root, repo.path = repo.path, repo.path / "sub"

    def state():
        commands = ("status --porcelain", "diff", "worktree list", "for-each-ref", "reflog")
        return [*(git(root, *command.split()) for command in commands), *tmp_path.glob("tmp/*")]

    before = state()
    words = ["bisect", "--json", "HEAD~2", "main", "run", OFFLINE, "gpus=0", "repeats=2"]
    words += ["compare.metric=reported/train_samples_per_second"]
    command = ["--", PYTHON, "job.py", root / "data/speed"]
    process = repo.start(*words, *command)
    repo.await_log("waiting")
    process.send_signal(signal.SIGINT)
    stopped = repo.finish(process, status=130)
    assert (stopped.stdout, state()) == ("", before)
    assert "Add resume=true" in stopped.stderr
    assert f"[2] {bad[:8]} ->" in stopped.stderr

    done = repo.mltrace(*words, "resume=true", *command)
    answer = json.loads(done.stdout)
    assert answer["commit"] == slow
    assert [answer["ratio"], *answer["interval"]] == pytest.approx([1.15] * 3)
    assert "3 of its points can be skipped" in done.stderr
    assert "code changed" not in done.stderr and "arms differ" not in done.stderr
    assert state() == before
    commits = {run.name: run.tags["mlflow.source.git.commit"] for run in map(viewed, repo.runs())}
    assert commits == {name[:8]: name for name in (good, slow, bad)}
    (sweep,) = repo.runs(sweeps=True)
    assert sweep.result().outcome == "ok"
    assert sweep.artifacts.comparison.read_text().strip().endswith(answer["answer"])
    # Nothing is left to run, but the table still has all the runs, and then the answer.
    again = repo.mltrace(*words, "resume=true", *command).stderr
    assert answer["answer"] in again
    assert all(f"\n{name[:8]} " in again for name in (good, slow, bad))


def find(history, cost, good, bad, rounds=4):
    return drive(Bisection(history, at_once(cost), 0.02, rounds).find(good, bad), None)


def viewed(run):
    return Run.of(run, run.result())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("main main run", "are one commit"),
        ("main v1 run", "Give the older commit first"),
        ("side main run", "Give their common ancestor"),
        ("v2 main run", "'v2' is not a commit"),
        ("v1 main run -m vars.a=1,2", "one value for each key"),
        ("v1 main train search.key=bs", "Leave search.key out"),
        ("v1 main run parallel=true", "one job at a time"),
        ("--link nothing v1 main run", "--link nothing is not in"),
        ("v1 main train script=new.py", "script=new.py is not a file in {root}"),
    ],
)
def test_a_search_that_cannot_work_is_refused(command, repo, words, message):
    git(repo.path, "tag", "-am", "v1", "v1", commit(repo))
    git(repo.path, "branch", "side", commit(repo))
    git(repo.path, "reset", "-q", "v1")
    commit(repo, {"new.py": ""})
    printed = command("bisect", *words.split(), status=2)
    assert message.format(root=repo.path) in printed
    assert not (repo.path / "outputs").exists()


def test_a_folder_without_a_repository_is_refused(command):
    assert "not in a git repository" in command("bisect", "a", "b", "run", "--", "true", status=2)


@pytest.mark.parametrize(
    ("costs", "words"),
    [
        ([1, 1, 1.15, 1.15], "Commit 2 made the job slower. By wall time, 2 is 1.150 times"),
        ([1, None, 1.15, 1.15], "the change came with one of 1, 2."),
        ([1, 1.05, 1.05, 1.2], "only a part of the difference, as 3 is 1.200 times as slow as 0"),
        ([1, 1, 1, 0.8], "BAD is better than GOOD."),
        ([1, 2, 2, 1.01], "the ends differ by less than 2%."),
        ([1, 1.015, 1.03, 1.045], "no single commit was confirmed."),
    ],
)
def test_the_answer_says_what_was_found(costs, words):
    history = SimpleNamespace(line=lambda *_: list("0123"), branches=lambda *_: [])
    found = find(history, lambda at: costs[int(at)], "0", "3")
    if found.candidates:
        assert words in " ".join(wording.blame(found, "wall_s", 0.02, str))
    else:
        assert words in " ".join(wording.no_candidate(found, "wall_s", 0.02, 4))


@pytest.mark.parametrize(
    ("metric", "worse", "bad"),
    [
        ("samples_per_s", "slower", "slow"),
        ("kernel/duration_ns", "slower", "slow"),
        ("gpu/peak_memory_mib", "worse", "bad"),
        ("final/loss", "worse", "bad"),
    ],
)
def test_only_a_time_or_a_rate_is_called_slow(metric, worse, bad):
    history = SimpleNamespace(line=lambda *_: list("01"), branches=lambda *_: [])
    found = find(history, lambda at: 1 + int(at), "0", "1")
    headline, amount = wording.blame(found, metric, 0.02, str)
    assert headline == f"Commit 1 made the job {worse}."
    assert amount.startswith(f"By {in_words(metric)}, 1 is 2.000 times as {bad} as 0 ")


@pytest.mark.parametrize("slow", ["branch", "main", "both"])
def test_the_search_goes_into_a_merged_branch(repo, slow):
    good = commit(repo)
    on_main = commit(repo, {"main": ""})
    git(repo.path, "checkout", "-qb", "side", good)
    _, on_branch, _ = (commit(repo, {name: ""}) for name in ("before", "branch", "after"))
    git(repo.path, "checkout", "-q", "main")
    git(repo.path, "merge", "-q", "--no-edit", "side")
    merge, bad = git(repo.path, "rev-parse", "HEAD"), commit(repo)

    def cost(at):
        causes = {"main", "branch"} if slow == "both" else {slow}
        return 1.15 if causes <= set(git(repo.path, "ls-tree", "--name-only", at).split()) else 1

    found = find(Repository(repo.path), cost, good, bad, rounds=2)
    assert found.culprit == {"branch": on_branch, "main": on_main, "both": merge}[slow]
    assert (found.ends.old, found.ends.new) == (good, bad)


@pytest.mark.parametrize("way", ["absolute", "alias", "PYTHONPATH", "PATH", "untracked script"])
def test_the_job_runs_the_code_of_the_commit(repo, tmp_path, monkeypatch, way):
    script = f"#!{PYTHON}\nimport model"
    repo.write("lib/job.py", script).chmod(0o755)
    old = commit(repo, {"lib/model.py": "print('old')"})
    commit(repo, {"lib/model.py": "print('new')"})
    repo.write("lib/bench.py", script)
    (tmp_path / "alias").symlink_to(repo.path)
    if way.endswith("PATH"):
        monkeypatch.setenv(way, f"{repo.path}/lib", prepend=os.pathsep)
    argv = {
        "absolute": [PYTHON, f"{repo.path}/lib/job.py"],
        "alias": [PYTHON, f"{tmp_path}/alias/lib/job.py"],
        "PYTHONPATH": [PYTHON, "-m", "model"],
        "PATH": ["job.py"],
        "untracked script": [PYTHON, "lib/bench.py"],
    }
    assert run_at(repo, old, "--", *argv[way])[0] == "old"


@pytest.mark.parametrize("install", ["path file", "copy", "import hook"])
def test_an_installed_package_comes_from_the_commit_or_draws_a_warning(repo, install):
    folder = "python" if install == "path file" else "src"
    old = commit(repo, {f"{folder}/model.py": "print('old')"})
    commit(repo, {f"{folder}/model.py": "print('new')"})
    venv.create(repo.path / ".venv", symlinks=True)
    site = sysconfig.get_path("purelib", "venv", {"base": ".venv"})
    origin = {"url": repo.path.as_uri(), "dir_info": {"editable": install != "copy"}}
    repo.write(f"{site}/model-1.dist-info/direct_url.json", json.dumps(origin))
    repo.write(f"{site}/model-1.dist-info/METADATA", "Name: model\nVersion: 1\n")
    hook = f"""
        import sys, importlib.machinery as m
        class Finder:
            def find_spec(name, *_):
                return m.PathFinder.find_spec(name, ["{repo.path}/src"])
        sys.meta_path.insert(0, Finder)
    """
    files = {
        "path file": {"model.pth": f"{repo.path}/python"},
        "copy": {"model.py": "print('new')"},
        "import hook": {"hook.pth": "import hook", "hook.py": hook},
    }
    for name, text in files[install].items():
        repo.write(f"{site}/{name}", text)
    printed, checkouts = run_at(repo, old, "--", ".venv/bin/python", "-c", "import model")
    if install == "import hook":
        assert f"Python imports model from {repo.path}/src" in checkouts.warnings[0]
    else:
        assert (printed, checkouts.warnings) == ("old", [])


@pytest.mark.parametrize("way", ["not named", "named", "--link"])
def test_small_data_is_copied_and_large_data_is_linked_if_it_is_named(repo, way):
    at = commit(repo)
    small = repo.write("small.txt", "today")
    os.truncate(repo.write("data/large", ""), 1 << 30)
    repo.write("kernel.so", "")
    words = ["--", "sh", "-c", "echo changed > small.txt; ls", *["data/large"] * (way == "named")]
    printed, checkouts = run_at(repo, at, *words, links=["data"] * (way == "--link"))
    assert printed.split() == ["data"] * (way != "not named") + ["small.txt"]
    assert small.read_text() == "today"
    left_out = list(checkouts.notes(at))[-1]
    assert "kernel.so" in left_out
    assert ("--link data" in left_out) == (way == "not named")
