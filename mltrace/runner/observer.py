"""Put the observer into a job, and send it requests."""

import json
import os
import re
import socket
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from mltrace.process.command import Command
from mltrace.record.rundir import RunDir
from mltrace.runner.live_job import LiveJob
from mltrace.runner.plan import Plan

SITE = Path(__file__).parents[1] / "inside" / "site"
_PREFIX = "MLTRACE_OBSERVER_"
# If mltrace itself runs within a job, its own job inherits only these of the observer's settings.
_INHERITED = {f"{_PREFIX}{name}" for name in ("EMPTY_PATH", "ORIGINALS", "SCRATCH", "SWEEP_SPAN")}
_MAX_SCRIPT_BYTES = 1 << 20
# A process answers the end of a period once it has written its trace, which can take minutes.
_ANSWER_S = 900
_MAX_THREADS = 256
# ${PYTHONPATH:-DEFAULT}, and the other ways in which a script gives an empty PYTHONPATH a value.
_GIVES_DEFAULT = re.compile(r"""\$\{PYTHONPATH:?[-=](?!(""|'')?\})|(?<!! )-z +"?\$\{?PYTHONPATH""")
# ${PYTHONPATH:+:$PYTHONPATH} and the like, which extend it without leaving an empty entry.
_SKIPS_EMPTY = re.compile(r"""\$\{PYTHONPATH:?\+|(-n|! -z) +"?\$\{?PYTHONPATH""")
_ISOLATES = re.compile(
    r"python[\d.]*( -[XW] \S+| -\w+)*? -[bBdiOPqsuv]*[IES]|\benv -i|unset PYTHONPATH"
    r"|\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)|\b(docker|podman|apptainer|singularity|enroot) "
)


def launch_text(command: Command, plan: Plan) -> str:
    """Return the command's words and its script, in which the job may set PYTHONPATH."""
    script = b""
    with suppress(OSError):
        if plan.script:
            with plan.script.open("rb") as file:
                script = file.read(_MAX_SCRIPT_BYTES)
    return " ".join([*command.argv, os.fsdecode(script)])


def with_site(command: Command, plan: Plan) -> Command:
    """Return the command with the observer in its PYTHONPATH, unless that would change the job."""
    own = command.environment(os.environ).get("PYTHONPATH")
    if own:
        return command if str(SITE) in own else command.with_env(PYTHONPATH=f"{SITE}:{own}")
    text = launch_text(command, plan)
    if _GIVES_DEFAULT.search(text):
        return command
    stands_for_empty = None if _SKIPS_EMPTY.search(text) else "1"
    return command.with_env(PYTHONPATH=str(SITE), MLTRACE_OBSERVER_EMPTY_PATH=stands_for_empty)


def with_observer(command: Command, run: RunDir, plan: Plan) -> Command:
    """Return the command with the variables that load the observer into its Python processes."""
    run.observer.mkdir(exist_ok=True)
    observed = with_site(command, plan)
    is_python = plan.script and plan.script.suffix == ".py"
    text = launch_text(command, plan)
    if (not is_python or "PYTHONPATH" in text) and observed.env.get("PYTHONPATH") == str(SITE):
        run.path_was_set.touch()
    if _ISOLATES.search(text):
        run.may_be_isolated.touch()
    stale = dict.fromkeys(n for n in os.environ if n.startswith(_PREFIX) and n not in _INHERITED)
    settings = {"DIR": str(run.observer), "GPUS": plan.gpus.variable, **plan.observer_settings}
    return observed.with_env(**stale | {_PREFIX + name: value for name, value in settings.items()})


def with_loads_recorded(command: Command, run: RunDir) -> Command:
    """Have the observer record the files that an earlier run of the sweep may have saved."""
    sweep = run.sweep_or_self
    began = run.header.created if sweep.damage() else sweep.header.created
    return command.with_env(MLTRACE_OBSERVER_SWEEP_SPAN=f"{began},{run.header.created}")


def socket_address(pid: int, run_name: str) -> str:
    return f"\0mltrace-{pid}-{run_name}"


def send(live: LiveJob, request: Mapping[str, object]) -> list[str]:
    """Send a request to inside/responder.py in each process. Return the answers that have one."""

    def ask(process: psutil.Process) -> str:
        # Only a process that has imported torch has the socket.
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_ANSWER_S)
            connection.connect(socket_address(process.pid, live.run.path.name))
            connection.sendall(json.dumps(request).encode() + b"\n")
            return connection.recv(256).decode().strip()
        return ""

    with suppress(psutil.Error), ThreadPoolExecutor(_MAX_THREADS) as pool:
        processes = psutil.Process(live.job.keeper_pid).children(recursive=True)
        return list(filter(None, pool.map(ask, processes)))
    return []


def begin_period(live: LiveJob, request: Mapping[str, object]) -> list[str]:
    """Have the processes that use a GPU start a profiler, or else all. Return their states."""
    request = {**request, "action": "period"}
    states = send(live, request | {"needs_gpu": True})
    return states if states or request["for_ncu"] else send(live, request | {"needs_gpu": False})
