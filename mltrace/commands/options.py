"""Command-line options that several commands share."""

import argparse
from contextlib import suppress
from pathlib import Path


def add_store_option(
    parser: argparse.ArgumentParser, default: str = "MLFLOW_TRACKING_URI, else ./mlflow.db"
) -> None:
    """Add --uri. `default` tells the user which store is used without it."""
    parser.add_argument("--uri", help=f"the MLflow store (default: {default})")


def _seconds(text: str) -> float:
    with suppress(ValueError):
        seconds = float(text.removesuffix("s"))
        if 0 < seconds < 1e6:
            return seconds
    raise argparse.ArgumentTypeError(f"'{text}' is not a number of seconds above 0")


def add_monitor_file_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that supply what a CSV file from nvidia-smi may lack."""
    columns = "for an nvidia-smi CSV without a header: its columns, as given to --query-gpu"
    parser.add_argument("--columns", metavar="A,B,...", help=columns)
    interval = "for GPU samples without timestamps: the time between two samples"
    parser.add_argument("--interval", type=_seconds, metavar="SECONDS", help=interval)


def _reproduce_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the id of a run or a sweep, or a run directory")
    add("settings", nargs="*", metavar="KEY=VALUE", help="changes to the stored config")
    add_store_option(parser, default="the run's own store, else MLFLOW_TRACKING_URI or ./mlflow.db")
    add("--repo", metavar="URL", help="git repository (default: original folder, ./, or remote)")
    link = "link this path of the run's original folder into the checkout, e.g. git-ignored data"
    add("--link", action="append", default=[], metavar="PATH", help=link)
    add("--strict", action="store_true", help="run nothing if anything differs from the original")
    add("--dry-run", action="store_true", help="only show the command and what differs")
    add("--keep", action="store_true", help="keep the temporary checkout and the job's files in it")


def _import_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_option(parser)
    parser.add_argument("folder", metavar="DIR", type=Path, help="the folder to import (only read)")
    parser.add_argument("--experiment", default="mltrace", help="default: %(default)s")
    parser.add_argument("--dry-run", action="store_true", help="only list what would be done")
    add_monitor_file_options(parser)


def _inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path)
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_monitor_file_options(parser)


# Most commands declare their arguments in `add_arguments` in their own module. These three declare
# them here instead, and cli.py looks them up by the command's name.
ELSEWHERE = {
    "reproduce": _reproduce_arguments,
    "import": _import_arguments,
    "inspect": _inspect_arguments,
}
