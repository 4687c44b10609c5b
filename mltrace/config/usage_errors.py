"""Turn the errors of Hydra and OmegaConf into one line that names the next step."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from mltrace.errors import UsageError
from mltrace.jobs.kinds import kind_named
from mltrace.jobs.profilers import all_profilers

# The keys that choose a config file from the folder of the same name.
CONFIG_GROUPS = ("experiment", "arm", "server", "profiler")
# The extra of mltrace that installs each plugin of Hydra.
_EXTRAS = {"hydra/launcher/submitit": "slurm", "hydra/sweeper/optuna": "optuna"}


def keys_of(job: str) -> list[str]:
    """Return the top-level config keys of a kind of job."""
    return [field.name for field in fields(kind_named(job).schema)]


def profiler_choices() -> str:
    """Return the settings that choose a profiler, for use in a message."""
    return " or ".join(f"profiler={name}" for name in all_profilers())


def unknown_key(key: str, job: str) -> str:
    """Return the message for a key that the job does not have."""
    if key.startswith("profiler."):
        return f"There is no key '{key}'. Add {profiler_choices()}, and see --help for its keys."
    similar = difflib.get_close_matches(key, [*keys_of(job), *CONFIG_GROUPS], n=1)
    advice = "See --help for the keys."
    if similar and similar[0] != key:
        advice = f"Did you mean {similar[0]}?"
    if "." not in key:
        advice += f" A flag for the script is args.{key}=VALUE."
    return f"There is no key '{key}'. {advice}"


def _missing_file(error: MissingConfigException) -> str:
    for plugin, extra in _EXTRAS.items():
        is_wanted = (error.missing_cfg_file or "").startswith(plugin)
        is_installed = plugin.rpartition("/")[2] in str(error.options)
        if is_wanted and not is_installed:
            return f"A Hydra plugin is missing. Install mltrace with its extra [{extra}]."
    options = f" Choose from: {', '.join(error.options)}." if error.options else ""
    return f"There is no {error.missing_cfg_file}.yaml.{options} Or pass --config-dir DIR."


def _message(error: Exception, job: str) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    text = str(cause).strip()
    first_line = text.partition("\n")[0].rstrip(".")
    if isinstance(error, MissingConfigException):
        return _missing_file(error)
    if isinstance(error, OverrideParseException):
        return f"Cannot parse {error.override}. Quote the value twice: \"KEY='VALUE'\"."
    if isinstance(error, yaml.YAMLError):
        return f"A recipe is not valid YAML: {' '.join(text.split())}. Fix the file."
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        if re.search(r"Key '.*' (is )?not in", first_line):
            return unknown_key(cause.full_key, job)
        return f"{cause.full_key}: {first_line}. Correct its value."
    return f"{first_line}. See --help."


@contextmanager
def as_usage_errors(job: str) -> Iterator[None]:
    """Raise UsageError for any mistake that the block finds in the job's config."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UsageError(_message(error, job)) from error
