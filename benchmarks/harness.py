"""What the benchmarks share."""

import compileall
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
MLTRACE = [sys.executable, "-m", "mltrace"]

os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="", WANDB_ERROR_REPORTING="false"
)
os.environ.pop("MLFLOW_TRACKING_URI", None)
# pip has compiled the peers. Where Python keeps no bytecode, each process would compile mltrace.
compileall.compile_dir(ROOT / "mltrace", quiet=1)
_WRAPPER = """
import subprocess, hydra, mlflow

@hydra.main(version_base="1.3")
def main(config):
    mlflow.set_tracking_uri("sqlite:///plain.db")
    with mlflow.start_run():
        mlflow.log_params(dict(config))
        subprocess.run({job!r})

main()
"""
_SCRATCH = tempfile.TemporaryDirectory(prefix="mltrace-benchmark-")


def folder():
    """An empty folder, removed when the benchmark ends."""
    return Path(tempfile.mkdtemp(dir=_SCRATCH.name))


def wrapper(job, cwd):
    """Write the plainest script that runs a job with Hydra and MLflow, and return its command."""
    (cwd / "wrapper.py").write_text(_WRAPPER.format(job=job))
    return [sys.executable, "wrapper.py"]


def quietly(command, cwd):
    return subprocess.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def cost(command, cwd):
    """Return the seconds that a command takes, and the CPU seconds of all its processes."""
    began, cpu_s = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    assert quietly(command, cwd).wait() == 0
    used_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_s
    return time.perf_counter() - began, used_s


def runs(cwd):
    """(directory, header, result) of each finished job under a folder, in order."""
    found = []
    for path in sorted(cwd.glob("outputs/*/result.json")):
        header = json.loads(path.with_name("mltrace.json").read_text())
        if header["kind"] != "sweep":
            found.append((path.parent, header, json.loads(path.read_text())))
    return found


def job_span(run):
    events = [json.loads(line) for line in (run / "journal.jsonl").read_text().splitlines()]
    return [event["time"] for event in events if event["event"] in ("started", "ended")]


def monitor_processes(pid):
    """A monitor's processes by name, without the job under mltrace's keeper."""
    found, todo = {}, [psutil.Process(pid)]
    while todo:
        process = todo.pop()
        with suppress(psutil.Error):
            words = " ".join(process.cmdline())
            roles = ("keeper", "sync_process", "preview", "finalize")
            role = next((role for role in roles if f".{role}" in words), None)
            found["main" if process.pid == pid else role or f"child {process.pid}"] = process
            if role != "keeper":
                todo += process.children()
    return found


def cpu_s(process):
    """All threads, living or not, to the nanosecond; and children that have been waited for."""
    times = process.cpu_times()
    own = time.clock_gettime((~process.pid << 3) | 2)  # The process's CPU-time clock.
    return own + times.children_user + times.children_system


def track_peaks(process, peaks):
    """Wait for a monitor, keeping in `peaks` the most MiB that each of its processes has held."""
    while process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for role, part in monitor_processes(process.pid).items():
                if not role.startswith("child"):
                    status = Path(f"/proc/{part.pid}/status").read_text()
                    peak = int(status.split("VmHWM:")[1].split()[0]) >> 10
                    peaks[role] = max(peak, peaks.get(role, 0))
        time.sleep(0.5)
