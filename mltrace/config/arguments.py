"""Parse the command line of a job, and write its --help."""

import argparse
import re
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from mltrace.errors import UsageError
from mltrace.jobs.kinds import kind_named
from mltrace.jobs.profilers import all_profilers
from mltrace.record.params import CONF

_OWN_FLAGS = ("--multirun", "--config-dir", "--cfg", "--json", "--help")
_COMMA_LIST = re.compile(r"[\w.+\-]+(,[\w.+\-]+)+")


@dataclass(frozen=True)
class Arguments:
    """The command line of a job."""

    overrides: Sequence[str]
    multirun: bool = False
    config_dirs: Sequence[Path] = ()
    show_config: bool = False
    # The words after `--`.
    command: Sequence[str] = ()
    as_json: bool = False


class _Parser(argparse.ArgumentParser):
    """A parser that raises UsageError, where argparse would print its usage and exit."""

    def format_help(self) -> str:
        keys = f"{_documented_keys(self.prog.split()[-1])}\n{_documented_keys('common')}"
        for name in all_profilers():
            own_keys = textwrap.indent(_documented_keys(f"profiler/{name}"), "  ")
            keys += f"\n# With profiler={name}:\nprofiler:\n{own_keys}"
        self.epilog = f"keys and their defaults:\n\n{keys}"
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[:1].upper()}{message[1:]}. See `{self.prog} --help`.")


def _shell_words(text: str, source: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{source}: {error}. Check its quotes.") from None


def _split_off_command(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the words before the first `--`, and those after it."""
    end = words.index("--") if "--" in words else len(words)
    return list(words[:end]), list(words[end + 1 :])


def _parameter_words(key: str, value: str) -> list[str]:
    """Return the arguments for one parameter of `mlflow run`.

    A,B starts a sweep, except in an environment variable, where it may well be a list of devices.
    """
    if not _COMMA_LIST.fullmatch(value):
        return [f"{key}={value}"]
    return [f"{key}='{value}'"] if key.startswith("env.") else ["-m", f"{key}={value}"]


def unpacked(argv: Sequence[str]) -> list[str]:
    """Turn the arguments that `mlflow run` passes into those that a person would type.

    MLflow passes `--overrides=TEXT`, and then `--KEY VALUE` for each other -P. A command line
    without --overrides is returned as it is.
    """
    options, last_words = _split_off_command(argv)
    names = [word.partition("=")[0] for word in options]
    if "--overrides" not in names:
        return list(argv)
    position = names.index("--overrides")
    flag, *rest = options[position:]
    text = rest.pop(0) if flag == "--overrides" and rest else flag.partition("=")[2]
    words, command = _split_off_command(_shell_words(text, "--overrides"))
    while rest:
        word = rest.pop(0)
        if not (word.startswith("--") and rest) or word.partition("=")[0] in _OWN_FLAGS:
            words.append(word)
        elif word == "--command":
            command += _shell_words(rest.pop(0), "command")
        else:
            # It goes last so that it wins, as MLflow has already logged it as a param.
            words += _parameter_words(word[2:], rest.pop(0))
    command += last_words
    return options[:position] + words + (["--", *command] if command else [])


def _documented_keys(name: str) -> str:
    """Return a shipped config file from its second paragraph on, or "" if there is no such file."""
    path = CONF / f"{name}.yaml"
    return path.read_text().partition("\n\n")[2] if path.exists() else ""


def _parser(job: str) -> _Parser:
    kind = kind_named(job)
    parser = _Parser(
        f"mltrace {job}",
        usage="%(prog)s [-m] [--json] [KEY=VALUE...]"
        + (" -- COMMAND..." if kind.takes_command else ""),
        description=kind.description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="in Hydra's syntax")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over KEY=A,B,C")
    about = "look for recipes in DIR/experiment/, as in ./conf/experiment/"
    parser.add_argument(
        "-cd", "--config-dir", action="append", default=[], type=Path, metavar="DIR", help=about
    )
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config and run nothing")
    about = "print what `mltrace compare --json` would, and all else to standard error"
    parser.add_argument("--json", action="store_true", help=about)
    parser.add_argument("--overrides", metavar="TEXT", help="all the arguments as one string")
    return parser


def check_settings(words: Sequence[str], advice: str) -> None:
    """Raise UsageError if a word is neither KEY=VALUE nor Hydra's ~KEY."""
    for word in words:
        if "=" not in word and not word.startswith("~"):
            raise UsageError(f"'{word}' is not KEY=VALUE. {advice}")


def parse(job: str, argv: Sequence[str]) -> Arguments:
    """Parse the words after `mltrace JOB`."""
    words, takes_command = unpacked(argv), kind_named(job).takes_command
    if "--" in words and not takes_command:
        raise UsageError("Only `mltrace run` takes a command. Pass flags as args.NAME=VALUE.")
    options, command = _split_off_command(words)
    parser = _parser(job)
    parsed = parser.parse_intermixed_args(options)
    for folder in parsed.config_dir:
        if not folder.is_dir():
            parser.error(f"--config-dir {folder} is not a folder")
    advice = "Put the command after `--`." if takes_command else f"See `{parser.prog} --help`."
    check_settings(parsed.settings, advice)
    return Arguments(
        overrides=parsed.settings,
        multirun=parsed.multirun,
        config_dirs=parsed.config_dir,
        show_config=bool(parsed.cfg),
        command=command,
        as_json=parsed.json,
    )
