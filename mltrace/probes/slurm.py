"""What Slurm says: in a task's environment, and through its commands."""

import os
import re
import socket
import subprocess
from collections.abc import Sequence

from mltrace.record.owner import slurm_job

# How a run ends when its job does, by the job's state. Under any other it is lost.
ENDINGS = {
    "CANCELLED": ("interrupted", "its Slurm job was cancelled"),
    "PREEMPTED": ("interrupted", "its Slurm job was preempted"),
    "TIMEOUT": ("timeout", "its Slurm job reached its time limit"),
    "DEADLINE": ("timeout", "its Slurm job reached its deadline"),
    "OUT_OF_MEMORY": ("error", "its Slurm job ran out of host memory"),
}
_TRIES = 4
_OVER = {*ENDINGS, "COMPLETED", "FAILED", "NODE_FAIL", "BOOT_FAIL"}


def _number(name: str) -> int | None:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else None


def on_compute_node() -> bool:
    submitted_on = os.environ.get("SLURM_SUBMIT_HOST", "").partition(".")[0]
    return bool(slurm_job()) and submitted_on != socket.gethostname().partition(".")[0]


def step_tasks() -> int | None:
    return _number("STEP_NUM_TASKS")


def task_rank() -> int | None:
    """Within a step of srun's."""
    return _number("PROCID") if step_tasks() else None


def one_task_a_node() -> int | None:
    """The number of nodes, if srun started one task on each."""
    nodes = _number("STEP_NUM_NODES")
    return nodes if nodes == step_tasks() else None


def first_host() -> str | None:
    """gpu[03-05],x gives gpu03; and then its address, as Slurm's name need not be in the DNS."""
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")
    name = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    address = name and re.search(r"NodeAddr=(\S+)", _ask("scontrol", "show", "node", name)[1])
    return address[1] if address else name or None


def own_port() -> int | None:
    """The same on all nodes of a step, below the ephemeral range, and unlike its neighbours'."""
    job, step = _number("JOB_ID"), _number("STEP_ID") or 0
    return 20000 + (job * 101 + step * 17) % 9000 if job and slurm_job() else None


def _ask(*command: str) -> tuple[bool, str]:
    """Whether it succeeded, and its output or else its complaint."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        for _ in range(_TRIES):
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=15, env=env, start_new_session=True
            )
            # A job that is ending gets several rounds of signals, which also hit this command.
            if done.returncode >= 0:
                break
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return not done.returncode, done.stderr if done.returncode else done.stdout


def cluster() -> str | None:
    name = re.search(r"^ClusterName *= (\S+)", _ask("scontrol", "show", "config")[1], re.MULTILINE)
    return name[1] if name else None


def _states(jobs: Sequence[str]) -> dict[str, list[str]] | None:
    """The state and its reason, by both forms of each id. None if Slurm does not answer."""
    parents = ",".join(dict.fromkeys(job.partition("_")[0] for job in jobs))
    options = ("--noheader", "--all", "--array", "--states=all", "--format=%i %A %T %r")
    answered, text = _ask("squeue", *options, f"--jobs={parents}")
    if not answered:
        return {} if "Invalid job id" in text else None
    rows = [row for row in (line.split(" ", 3) for line in text.splitlines()) if len(row) == 4]
    return {row[1]: row[2:] for row in rows} | {row[0]: row[2:] for row in rows}


def ended(jobs: Sequence[str]) -> dict[str, str]:
    """Those that are surely over, each with its last state; "" once Slurm has forgotten it."""
    states = _states(jobs)
    if states is None:
        return {}
    last = {job: states.get(job, [""])[0] for job in jobs}
    return {job: state for job, state in last.items() if state in _OVER or not state}


def why_signalled() -> tuple[str, str]:
    """For a task that has had SIGTERM. Its job is then COMPLETING, whatever ended it."""
    job = slurm_job() or ""
    state, reason = (_states([job]) or {}).get(job, ["", ""])
    if reason == "TimeLimit":
        return ENDINGS["TIMEOUT"]
    if state == "COMPLETING":
        return "interrupted", "its Slurm job was cancelled or preempted"
    return ENDINGS.get(state, ("interrupted", "stopped by SIGTERM"))


def cancel(jobs: Sequence[str]) -> None:
    # Those that wait go first, or they would start in the others' place.
    _ask("scancel", "--state=PENDING", *jobs)
    _ask("scancel", *jobs)


def complaint(text: str) -> str:
    """sbatch's own words, from an error that quotes them."""
    return "; ".join(re.findall(r"sbatch: (?:error: )?(.+)", text)) or " ".join(text.split())[:300]
