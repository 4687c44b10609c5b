"""Find the program, the interpreter and the script that a job will run."""

import functools
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from mltrace.errors import UsageError
from mltrace.imports import installed_version
from mltrace.jobs.common import JobConfig
from mltrace.jobs.context import command, environment, working_dir
from mltrace.jobs.values import flags
from mltrace.probes.visible import Selection
from mltrace.record.model import Hints
from mltrace.runner.plan import Plan

WORKLOADS = Path(__file__).parents[1] / "workloads"
_PYTHON = re.compile(r"python[\d.]*")
_STARTS_PROGRAMS = re.compile(rb"\bsubprocess\b|\bos\.(system|exec|spawn|popen)")
_PYTHON_FROM_PATH = re.compile(r"(?<!\S)(python3?|torchrun|accelerate|deepspeed)(?!\S)")
# The signs that a shell script may choose another Python, itself or in a further script.
_CHOOSES_PYTHON = re.compile(
    r"activate|conda|mamba|\b(PYTHON)?PATH=|/python|python\d\.|bin/(?!env |(ba)?sh\b)|(?<!\S)\. "
    r"|\.(ba)?sh\b|\b(source|module|make|pip3?|uvx?|poetry|pixi|pipenv|pdm|hatch|docker|apptainer"
    r"|singularity)\b|(?m:^\s*\"?(\$|\./))"
)
_HAS_NO_OTHER_MLFLOW = """
import importlib.util as u
if u.find_spec("mlflow"):
    import importlib.metadata as m
    raise SystemExit(m.version("mlflow") != {!r})
"""
_SCRIPT_SUFFIXES = (".py", ".sh", ".bash")
# The NAME of `python -m NAME`, or of a launcher's own -m.
_MODULE = re.compile(
    r"(?:python[\d.]*(?: -[XW] \S+| -\w+)*? -[A-Za-z]*?m ?"
    r"|(?:torchrun|distributed\.run|launch|deepspeed|uv run) (?:(?!\.py ).)*?(?<= )"
    r"(?:-m|--module) )(?=([A-Za-z_][\w.]*))"
)
# These modules only run the script or the module that follows them.
_RUNS_ANOTHER = re.compile(r"torch\.distributed\.|(accelerate|deepspeed|cProfile|pdb|pytest)\b")


def _which(name: str, config: JobConfig) -> str | None:
    """Find a program as a shell in the job's folder would.

    Symbolic links are not resolved, because a virtual environment's python is one.
    """
    if "/" in name:
        name = str(working_dir(config) / Path(name).expanduser())
    return shutil.which(name, path=environment(config).get("PATH"))


def interpreter(config: JobConfig) -> str:
    """Return the path of the `python` key's interpreter, or else that of mltrace's own."""
    python = _which(config.python, config) if config.python else sys.executable
    if python is None:
        raise UsageError(f"python={config.python} is not an interpreter here. Give its full path.")
    return python


@functools.cache
def _succeeds(python: str, code: str, python_path: str) -> bool:
    env = {**os.environ, "PYTHONPATH": python_path}
    try:
        return subprocess.run([python, "-c", code], env=env, capture_output=True).returncode == 0
    except OSError:
        return False


def succeeds(python: str, code: str, config: JobConfig) -> bool:
    """Return whether the code exits with status 0 under the job's PYTHONPATH. It runs only once."""
    return _succeeds(python, code, environment(config).get("PYTHONPATH", ""))


def has_module(python: str, name: str, config: JobConfig) -> bool:
    code = f"import importlib.util as u; raise SystemExit(not u.find_spec({name!r}))"
    return succeeds(python, code, config)


def torch_interpreter(config: JobConfig) -> str:
    """Return the job's interpreter, or raise UsageError if it has no torch."""
    python = interpreter(config)
    if not has_module(python, "torch", config):
        raise UsageError(f"{python} has no torch. Set python= to an interpreter that has it.")
    return python


def resolve(config: JobConfig, argv: list[str]) -> tuple[list[str], str]:
    """Return the command with a bare `python` set to the configured one, and its program's path."""
    if config.python and _PYTHON.fullmatch(argv[0]):
        argv = [interpreter(config), *argv[1:]]
    program = _which(argv[0], config)
    if program is None:
        raise UsageError(f"'{argv[0]}' is not an executable file, here or on PATH. Check its name.")
    return argv, program


def _shebang_words(program: str) -> list[str]:
    """Return the words of the program's `#!` line. A binary has none."""
    try:
        with Path(program).open("rb") as file:
            line = file.readline(256).decode(errors="replace")
    except OSError:
        return []
    return line[2:].split() if line.startswith("#!") else []


def _python_of(config: JobConfig, program: str) -> str | None:
    """Return the interpreter that the program is likely to use. Its packages are recorded."""
    if config.python:
        return interpreter(config)
    for candidate in (program, *_shebang_words(program)):
        if _PYTHON.fullmatch(Path(candidate).name):
            return _which(candidate, config)
    return _which("python", config) or _which("python3", config)


def may_run_python(plan: Plan) -> bool:
    """Return False if the command only names native programs, such as `llama-server -m FILE`."""
    words = [word for argument in plan.command.argv for word in argument.split()]
    if plan.script or any(_PYTHON.fullmatch(Path(word).name) for word in words):
        return True
    path = plan.command.environment(os.environ).get("PATH")
    return any(_shebang_words(shutil.which(word, path=path) or "") for word in words)


def may_use_another_mlflow(plan: Plan) -> bool:
    """Return False only if the job is known not to open ./mlflow.db with another MLflow version.

    That is not known of a script that starts other programs, unless it is a shell script that
    plainly runs the Python in PATH.
    """
    env = plan.command.environment(os.environ)
    if env.get("MLFLOW_TRACKING_URI"):
        return False

    def which(name: str) -> str | None:
        return shutil.which(
            str(plan.command.cwd / name) if "/" in name else name, path=env.get("PATH")
        )

    program = which(plan.command.argv[0]) or ""
    words, script = (program, *_shebang_words(program)), plan.script
    if {"sh", "bash"} & {Path(word).name for word in words}:
        with suppress(OSError):
            text = script.read_text(errors="replace") if script else " ".join(plan.command.argv)
            text = re.sub(r"(?m)^\s*#.*|\\\n", "", text)
            if (found := _PYTHON_FROM_PATH.search(text)) and not _CHOOSES_PYTHON.search(text):
                program = which(found[0]) or ""
                words, script = (program, *_shebang_words(program)), None
    python = next((which(word) for word in words if _PYTHON.fullmatch(Path(word).name)), None)
    if python is None:
        return True
    if script and script.parent != WORKLOADS:
        with suppress(OSError):
            if script.suffix != ".py" or _STARTS_PROGRAMS.search(script.read_bytes()):
                return True
    is_ours = Path(python).parent == Path(sys.executable).parent
    if is_ours and env.get("PYTHONPATH") == os.environ.get("PYTHONPATH"):
        return False
    code = _HAS_NO_OTHER_MLFLOW.format(installed_version("mlflow"))
    return not _succeeds(python, code, env.get("PYTHONPATH", ""))


def _script_in(argv: list[str], program: str, cwd: Path) -> Path | None:
    """Return the script that a command runs, if it names one."""
    for word in argv:
        # A longer word cannot be a file's name, and looking for it would raise an error.
        if word.endswith(_SCRIPT_SUFFIXES) and len(word) < 255 and (cwd / word).is_file():
            return cwd / word
    return Path(program) if "/" in argv[0] and _shebang_words(program) else None


def check_arg_style(config: JobConfig, script: Path | None) -> None:
    """Refuse the style that mltrace's own scripts cannot read."""
    if config.arg_style == "bare" and script and script.parent == WORKLOADS:
        raise UsageError(
            "The built-in script takes only flags. Drop arg_style=bare, or name your own program."
        )


def name_of(argv: list[str], script: Path | None, program: str) -> str:
    modules = (name for name in _MODULE.findall(" ".join(argv)) if not _RUNS_ANOTHER.match(name))
    is_first = script and script.name in {Path(word).name for word in argv[:2]}
    return (None if is_first else next(modules, None)) or (script or Path(program)).name


def plan_command(config: JobConfig, argv: list[str], gpus: Selection, hints: Hints) -> Plan:
    """Return the plan that runs a command with `args` added, named after what it runs."""
    argv, program = resolve(config, argv)
    cwd = working_dir(config)
    script = _script_in(argv, program, cwd)
    check_arg_style(config, script)
    return Plan(
        default_name=name_of(argv, script, program),
        command=command(config, argv + flags(config.args, config.arg_style), gpus),
        gpus=gpus,
        hints=hints,
        python=_python_of(config, program),
        script=script,
        code_dir=script.parent if script else cwd,
    )
