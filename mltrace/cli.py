"""The `mltrace` command line: a table of commands, each of which is imported only when it runs.

To add a command, add a row to COMMANDS and write a module in mltrace/commands/ with two functions:
`add_arguments(parser)`, and `run(args)`, which returns the exit status. The commands that start a
job, such as `train`, are not listed here: there is one for each row of `jobs.kinds.KINDS`.
"""

import argparse
import importlib
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from mltrace.errors import UsageError, damage_warnings
from mltrace.report.console import say
from mltrace.tracking.store import client_environment


class Command(NamedTuple):
    # The module's name within mltrace.commands.
    module: str
    # The command's line in `mltrace --help`.
    summary: str
    # Whether it takes KEY=VALUE settings as a job does: between its flags, or from `mlflow run`.
    takes_settings: bool = False
    # Whether it starts a job or a server, which must get the user's environment. Every other
    # command runs with mltrace's settings for MLflow.
    keeps_environment: bool = False
    # Whether it takes a job's command line. It gets the words that are not its own as `job_words`.
    takes_job: bool = False


COMMANDS = {
    "ls": Command("managing.ls", "list runs, the newest first"),
    "show": Command("managing.show", "show the result of a run or a sweep, also while it runs"),
    "logs": Command("managing.logs", "print a run's log, or follow it with -f"),
    "stacks": Command("managing.stacks", "show where each process of a live run is now"),
    "note": Command("managing.note", "add a note to a run"),
    "exclude": Command("managing.exclude", "leave a run out of comparisons"),
    "reproduce": Command(
        "reproducing.command",
        "run a stored run again, on its own code and config",
        takes_settings=True,
        keeps_environment=True,
    ),
    "bisect": Command(
        "bisecting.command",
        "find the commit that made a job slower",
        keeps_environment=True,
        takes_job=True,
    ),
    "sync": Command("sync", "close dead runs, and upload what is not uploaded yet"),
    "compare": Command("compare", "say which arm is better, and whether that is real"),
    "verify": Command("verify", "check a run's artifacts against their hashes"),
    "ui": Command("ui", "serve the store's web pages on this machine", keeps_environment=True),
    "import": Command("importing.command", "log an old folder of results as runs"),
    "inspect": Command(
        "inspection", "summarise one log, monitor file, ncu report, attention CSV or serving result"
    ),
    "upgrade": Command("upgrade", "back up a database of an older MLflow, then upgrade it"),
    "doctor": Command("doctor", "say what this machine can measure"),
}


def _run_command(name: str, words: list[str]) -> int:
    command = COMMANDS[name]
    description = f"{command.summary[0].upper()}{command.summary[1:]}."
    parser = argparse.ArgumentParser(f"mltrace {name}", description=description)
    if command.takes_settings:
        from mltrace.config.arguments import unpacked

        words = unpacked(words)
    with nullcontext() if command.keeps_environment else client_environment():
        module = importlib.import_module(f"mltrace.commands.{command.module}")
        module.add_arguments(parser)
        if command.takes_job:
            end = words.index("--") if "--" in words else len(words)
            args, others = parser.parse_known_args(words[:end])
            args.job_words = others + words[end:]
            return int(module.run(args))
        # The store may also be named as it is for a job.
        words = [re.sub(r"^tracking\.uri=", "--uri=", word) for word in words]
        parse = parser.parse_intermixed_args if command.takes_settings else parser.parse_args
        return int(module.run(parse(words)))


def _run_without_command(argv: list[str], summaries: dict[str, str]) -> int:
    """Handle --help, --version and an unknown command. `summaries` has every command."""
    parser = argparse.ArgumentParser(
        "mltrace", description="Run GPU jobs from Hydra configs, and record them in MLflow."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    subparsers = parser.add_subparsers(metavar="COMMAND")
    for name, summary in summaries.items():
        subparsers.add_parser(name, help=summary)
    if parser.parse_args(argv).version:
        from mltrace.probes.provenance import own_version

        print(f"mltrace {own_version()}")
        return 0
    parser.print_help(sys.stderr)
    return 2


def _dispatch(argv: list[str]) -> int:
    name = argv[0] if argv else ""
    if name in COMMANDS:
        return _run_command(name, argv[1:])
    from mltrace.jobs.kinds import KINDS

    if name in KINDS:
        from mltrace.commands.job import launch

        return launch(name, argv[1:])
    return _run_without_command(argv, {key: row.summary for key, row in (KINDS | COMMANDS).items()})


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return the exit status."""
    try:
        with damage_warnings(say):
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UsageError as error:
        print(f"mltrace: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
