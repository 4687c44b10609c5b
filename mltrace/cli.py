"""The `mltrace` command. Each command imports only what it needs, so that jobs start at once."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from mltrace.errors import UsageError
from mltrace.record.model import MIN_EFFECT_PCT

_JOBS = {
    "train": "run a training script under torchrun, or sweep it with -m",
    "serve": "run servers and their clients, with or without ncu",
    "attention": "time attention kernels over a grid of shapes",
    "run": "track any command: mltrace run -- COMMAND",
}


def _share(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = -1
    # 0.05 could mean 5%.
    if not (text.endswith("%") and 0 <= percent < 1e6):
        raise argparse.ArgumentTypeError(f"'{text}' is no percentage; write it as 5%")
    return percent / 100


def _compare_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("runs", nargs="*", metavar="RUNS", help="sweep ids, run ids or run directories")
    add("--filter", help="runs in the store, in MLflow's syntax: \"params.bs = '32'\"")
    add("--metric", help="default: the job's speed")
    add("--better", choices=["higher", "lower"], help="for a metric that mltrace does not know")
    add("--baseline", metavar="ARM", help="default: the first")
    effect = "a smaller difference wins nothing (default: %(default)s)"
    add("--min-effect", type=_share, default=f"{MIN_EFFECT_PCT:g}%", metavar="N%", help=effect)
    gate = "exit 1 if an arm is worse by more than this, or is not ok"
    add("--max-regression", type=_share, metavar="N%", help=gate)
    add("--html", type=Path, metavar="FILE", help="also write a report")
    forms = command.add_mutually_exclusive_group()
    for form in ("json", "markdown", "csv"):
        forms.add_argument(
            f"--{form}", dest="form", action="store_const", const=form, help="print it in this form"
        )
    command.set_defaults(form="text")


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
    _compare_arguments(add("compare", "say which arm is better, and whether that is real", usual))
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
    if args.command == "compare":
        from mltrace import comparing

        return comparing.run(args)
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
