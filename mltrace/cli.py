"""The `mltrace` command. Each command imports only what it needs, so that jobs start at once."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from mltrace.errors import UsageError

_JOBS = {
    "train": "run a training script under torchrun, or sweep it with -m",
    "serve": "run servers and their clients, with or without ncu",
    "attention": "time attention kernels over a grid of shapes",
    "run": "track any command: mltrace run -- COMMAND",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mltrace", description="Run GPU jobs from Hydra configs, and land what they did in MLflow."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, about in _JOBS.items():
        commands.add_parser(name, help=about)

    def add(name: str, about: str, store: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about.capitalize() + ".")
        command.add_argument("--uri", help=f"the store (default: {store})")
        return command

    usual = "MLFLOW_TRACKING_URI, else mlflow.db here"
    sync = add("sync", "close dead runs, and upload what is not uploaded yet", "each run's own")
    sync.add_argument("folder", nargs="?", type=Path, help="one run, or many (default: outputs)")
    sync.add_argument("--again", action="store_true", help="for a store that has lost runs")
    verify = add("verify", "check a run's artifacts against their hashes", usual)
    verify.add_argument("run", metavar="RUN", help="a run's id, or a run directory")
    ui = add("ui", "serve the store's web pages on loopback", usual)
    ui.add_argument("--port", type=int, default=5000, help="default: %(default)s, as in the links")
    about = "summarise an ncu report, an attention CSV, serving results or a training log"
    inspect = commands.add_parser("inspect", help=about, description=about.capitalize() + ".")
    inspect.add_argument("file", metavar="FILE", type=Path)
    inspect.add_argument("--json", action="store_true", help="print JSON")
    add("doctor", "say what this machine can measure", usual)
    return parser


def _dispatch(argv: list[str]) -> int:
    if argv and argv[0] in _JOBS:
        from mltrace.launch.job import launch

        return launch(argv[0], argv[1:])
    parser = _parser()
    # The store is spelt the same way here as for a job.
    args = parser.parse_args([word.replace("tracking.uri=", "--uri=", 1) for word in argv])
    if args.version:
        from mltrace.probes.provenance import own_version

        print(f"mltrace {own_version()}")
        return 0
    if args.command == "sync":
        from mltrace.runner.recover import sync

        return sync(args.folder, args.uri, args.again)
    if args.command == "verify":
        from mltrace.runner.verify import verify

        return verify(args.run, args.uri)
    if args.command == "inspect":
        from mltrace.inspection import inspect

        return inspect(args.file, args.json)
    if args.command == "ui":
        from mltrace.tracking.ui import serve

        serve(args.uri, args.port)
    if args.command == "doctor":
        from mltrace.doctor import examine

        return examine(args.uri)
    parser.print_help(sys.stderr)
    return 2


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UsageError as error:
        print(f"mltrace: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
