"""`mltrace compare`: compare the arms of runs or sweeps, and optionally fail on a regression."""

import argparse
from contextlib import suppress
from pathlib import Path

from mltrace.comparison.compare import Comparison
from mltrace.comparison.history import History
from mltrace.comparison.view import all_views
from mltrace.console import say, show
from mltrace.errors import UsageError
from mltrace.finding import names
from mltrace.managing.compare import compare_named, history_of
from mltrace.options import add_store_option
from mltrace.record.model import MIN_EFFECT_PCT
from mltrace.report import forms, history


def _percentage(text: str) -> float:
    """Turn "5%" into 0.05. The sign is required, because a bare 0.05 could mean 5% or 0.05%."""
    with suppress(ValueError):
        if text.endswith("%") and 0 <= float(text[:-1]) < 1e6:
            return float(text[:-1]) / 100
    raise argparse.ArgumentTypeError(f"'{text}' is not a percentage; write it as 5%")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_option(parser)
    add = parser.add_argument
    files = "".join(f"{view.file_kind}s, or " for view in all_views() if view.file_kind)
    add("runs", nargs="*", metavar="RUNS", help=f"{files}sweeps or runs as {names.HELP}")
    add("--filter", help="runs in the store, in MLflow's syntax: \"params.bs = '32'\"")
    about = "default: the job's speed. Of several, the first is shown, and all count in the gate"
    add("--metric", action="append", default=[], help=about)
    about = "for a metric that mltrace does not know; give it once, or once for each --metric"
    add("--better", action="append", default=[], choices=["higher", "lower"], help=about)
    add("--baseline", metavar="ARM", help="default: the first")
    about = "the smallest difference that counts as better or worse (default: %(default)s)"
    add("--min-effect", type=_percentage, default=f"{MIN_EFFECT_PCT:g}%", metavar="N%", help=about)
    about = "exit 1 if an arm is worse by more than this, is not ok, or fails its check"
    add("--max-regression", type=_percentage, metavar="N%", help=about)
    about = "follow each job through time, and name the commits at which its level changed"
    add("--history", action="store_true", help=about)
    add("--html", type=Path, metavar="FILE", help="also write a report")
    group = parser.add_mutually_exclusive_group()
    for name in ("json", "markdown", "csv"):
        about = f"print the table as {name}"
        group.add_argument(f"--{name}", dest="form", action="store_const", const=name, help=about)
    parser.set_defaults(form="text")


def run(args: argparse.Namespace) -> int:
    """Print the comparison. Return 1 if --max-regression was given and is not met."""
    if args.html and args.html.is_dir():
        raise UsageError(f"--html {args.html} is a folder. Name a file.")
    if args.history and args.baseline:
        raise UsageError("A history has no baseline. Leave --baseline out.")
    options = {
        "min_effect": args.min_effect,
        "metrics": args.metric,
        "directions": args.better,
        "max_regression": args.max_regression,
        "html": args.html,
    }
    result: Comparison | History
    if args.history:
        result = history_of(args.runs, args.filter, args.uri, **options)
    else:
        # A gate, or a comment on a pull request, is about a change of the code.
        of_code = args.max_regression is not None or args.form == "markdown"
        options |= {"baseline": args.baseline, "of_code": of_code}
        result = compare_named(args.runs, args.filter, args.uri, **options)
    show(getattr(history if args.history else forms, f"as_{args.form}")(result))
    failures = result.gate.reasons if result.gate else []
    for failure in failures:
        say(f"--max-regression {100 * args.max_regression:g}%: {failure}.")
    return 1 if failures else 0
