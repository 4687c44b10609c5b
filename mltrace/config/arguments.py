"""The command line of a job."""

import argparse
import re
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from mltrace.errors import UsageError

_ABOUT = {
    "train": "Run a training script under torchrun; without script=, a small language model.",
    "serve": "Start replicas of a server, run a client against each, and stop them.",
    "attention": "Time attention kernels over a grid of shapes, and check its coverage.",
    "run": "Run any command, given after `--`.",
}

_OWN_FLAGS = ("--multirun", "--config-dir", "--cfg", "--resolve", "--help")
_LIST = re.compile(r"[\w.+\-]+(,[\w.+\-]+)+")


@dataclass(frozen=True)
class Arguments:
    overrides: list[str]
    multirun: bool
    config_dirs: list[Path]
    show_config: bool
    command: list[str]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[:1].upper()}{message[1:]}. See `{self.prog} --help`.")


def _split(text: str, what: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{what}: {error}. Check its quotes.") from None


def _setting(key: str, value: str) -> list[str]:
    """A,B sweeps, except in a variable, where it is as likely a list of devices."""
    if not _LIST.fullmatch(value):
        return [f"{key}={value}"]
    return [f"{key}='{value}'"] if key.startswith("env.") else ["-m", f"{key}={value}"]


def unpacked(argv: Sequence[str]) -> list[str]:
    """`mlflow run` passes `--overrides=TEXT`, and then `--KEY VALUE` for each other -P."""
    end = argv.index("--") if "--" in argv else len(argv)
    at = next((n for n in range(end) if argv[n].partition("=")[0] == "--overrides"), None)
    if at is None:
        return list(argv)
    rest = list(argv[at + 1 : end])
    text = argv[at].partition("=")[2] if "=" in argv[at] or not rest else rest.pop(0)
    inner = [*_split(text, "--overrides"), "--"]
    words, command = [*argv[:at], *inner[: inner.index("--")]], inner[inner.index("--") + 1 : -1]
    while rest:
        word = rest.pop(0)
        if not (word.startswith("--") and rest) or word.partition("=")[0] in _OWN_FLAGS:
            words.append(word)
        elif word == "--command":
            command += _split(rest.pop(0), "command")
        else:
            # Last, so that it wins: MLflow has logged it as a param already.
            words += _setting(word[2:], rest.pop(0))
    command += argv[end + 1 :]
    return words + (["--", *command] if command else [])


def parse(job: str, argv: Sequence[str], conf: Path) -> Arguments:
    words, command = unpacked(argv), []
    if "--" in words:
        if job != "run":
            raise UsageError("Only `mltrace run` takes a command. Pass flags as args.NAME=VALUE.")
        words, command = words[: words.index("--")], words[words.index("--") + 1 :]
    files = (conf / f"{job}.yaml", conf / "common.yaml")
    keys = "\n".join(path.read_text().split("\n\n", 1)[1] for path in files)
    ncu_keys = (conf / "profiler" / "ncu.yaml").read_text().split("\n\n", 1)[1]
    keys += f"\n# With profiler=ncu:\nprofiler:\n{textwrap.indent(ncu_keys, '  ')}"
    parser = _Parser(
        f"mltrace {job}",
        usage="%(prog)s [-m] [KEY=VALUE...]" + (" -- COMMAND..." if job == "run" else ""),
        description=_ABOUT[job],
        epilog=f"keys and their defaults:\n\n{keys}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="in Hydra's syntax")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over KEY=A,B,C")
    parser.add_argument(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="look for recipes in DIR/experiment/, as in ./conf/experiment/",
    )
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config and run nothing")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--overrides", metavar="TEXT", help="all the arguments as one string")
    parsed = parser.parse_intermixed_args(words)
    for folder in parsed.config_dir:
        if not folder.is_dir():
            parser.error(f"--config-dir {folder} is not a folder")
    for word in parsed.settings:
        if "=" not in word and not word.startswith("~"):
            hint = " Put the command after `--`." if job == "run" else ""
            raise UsageError(f"'{word}' is not KEY=VALUE.{hint or f' See `{parser.prog} --help`.'}")
    return Arguments(parsed.settings, parsed.multirun, parsed.config_dir, bool(parsed.cfg), command)
