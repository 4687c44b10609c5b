"""Drive mltrace as a user does, in a folder of the test's own."""

import json
import os
import random
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from mltrace.record.journal import Points, read_events
from mltrace.record.run import Run
from mltrace.record.rundir import RunDir, in_order, new_id
from tests import preloaded

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
STANDINS = ROOT / "tests" / "standins"
PYTHON = sys.executable
OFFLINE = "tracking.uri=offline"
SAVED_VIEWS = tuple(map(int, version("mlflow-skinny").split(".")[:2])) >= (3, 18)
# A limit for what should take seconds. No test asserts a speed.
PATIENCE_S = 240
# The last lines of a DDP script. If gloo's threads still run as Python exits, torch now and then
# aborts. They end when nothing holds the process group, so the script must also import
# torch.distributed.nn before it creates the group, as workloads/train_lm.py does.
END_DDP = """
    del model
    torch.distributed.destroy_process_group()
"""


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE_S / 2
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def free_ports(count):
    """Return the first of `count` free ports in a row, below those that the kernel hands out."""
    while True:
        first = random.SystemRandom().randrange(10_000, 30_000)
        if not any(map(listening, range(first, first + count))):
            return first


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_tree(process):
    """End a process that the test started, with its children."""
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def child_running(process, module):
    """Return the child of a running mltrace that runs this module, or None."""
    for child in psutil.Process(process.pid).children():
        with suppress(psutil.Error):
            if f"mltrace.{module}" in child.cmdline():
                return child
    return None


def git(folder, *args):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    return subprocess.check_output(["git", *identity, *args], cwd=folder, text=True).strip()


def commit_all(folder):
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "all")


def journal_points(run):
    """Return the journal's series as {key: [(step, value), ...]}."""
    series = {}
    for event, _ in read_events(run.journal):
        for point in event.points if isinstance(event, Points) else ():
            series.setdefault(point.key, []).append((point.step, point.value))
    return series


def stored_points(client, run_id, key):
    return sorted((m.step, m.value) for m in client.get_metric_history(run_id, key))


def stored_runs(client, run):
    """Return every MLflow run that was made from a run directory."""
    experiment = client.get_experiment_by_name(run.header.experiment)
    search = f"tags.`mltrace.id` = '{run.header.id}'"
    return client.search_runs([experiment.experiment_id], search) if experiment else []


def assert_landed(client, run):
    """Check that the store has the whole run exactly once, and return MLflow's run."""
    (stored,) = stored_runs(client, run)
    result = run.result()
    assert stored.info.status != "RUNNING"
    assert stored.data.tags["mltrace.outcome"] == result.outcome
    assert stored.data.params == run.header.params
    expected = journal_points(run) | {key: [(0, value)] for key, value in result.metrics.items()}
    assert set(stored.data.metrics) == set(expected)
    for key, points in expected.items():
        assert len({step for step, _ in points}) == len(points), key
        # repr, so that NaN equals NaN.
        assert repr(stored_points(client, stored.info.run_id, key)) == repr(sorted(points)), key
    names = {entry.path for entry in client.list_artifacts(stored.info.run_id)}
    assert names == {name.partition("/")[0] for name in run.artifacts.files()}
    return stored


class Workspace:
    def __init__(self, path):
        self.path = path
        self.env = dict(os.environ)
        self.started = []
        # Whether the finalize and sync processes may be forks of tests/preloaded.
        self.forks_helpers = True

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def replay_gpus(self, **options):
        self.env["PYTHONPATH"] = str(STANDINS / "nvml")
        self.env["NVML_REPLAY"] = json.dumps(options)
        self.env.pop("CUDA_VISIBLE_DEVICES", None)

    def replay_ncu(self):
        """Put a stand-in for ncu on PATH, and replay the GPUs that it needs."""
        ncu = self.write("bin/ncu", f'#!/bin/sh\nexec "{PYTHON}" "{STANDINS}/ncu.py" "$@"')
        ncu.chmod(0o755)
        self.env["PATH"] = f"{ncu.parent}:{self.env['PATH']}"
        self.replay_gpus(gpus=8)

    def start(self, *args, program=(PYTHON, "-m", "mltrace"), **popen):
        """Start mltrace in a new interpreter, as a child of the test."""
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        command = [*map(str, program), *map(str, args)]
        env = dict(self.env)
        if self.forks_helpers and preloaded.can_run(self.path, env):
            env["PRELOADED_SERVER"] = preloaded.server_address()
        process = subprocess.Popen(command, cwd=self.path, env=env, **options | popen)
        self.started.append(process)
        return process

    def fork(self, *args):
        """Start mltrace quickly, as a fork of tests/preloaded. The process has no children."""
        if preloaded.can_run(self.path, self.env):
            return self.start(*args, program=preloaded.command("mltrace"))
        return self.start(*args)

    def finish(self, process, status=0):
        """Wait for the process, check its exit status, and return its output."""
        output = process.communicate(timeout=PATIENCE_S)
        # Text mode would turn a progress bar's \r into \n.
        out, err = ((data or b"").decode(errors="replace") for data in output)
        assert status is None or process.returncode == status, f"{out[-3000:]}\n{err[-3000:]}"
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def mltrace(self, *args, status=0, **options):
        """Run mltrace to its end. Only with options does it get a new interpreter."""
        return self.finish(self.start(*args, **options) if options else self.fork(*args), status)

    def run_python(self, code, *settings, status=0):
        """Run a script offline."""
        self.write("job.py", code)
        return self.mltrace("run", OFFLINE, *settings, "--", PYTHON, "job.py", status=status)

    def inspect(self, path):
        return json.loads(self.mltrace("inspect", path, "--json").stdout)

    def runs(self, sweeps=False):
        runs = in_order(RunDir.all_under(self.path / "outputs"))
        return [run for run in runs if (run.header.kind == "sweep") == sweeps]

    @property
    def run(self):
        (run,) = self.runs()
        return run

    def await_log(self, text):
        def logged():
            return any(run.log.exists() and text in run.log.read_text() for run in self.runs())

        wait_for(logged, f"'{text}' in the log")

    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{self.path / 'mlflow.db'}")


def made_run(name, metrics, outcome="ok", tags=None, **params):
    """Return a run that exists only in memory, for tests of the analysis."""
    params = {key: str(value) for key, value in params.items()}
    return Run(
        new_id(), name, "train", None, 0, outcome, params, tags or {}, metrics, lambda _: None
    )
