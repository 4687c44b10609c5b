"""The `mltrace` command line: a table of commands, each of which is imported only when it runs.

The core's commands are in COMMANDS, and the features' in feature_table.py. Each kind of job is a
command too.
"""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from mltrace import feature_table
from mltrace.console import say
from mltrace.errors import UsageError, damage_warnings
from mltrace.feature_table import Command
from mltrace.imports import starting_up

COMMANDS = {
    "ls": Command("commands.ls", "list runs, the newest first"),
    "show": Command("commands.show", "show the result of a run or a sweep, also while it runs"),
    "logs": Command("commands.logs", "print a run's log, or follow it with -f"),
    "note": Command("commands.note", "add a note to a run"),
    "exclude": Command("commands.exclude", "leave a run out of comparisons"),
    "compare": Command("commands.compare", "say which arm is better, and whether that is real"),
    **feature_table.commands(),
    "sync": Command("commands.sync", "close dead runs, and upload what is not uploaded yet"),
    "verify": Command("commands.verify", "check a run's artifacts against their hashes"),
    "ui": Command(
        "commands.ui", "serve the store's web pages on this machine", keeps_environment=True
    ),
    "upgrade": Command(
        "commands.upgrade", "back up a database of an older MLflow, then upgrade it"
    ),
    "doctor": Command("commands.doctor", "say what this machine can measure"),
}


def _run_command(name: str, words: list[str]) -> int:
    from mltrace.tracking.store import client_environment

    command = COMMANDS[name]
    description = f"{command.summary[0].upper()}{command.summary[1:]}."
    parser = argparse.ArgumentParser(f"mltrace {name}", description=description)
    if command.takes_settings:
        from mltrace.config.arguments import unpacked

        words = unpacked(words)
    with nullcontext() if command.keeps_environment else client_environment():
        module = importlib.import_module(f"mltrace.{command.module}")
        module.add_arguments(parser)
        if command.takes_job:
            end = words.index("--") if "--" in words else len(words)
            args, others = parser.parse_known_args(words[:end])
            args.job_words = others + words[end:]
            return int(module.run(args))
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
    with starting_up():
        from mltrace.jobs.kinds import all_kinds, kind_named

        try:
            kind_named(name)
        except KeyError:
            rows = all_kinds() | COMMANDS
            return _run_without_command(argv, {key: row.summary for key, row in rows.items()})
        from mltrace.commands.job import launch
    return launch(name, argv[1:])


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
