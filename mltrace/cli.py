"""The `mltrace` command. Each command imports only what it needs, so that jobs start at once."""

import argparse
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from mltrace.errors import UsageError, damage_warnings
from mltrace.record.model import MIN_EFFECT_PCT
from mltrace.report.console import say

_JOBS = {
    "train": "run a training script under torchrun, or sweep it with -m",
    "serve": "run servers and their clients, with or without ncu",
    "attention": "time attention kernels over a grid of shapes",
    "run": "track any command: mltrace run -- COMMAND",
}
_REPRODUCE = "run a stored run again, on its own code and config"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _share(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = -1
    # 0.05 could mean 5%.
    if not (text.endswith("%") and 0 <= percent < 1e6):
        raise argparse.ArgumentTypeError(f"'{text}' is no percentage; write it as 5%")
    return percent / 100


def _seconds(text: str) -> float:
    try:
        seconds = float(text.removesuffix("s"))
    except ValueError:
        seconds = 0
    if not 0 < seconds < 1e6:
        raise argparse.ArgumentTypeError(f"'{text}' is no number of seconds above 0")
    return seconds


def _trace_arguments(command: argparse.ArgumentParser) -> None:
    columns = "of an nvidia-smi trace without a header, as given to --query-gpu"
    command.add_argument("--columns", metavar="A,B,...", help=columns)
    interval = "between the samples of a GPU trace without times"
    command.add_argument("--interval", type=_seconds, metavar="SECONDS", help=interval)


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
            f"--{form}",
            dest="form",
            action="store_const",
            const=form,
            help=f"print the table as {form}",
        )
    command.set_defaults(form="text")


def _reproduce_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mltrace reproduce", description=_sentence(_REPRODUCE))
    add = parser.add_argument
    add("run", metavar="RUN", help="the id of a run or a sweep, or a run directory")
    add("settings", nargs="*", metavar="KEY=VALUE", help="changes to the stored config")
    add("--uri", help="the store (default: the run's own, else the usual one)")
    add("--repo", metavar="URL", help="default: the recorded folder, this one, then the remote")
    link = "also link this from the recorded folder, such as data that git ignores"
    add("--link", action="append", default=[], metavar="PATH", help=link)
    add("--strict", action="store_true", help="run nothing if anything has drifted")
    add("--dry-run", action="store_true", help="show the command and the drift, and stop")
    add("--keep", action="store_true", help="keep the checkout, with what the job wrote there")
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mltrace", description="Run GPU jobs from Hydra configs, and land what they did in MLflow."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, about in {**_JOBS, "reproduce": _REPRODUCE}.items():
        commands.add_parser(name, help=about)

    def add(name: str, about: str, store: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=_sentence(about))
        command.add_argument("--uri", help=f"the store (default: {store})")
        return command

    usual = "MLFLOW_TRACKING_URI, else mlflow.db here"
    sync = add("sync", "close dead runs, and upload what is not uploaded yet", "each run's own")
    sync.add_argument("folder", nargs="?", type=Path, help="one run, or many (default: outputs)")
    sync.add_argument("--again", action="store_true", help="for a store that has lost runs")
    sync.add_argument("--dead", action="store_true", help="also close the open runs of other hosts")
    _compare_arguments(add("compare", "say which arm is better, and whether that is real", usual))
    verify = add("verify", "check a run's artifacts against their hashes", usual)
    verify.add_argument("run", metavar="RUN", help="a run's id, or a run directory")
    ui = add("ui", "serve the store's web pages on loopback", usual)
    ui.add_argument("--port", type=int, default=5000, help="default: %(default)s, as in the links")
    importing = add("import", "log an old folder of results as runs", usual)
    importing.add_argument("folder", metavar="DIR", type=Path, help="it is never changed")
    importing.add_argument("--experiment", default="mltrace", help="default: %(default)s")
    importing.add_argument("--dry-run", action="store_true", help="only list what would be done")
    _trace_arguments(importing)
    about = "summarise one log, GPU trace, ncu report, attention CSV or serving result"
    inspect = commands.add_parser("inspect", help=about, description=_sentence(about))
    inspect.add_argument("file", metavar="FILE", type=Path)
    inspect.add_argument("--json", action="store_true", help="print JSON")
    _trace_arguments(inspect)
    add("upgrade", "back up a database of an older MLflow, then upgrade it", usual)
    add("doctor", "say what this machine can measure", usual)
    return parser


def _with_uri_flag(words: list[str]) -> list[str]:
    """The store may be spelt the same way as for a job."""
    return [re.sub(r"^tracking\.uri=", "--uri=", word) for word in words]


def _dispatch(argv: list[str]) -> int:
    if argv and argv[0] in _JOBS:
        from mltrace.commands.job import launch

        return launch(argv[0], argv[1:])
    if argv and argv[0] == "reproduce":
        from mltrace.commands.reproducing import command as reproduce
        from mltrace.config.arguments import unpacked

        words = _with_uri_flag(unpacked(argv[1:]))
        return reproduce.run(_reproduce_parser().parse_intermixed_args(words))
    parser = _parser()
    args = parser.parse_args(_with_uri_flag(argv))
    if args.version:
        from mltrace.probes.provenance import own_version

        print(f"mltrace {own_version()}")
        return 0
    if args.command == "sync":
        from mltrace.commands.sync import sync

        return sync(args.folder, args.uri, args.again, args.dead)
    if args.command == "compare":
        from mltrace.commands import compare

        return compare.run(args)
    if args.command == "verify":
        from mltrace.commands.verify import verify

        return verify(args.run, args.uri)
    if args.command == "inspect":
        from mltrace.commands.inspection import inspect

        return inspect(args.file, args.json, args.columns, args.interval)
    if args.command == "import":
        from mltrace.commands.importing import command

        return command.run(args)
    if args.command == "ui":
        from mltrace.tracking.ui import serve

        serve(args.uri, args.port)
    if args.command == "upgrade":
        from mltrace.tracking.upgrade import upgrade

        print(upgrade(args.uri))
        return 0
    if args.command == "doctor":
        from mltrace.commands.doctor import examine

        return examine(args.uri)
    parser.print_help(sys.stderr)
    return 2


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with damage_warnings(say):
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UsageError as error:
        print(f"mltrace: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
