"""The run job: any command."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mltrace.errors import UsageError
from mltrace.jobs import common, ncu_profiler
from mltrace.jobs.common import JobConfig, SteppedConfig
from mltrace.record.model import Hints
from mltrace.runner.plan import Plan

_PYTHON = re.compile(r"python[\d.]*")
_SCRIPT_SUFFIXES = (".py", ".sh", ".bash")


@dataclass
class RunConfig(SteppedConfig):
    command: Any


def _shebang(program: str) -> str | None:
    try:
        with Path(program).open("rb") as file:
            line = file.readline(256).decode(errors="replace")
    except OSError:
        return None
    return line[2:].strip() if line.startswith("#!") else None


def python_of(config: JobConfig, program: str) -> str | None:
    """The interpreter whose packages are recorded."""
    if config.python:
        return common.interpreter(config)
    for candidate in (program, *(_shebang(program) or "").split()):
        if _PYTHON.fullmatch(Path(candidate).name):
            return common.find_program(candidate, config)
    return common.find_program("python", config) or common.find_program("python3", config)


def script_in(argv: list[str], program: str, cwd: Path) -> Path | None:
    for word in argv:
        if word.endswith(_SCRIPT_SUFFIXES) and len(word) < 255 and (cwd / word).is_file():
            return cwd / word
    return Path(program) if "/" in argv[0] and _shebang(program) else None


def resolve(config: JobConfig, argv: list[str]) -> tuple[list[str], str]:
    """The command, in which a bare `python` is the configured one; and its program's path."""
    if config.python and _PYTHON.fullmatch(argv[0]):
        argv = [common.interpreter(config), *argv[1:]]
    program = common.find_program(argv[0], config)
    if program is None:
        raise UsageError(f"'{argv[0]}' is not an executable file, here or on PATH. Check its name.")
    return argv, program


def plan(config: RunConfig) -> Plan:
    common.check(config)
    argv = [common.text_of(word) for word in config.command]
    if not argv:
        raise UsageError("There is no command to run. Write: mltrace run [KEY=VALUE...] -- COMMAND")
    argv, program = resolve(config, argv)
    cwd = common.working_dir(config)
    script = script_in(argv, program, cwd)
    gpus = common.choose_gpus(config)
    running = Plan(
        kind="run",
        default_name=(script or Path(program)).name,
        command=common.command(config, argv + common.flags(config.args), gpus),
        gpus=gpus,
        hints=Hints(
            config.patterns,
            config.steps,
            samples_per_step=config.samples_per_step,
            gpus_assigned=config.gpus is not None,
        ),
        telemetry_hz=config.telemetry.hz,
        allow=common.allowed(config),
        python=python_of(config, program),
        script=script,
        code_dir=script.parent if script else cwd,
    )
    return ncu_profiler.wrap(running, config, ncu_profiler.chosen(config))
