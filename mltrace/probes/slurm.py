"""Read Slurm's state, from the environment of a task and from Slurm's commands.

As in Slurm, a *step* is one call of srun within a job, and a *task* is one process of a step.
"""

import os
import re
import socket
import subprocess
from collections.abc import Sequence

from mltrace.record.owner import slurm_job

# The outcome and the cause of a run whose Slurm job ended in this state. If the job ended in any
# other state before the run had a result, the run gets the outcome "lost".
ENDING_BY_STATE = {
    "CANCELLED": ("interrupted", "its Slurm job was cancelled"),
    "PREEMPTED": ("interrupted", "its Slurm job was preempted"),
    "TIMEOUT": ("timeout", "its Slurm job reached its time limit"),
    "DEADLINE": ("timeout", "its Slurm job reached its deadline"),
    "OUT_OF_MEMORY": ("error", "its Slurm job ran out of host memory"),
}
# How many times a Slurm command is run, if a signal kills it each time.
_MAX_ATTEMPTS = 4
_FINAL_STATES = {*ENDING_BY_STATE, "COMPLETED", "FAILED", "NODE_FAIL", "BOOT_FAIL"}


def _slurm_number(name: str) -> int | None:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else None


def on_compute_node() -> bool:
    """Return whether this is a Slurm job that was submitted from another host."""
    submitted_on = os.environ.get("SLURM_SUBMIT_HOST", "").partition(".")[0]
    return bool(slurm_job()) and submitted_on != socket.gethostname().partition(".")[0]


def step_tasks() -> int | None:
    """Return the number of tasks that srun started, or None outside srun."""
    return _slurm_number("STEP_NUM_TASKS")


def task_rank() -> int | None:
    """Return the rank of this task, or None outside srun."""
    return _slurm_number("PROCID") if step_tasks() else None


def node_count_if_one_task_each() -> int | None:
    """Return the number of nodes if srun started one task on each, and None otherwise."""
    nodes = _slurm_number("STEP_NUM_NODES")
    return nodes if nodes == step_tasks() else None


def first_host() -> str | None:
    """Return the network address of the step's first node, or None outside srun.

    Slurm's name for a node may be unknown to the DNS, so scontrol is asked for the address.
    """
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")
    # The first name in gpu[03-05],x is gpu03.
    name = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    if not name:
        return None
    return _scontrol_value(r"NodeAddr=(\S+)", "node", name) or name


def rendezvous_port() -> int | None:
    """Return a port for torchrun's rendezvous in this step, or None outside a Slurm job.

    All nodes of a step get the same port, and jobs and steps with nearby ids get different ones.
    The port is below the ephemeral range, so no outgoing connection can be using it.
    """
    job = _slurm_number("JOB_ID")
    step = _slurm_number("STEP_ID") or 0
    return 20000 + (job * 101 + step * 17) % 9000 if job and slurm_job() else None


def _run_command(*command: str) -> tuple[bool, str]:
    """Return whether the command succeeded, and its output or else its error message."""
    # Variables such as SQUEUE_PARTITION act as filters, and would hide some of the jobs.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        for _ in range(_MAX_ATTEMPTS):
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=15, env=env, start_new_session=True
            )
            # When a job ends, Slurm signals all its processes several times, which can kill this
            # command. The return code is then negative, and the command is run again.
            if done.returncode >= 0:
                break
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return (True, done.stdout) if done.returncode == 0 else (False, done.stderr)


def _scontrol_value(pattern: str, *subject: str) -> str | None:
    """Return the pattern's first group in what `scontrol show SUBJECT` prints."""
    _, text = _run_command("scontrol", "show", *subject)
    match = re.search(pattern, text, re.MULTILINE)
    return match[1] if match else None


def cluster() -> str | None:
    """Return the cluster's name, or None if Slurm does not answer."""
    return _scontrol_value(r"^ClusterName *= (\S+)", "config")


def _states(jobs: Sequence[str]) -> dict[str, tuple[str, str]] | None:
    """Return (state, reason) by job id, or None if Slurm does not answer.

    A task of a job array is listed under both of its ids: the array form, such as 120_3, and its
    own job id, such as 124.
    """
    parents = ",".join(dict.fromkeys(job.partition("_")[0] for job in jobs))
    # The columns are the id in array form, the job's own id, the state and the reason.
    options = ("--noheader", "--all", "--array", "--states=all", "--format=%i %A %T %r")
    answered, text = _run_command("squeue", *options, f"--jobs={parents}")
    if not answered:
        return {} if "Invalid job id" in text else None
    rows = re.findall(r"^(\S+) (\S+) (\S+) (.*)", text, re.MULTILINE)
    return {row[1]: row[2:] for row in rows} | {row[0]: row[2:] for row in rows}


def final_states(jobs: Sequence[str]) -> dict[str, str]:
    """Return the last state of each job that has certainly ended.

    The state is "" if Slurm has already forgotten the job.
    """
    states = _states(jobs)
    if states is None:
        return {}
    last = {job: states.get(job, ("", ""))[0] for job in jobs}
    return {job: state for job, state in last.items() if state in _FINAL_STATES or not state}


def why_signalled() -> tuple[str, str]:
    """Return the outcome and the cause for a task that has received SIGTERM.

    By then the job's state is usually COMPLETING, which does not say why the job is ending. So
    squeue's Reason column is checked before the state.
    """
    job = slurm_job() or ""
    state, reason = (_states([job]) or {}).get(job, ("", ""))
    if reason == "TimeLimit":
        return ENDING_BY_STATE["TIMEOUT"]
    if state == "COMPLETING":
        return "interrupted", "its Slurm job was cancelled or preempted"
    return ENDING_BY_STATE.get(state, ("interrupted", "stopped by SIGTERM"))


def cancel(jobs: Sequence[str]) -> None:
    # Pending jobs are cancelled first, or they would start in place of the running ones.
    _run_command("scancel", "--state=PENDING", *jobs)
    _run_command("scancel", *jobs)


def sbatch_error(text: str) -> str:
    """Return sbatch's own message, from the text of an exception that quotes it."""
    return "; ".join(re.findall(r"sbatch: (?:error: )?(.+)", text)) or " ".join(text.split())[:300]
