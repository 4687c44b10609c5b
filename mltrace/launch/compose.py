"""From a command line to the resolved config of every point, by Hydra's rules.

All points are composed before the first starts, so that a slip in the last costs no GPU time.
"""

import difflib
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mltrace.errors import UsageError
from mltrace.jobs.attention import has_gpu
from mltrace.jobs.common import JobConfig
from mltrace.launch import replicas
from mltrace.launch.arguments import Arguments

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_GROUPS = ("experiment", "arm", "server", "profiler")
_OVERRIDE = re.compile(r"\+{0,2}((replicas\.[^.=]+\.)?([^=]+))=(.*)", re.DOTALL)
_PASSED_ON = re.compile(
    r"(args|env|tags|paths|patterns|torchrun|client\.args|client\.env|profiler\.args)\."
)
_OPEN = re.compile(r"(vars|ports|client\.args\.body)\.")
# Text that is all brackets, commas and spaces, which Hydra's grammar would claim.
_VERBATIM = re.compile(r"patterns\..*|profiler\.kernel|(server|client)\.command")
_PLAIN = re.compile(r"(\[?)([\w.+\-]+(?:,[\w.+\-]+)*)(\]?)")


@dataclass(frozen=True)
class Composed:
    config: JobConfig
    # The overrides that tell this point from the others of its sweep, as (key, value).
    swept: list[tuple[str, str]]
    replica: str | None


def _opened(override: str) -> str:
    """Let the open maps take new keys without `+`, and their numbers stay as they were typed."""
    match = _OVERRIDE.fullmatch(override)
    if match is None or override.startswith("~"):
        return override
    key, replica, inner, value = match.groups()
    is_list = inner.endswith(".command") and value.startswith("[")
    if (
        _VERBATIM.fullmatch(inner)
        and value[:1] not in ("'", '"')
        and not is_list
        and value != "null"
    ):
        value = "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + (m[2] and r"\'"), value) + "'"
    elif _OPEN.match(inner):
        return f"++{key}={value}"
    elif _PASSED_ON.match(inner) and (plain := _PLAIN.fullmatch(value)):
        items = (item if item == "null" else f"'{item}'" for item in plain[2].split(","))
        value = plain[1] + ",".join(items) + plain[3]
    prefix = "++" if replica or _PASSED_ON.match(inner) else override[: match.start(1)]
    return f"{prefix}{key}={value}"


def _axes(overrides: Sequence[str]) -> dict[str, list[str]]:
    """Each key's overrides: several where it is swept. A later mention of a key wins."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    axes = {}
    for override in parser.parse_overrides(list(map(_opened, overrides))):
        key = override.key_or_group
        if not override.is_sweep_override():
            axes[key] = [str(override.input_line)]
        elif override.is_discrete_sweep():
            values = override.sweep_string_iterator()
            axes[key] = [f"{override.get_key_element()}={value}" for value in values]
        if not axes.get(key):
            raise UsageError(f"{override.input_line} gives no list of values. Write {key}=A,B,C.")
    return axes


def _search_path(arguments: Arguments) -> list[Path]:
    folders = [folder.resolve() for folder in (*arguments.config_dirs, Path("conf"))]
    folders = [folder for folder in dict.fromkeys(folders) if folder.is_dir() and folder != CONF]
    for folder, group in itertools.product(folders, _GROUPS):
        for own in (folder / group).glob("*.yaml"):
            shipped = CONF / group / own.name
            chosen = any(own.stem in override for override in arguments.overrides)
            if chosen and shipped.exists() and shipped.read_bytes() != own.read_bytes():
                raise UsageError(
                    f"{own} has the name of a file that ships with mltrace. Rename it."
                )
    return folders


@contextmanager
def _hydra(job: str, folders: Sequence[Path]) -> Iterator[None]:
    """As initialize_config_dir, which takes only one folder."""
    version.setbase("1.3")
    search_path = create_config_search_path(str(CONF))
    for folder in folders:
        search_path.prepend("user", f"file://{folder}", SearchPathQuery(provider="schema"))
    Hydra.create_main_hydra2(job, search_path)
    try:
        yield
    finally:
        GlobalHydra.instance().clear()


def _missing(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _missing(item, f"{key}.{name}" if key else name)
    elif value == "???":
        yield key


def _instances(config: DictConfig, schema: type[JobConfig]) -> dict[str | None, JobConfig]:
    known = [field.name for field in fields(schema)]
    if unknown := [str(key) for key in config if key not in (*known, "hydra")]:
        raise UsageError(_unknown_key(unknown[0], known))
    job = OmegaConf.masked_copy(config, known)
    if missing := sorted(_missing(OmegaConf.to_container(job))):
        settings = " ".join(f"{key}=..." for key in missing)
        raise UsageError(f"Required settings are missing. Add: {settings}")
    OmegaConf.set_struct(config, False)
    del config["hydra"]
    OmegaConf.set_struct(config, None)
    return {
        name: cast(JobConfig, OmegaConf.to_object(replica))
        for name, replica in replicas.expand(config).items()
    }


def _expand(job: str, schema: type[JobConfig], arguments: Arguments) -> list[list[Composed]]:
    composed: dict[tuple[str, ...], DictConfig] = {}

    def config_of(overrides: Sequence[str]) -> DictConfig:
        key = tuple(overrides)
        if key not in composed:
            composed[key] = compose(job, list(overrides), return_hydra_config=True)
        return composed[key]

    axes = _axes(arguments.overrides)
    hydra = config_of([values[0] for values in axes.values()]).hydra
    for plugin in ("launcher", "sweeper"):
        if (choice := hydra.runtime.choices[f"hydra/{plugin}"]) != "basic":
            raise UsageError(f"This release cannot use hydra/{plugin}={choice}. Leave it out.")
    if arguments.multirun or hydra.mode == RunMode.MULTIRUN:
        axes = _axes([f"{k}={v}" for k, v in (hydra.sweeper.params or {}).items()]) | axes
    elif swept := [key for key, values in axes.items() if len(values) > 1]:
        raise UsageError(
            f"{swept[0]} has several values. Add -m to sweep them; or write a list as "
            f"{swept[0]}=[A,B], and text as \"{swept[0]}='A,B'\"."
        )
    points = []
    for overrides in itertools.product(*axes.values()):
        chosen = zip(axes.items(), overrides, strict=True)
        differing = [(k, o.partition("=")[2].strip("'\"")) for (k, v), o in chosen if len(v) > 1]
        config = config_of(overrides)
        del composed[overrides]
        instances = _instances(config, schema)
        points.append([Composed(one, differing, name) for name, one in instances.items()])
    return points


def _unknown_key(key: str, known: Sequence[str]) -> str:
    if key.startswith("profiler.") and "profiler" in known:
        return f"There is no key '{key}'. Add profiler=ncu, and see --help for its keys."
    close = difflib.get_close_matches(key, [*known, *_GROUPS], n=1)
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
        options = f" Choose from: {', '.join(error.options)}." if error.options else ""
        return f"There is no {error.missing_cfg_file}.yaml.{options} Or pass --config-dir DIR."
    if isinstance(error, OverrideParseException):
        return f"Cannot parse {error.override}. Quote the value twice: \"KEY='VALUE'\"."
    if isinstance(error, yaml.YAMLError):
        return f"A recipe is not valid YAML: {' '.join(text.split())}. Fix the file."
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        if re.search(r"Key '.*' (is )?not in", line):
            return _unknown_key(cause.full_key, [field.name for field in fields(schema)])
        return f"{cause.full_key}: {line}. Correct its value."
    return f"{line}. See --help."


def _gpu_or_cpu(on_gpu: object, on_cpu: object, *, _root_: DictConfig) -> object:
    return on_gpu if has_gpu(_root_.gpus, _root_.env) else on_cpu


def points(job: str, schema: type[JobConfig], arguments: Arguments) -> list[list[Composed]]:
    """Each point is a list of what runs at once: its replicas, or its one job."""
    ConfigStore.instance().store(f"{job}_schema", schema)
    OmegaConf.register_new_resolver("gpu_or_cpu", _gpu_or_cpu, replace=True)
    try:
        with warnings.catch_warnings(), _hydra(job, _search_path(arguments)):
            warnings.simplefilter("ignore")
            return _expand(job, schema, arguments)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UsageError(_explain(error, schema)) from error
    except AssertionError as error:
        # How OmegaConf answers a key under one that is null.
        keys = [word.partition("=")[0] for word in arguments.overrides if "profiler." in word]
        if not keys:
            raise
        raise UsageError(f"{keys[0]} needs a profiler. Add profiler=ncu.") from error
