"""Hydra's and OmegaConf's errors, as one line that names the next step."""

import difflib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from mltrace.errors import UsageError
from mltrace.jobs.common import JobConfig

GROUPS = ("experiment", "arm", "server", "profiler")
_EXTRAS = {"hydra/launcher/submitit": "slurm", "hydra/sweeper/optuna": "optuna"}


def unknown_key(key: str, known: Sequence[str]) -> str:
    if key.startswith("profiler.") and "profiler" in known:
        return f"There is no key '{key}'. Add profiler=ncu, and see --help for its keys."
    close = difflib.get_close_matches(key, [*known, *GROUPS], n=1)
    advice = (
        f"Did you mean {close[0]}?" if close and close[0] != key else "See --help for the keys."
    )
    flag = "" if "." in key else f" A flag for the script is args.{key}=VALUE."
    return f"There is no key '{key}'. {advice}{flag}"


def _explain(error: Exception, schema: type[JobConfig]) -> str:
    """One line, where Hydra gives a paragraph."""
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    text = str(cause).strip()
    line = text.partition("\n")[0].rstrip(".")
    if isinstance(error, MissingConfigException):
        for plugin, extra in _EXTRAS.items():
            asked = (error.missing_cfg_file or "").startswith(plugin)
            if asked and plugin.rpartition("/")[2] not in str(error.options):
                return f"A plugin of Hydra's is missing. Install mltrace with its extra [{extra}]."
        options = f" Choose from: {', '.join(error.options)}." if error.options else ""
        return f"There is no {error.missing_cfg_file}.yaml.{options} Or pass --config-dir DIR."
    if isinstance(error, OverrideParseException):
        return f"Cannot parse {error.override}. Quote the value twice: \"KEY='VALUE'\"."
    if isinstance(error, yaml.YAMLError):
        return f"A recipe is not valid YAML: {' '.join(text.split())}. Fix the file."
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        if re.search(r"Key '.*' (is )?not in", line):
            return unknown_key(cause.full_key, [field.name for field in fields(schema)])
        return f"{cause.full_key}: {line}. Correct its value."
    return f"{line}. See --help."


@contextmanager
def explained(schema: type[JobConfig]) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UsageError(_explain(error, schema)) from error
