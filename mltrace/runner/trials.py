"""Run a job so that the user's files are afterwards as they were, as a search's trials must.

The observer keeps each file that a Python process is about to change. For a shell's `rm`, `mv` and
`cp`, a shim in PATH does that. The keeper puts the files back when the job has ended.
"""

import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from mltrace.process.command import Command
from mltrace.process.supervised import Supervised
from mltrace.record.journal import StopReason
from mltrace.record.rundir import RunDir
from mltrace.runner.observer import SITE, launch_text, with_site
from mltrace.runner.plan import Plan
from mltrace.runner.watchers import Watcher

_FILE_PROGRAMS = ("rm", "mv", "cp")
_PYTHON_PROGRAMS = ("python", "python3", "torchrun", "accelerate", "deepspeed", "uv")
_REPLACES_PATH = re.compile(
    r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)|\{PYTHONPATH:?[-=](?!\})|unset PYTHONPATH"
)
_LOCATES_PROGRAMS = re.compile(r"\b(which|command -v|type -[pP]) +(python|torchrun)")
_NOT_EMPTY = "MLTRACE_OBSERVER_EMPTY_PATH="
_KEEP = "import _mltrace_inside.originals as o; o.before_command()"
_FRAMEWORKS = re.compile(rb"/libtorch|/jaxlib/|/libtensorflow")
# Python's options that make it ignore PYTHONPATH or sitecustomize.
_ISOLATES = re.compile(r"-[bBdiOPqsuv]*[IES]\w*")
# torch.compile starts these with a PYTHONPATH of its own. They write only to its cache.
_COMPILER_HELPER = re.compile(r"/torch/_inductor/|\bcdll\.LoadLibrary\(")
_TOO_OLD = re.compile(r"python(2\.7|3\.[0-8])m?$")
# Importing a framework takes a second or more, so a job is seen before it can save.
_WATCH_S, _POLL_S, _LATER_POLL_S = 30.0, 0.25, 2.0


def _with_shims(command: Command, folder: Path, names: tuple[str, ...], line: str) -> Command:
    """Put scripts first in PATH that run a line, and then the program of their name."""
    path = command.environment(os.environ).get("PATH", os.defpath)
    folder.mkdir(parents=True, exist_ok=True)
    own = shlex.quote(f"{folder}:")
    for name in names:
        if shutil.which(name, path=path):
            lines = [line, f"PATH=${{PATH%%{own}*}}${{PATH#*{own}}}", f'exec {name} "$@"']
            (folder / name).write_text("\n".join(["#!/bin/sh", *lines, ""]))
            (folder / name).chmod(0o755)
    return command.with_env(PATH=f"{folder}:{path}")


def with_observer_added_again(command: Command, run: RunDir, plan: Plan) -> Command:
    """If the job's script replaces PYTHONPATH, add the observer again where Python starts."""
    text = launch_text(command, plan)
    if not _REPLACES_PATH.search(text) or (_LOCATES_PROGRAMS.search(text) and not plan.is_trial):
        return command
    site = shlex.quote(str(SITE))
    extended = f"PYTHONPATH={site}${{PYTHONPATH:+:$PYTHONPATH}}"
    line = f"case $PYTHONPATH in *{site}*) ;; *) export {_NOT_EMPTY} {extended};; esac"
    command = _with_shims(command, run.shims / "python", _PYTHON_PROGRAMS, line)
    # Activating an environment hides the shims, but not bash's functions. They change the pid of a
    # job in the background, so only a trial gets them.
    functions = {
        f"BASH_FUNC_{name}%%": f'() {{ {_NOT_EMPTY} {extended} command {name} "$@"; }}'
        for name in _PYTHON_PROGRAMS
        if plan.is_trial and "activate" in text
    }
    return command.with_env(**functions)


def with_files_kept(
    command: Command, run: RunDir, plan: Plan, folder: Path | None = None
) -> Command:
    """Return the command, changed so that its changes to the user's files are undone."""
    site, python = shlex.quote(str(SITE)), shlex.quote(sys.executable)
    keep = f'PYTHONHOME= PYTHONPATH={site} {python} -P -c "{_KEEP}" "${{0##*/}}" "$@" || exit'
    command = _with_shims(with_site(command, plan), run.shims / "files", _FILE_PROGRAMS, keep)
    # The runs of a sweep share the folder, as they may overlap.
    folder = folder or run.sweep_or_self.originals
    if plan.scratch:
        command = command.with_env(MLTRACE_OBSERVER_SCRATCH=str(plan.scratch))
    return replace(command.with_env(MLTRACE_OBSERVER_ORIGINALS=str(folder)), originals=folder)


def _is_unprotected(process: psutil.Process) -> bool:
    """Return whether a process runs a job in a Python that the observer did not enter."""
    with suppress(psutil.Error, OSError, ValueError):
        program, option, *words = process.cmdline()
        # A process that has changed its title no longer shows its environment.
        if not Path(program).name.startswith("python"):
            return False
        if any(map(_COMPILER_HELPER.search, (option, *words[:1]))):
            return False
        has_site = str(SITE) in process.environ().get("PYTHONPATH", "")
        if not has_site or _ISOLATES.fullmatch(option) or _TOO_OLD.search(process.exe()):
            maps = Path(f"/proc/{process.pid}/maps").read_bytes()
            return any(w.endswith(".py") for w in (option, *words)) or bool(
                _FRAMEWORKS.search(maps)
            )
    return False


class Unprotected(Watcher):
    """Stops a trial as it starts, if nothing would keep it from overwriting a checkpoint."""

    poll_s = _POLL_S

    def __init__(self, job: Supervised) -> None:
        self._job = job
        self._next_check_s = 0.0

    def check(self) -> tuple[StopReason, str] | None:
        running_s = self._job.running_s()
        if running_s < self._next_check_s:
            return None
        self.poll_s = _POLL_S if running_s < _WATCH_S else _LATER_POLL_S
        self._next_check_s = running_s + self.poll_s
        with suppress(psutil.Error):
            if any(map(_is_unprotected, psutil.Process(self._job.keeper_pid).children(True))):
                return StopReason.ERROR, (
                    "a trial could overwrite your checkpoints, as the observer cannot enter the "
                    "job; keep $PYTHONPATH when you set it, use Python 3.9 or later without -I or "
                    "-E, or add observe=false if the job saves nothing"
                )
        return None
