"""Hold a point's config unresolved, and resolve it where and when the point runs.

A config can refer to its GPUs and ports, as in ${ports.http}. These are known only once the point
has its place on a machine, so the same draft is resolved again for that Placement.
"""

import copy
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from omegaconf import DictConfig, Node, OmegaConf

from mltrace.comparison.verdict import AUTO, LOOKS
from mltrace.config import hydra_internals, references
from mltrace.config.overrides import check_run_count, parse_word
from mltrace.config.usage_errors import as_usage_errors, keys_of, unknown_key
from mltrace.errors import UsageError
from mltrace.jobs.common import JobConfig
from mltrace.jobs.context import has_gpu
from mltrace.jobs.kinds import kind_named
from mltrace.jobs.values import leaves, words
from mltrace.probes import visible

_MAX_REPLICAS = 1024
# The keys that take values of several types, so that their schema cannot convert a text.
_UNTYPED_KEY = re.compile(r"compile|resume|client\.args\.body\..*")
_UNLESS = re.compile(r"\$\{unless:\w+,(.*)\}")
# The configs that run at the same time, by replica name. A job that runs alone has the name None.
Replicas = dict[str | None, JobConfig]


@dataclass(frozen=True)
class Placement:
    """The GPUs and ports that a point is given when it starts. The defaults change nothing."""

    # The GPUs, named as in CUDA_VISIBLE_DEVICES.
    gpus: Sequence[str] = ()
    # For torch.distributed on one node.
    master_port: int | None = None
    # For the rendezvous of a job on several nodes.
    nodes_port: int | None = None
    # This is added to all the ports of a server.
    port_offset: int = 0

    def apply(self, job: str, config: DictConfig) -> DictConfig:
        """Return a copy of the unresolved config that has these GPUs and ports."""
        config = copy.deepcopy(config)
        if self.gpus:
            config.env[visible.VARIABLE] = ",".join(self.gpus)
            if kind_named(job).takes_command:
                config.gpus = len(self.gpus)
        if self.master_port:
            # torchrun reads the second name. A value that the user has set stays.
            for name in ("MASTER_PORT", "PET_MASTER_PORT"):
                if name not in config.env:
                    config.env[name] = self.master_port
        if self.nodes_port:
            config.nodes.port = self.nodes_port
        if self.port_offset:
            config.ports = {name: port + self.port_offset for name, port in config.ports.items()}
        return config


def _register_gpu_or_cpu(elsewhere: bool) -> None:
    """Define ${gpu_or_cpu:A,B}. A job for another machine is assumed to find a GPU there."""

    def gpu_or_cpu(on_gpu: object, on_cpu: object, *, _root_: DictConfig) -> object:
        uses_gpu = _root_.gpus != 0 if elsewhere else has_gpu(_root_.gpus, _root_.env)
        return on_gpu if uses_gpu else on_cpu

    OmegaConf.register_new_resolver("gpu_or_cpu", gpu_or_cpu, replace=True)


def _unresolved(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config))


def _references(config: DictConfig) -> references.References:
    return references.find(_unresolved(config))


def _unless(key: str, default: object, *, _node_: Node, _root_: DictConfig) -> object:
    """Resolve ${unless:KEY,DEFAULT}. A key that is searched, or referred to, keeps its default."""
    own = hydra_internals.key_of(_node_)
    if _root_[key] is None or _root_.search.key == own:
        return default
    return default if references.following(_references(_root_), [own]) else None


OmegaConf.register_new_resolver("unless", _unless, replace=True)


def unset_defaults(written: references.References) -> dict[str, str]:
    """Return the default of each key that was left as ${unless:KEY,DEFAULT}."""
    matches = {key: _UNLESS.fullmatch(str(value)) for key, value in written.items()}
    return {key: match[1] for key, match in matches.items() if match}


def _with_typed_vars(config: DictConfig) -> DictConfig:
    """Give a var such as False or 0.70, which is kept as text, its type where a key needs one."""
    for key, value in _references(config).items():
        if _UNTYPED_KEY.fullmatch(key) and str(value).startswith("${vars."):
            text = OmegaConf.select(config, key)
            if isinstance(text, str) and re.fullmatch(r"[\w.+\-]+", text, re.ASCII):
                config = copy.deepcopy(config)
                OmegaConf.update(config, key, parse_word(f"key={text}").value())
    return config


def _replica_settings(replicas: object) -> dict[str | None, object]:
    """Return each replica's own settings by its name, given the value of the key `replicas`."""
    if type(replicas) is int and replicas > _MAX_REPLICAS:
        raise UsageError(f"replicas={replicas} is over the limit of {_MAX_REPLICAS:,}. Lower it.")
    if type(replicas) is int and replicas > 0:
        return {None: {}} if replicas == 1 else {f"replica={n}": {} for n in range(replicas)}
    if isinstance(replicas, DictConfig):
        named = _unresolved(replicas)
        # replicas.NAME=null removes one of a recipe's replicas.
        if any(settings is not None for settings in named.values()):
            return {str(name): settings for name, settings in named.items() if settings is not None}
    raise UsageError("replicas must be a count, or settings by name: replicas.NAME.KEY=VALUE.")


def _replica_configs(config: DictConfig) -> dict[str | None, DictConfig]:
    """Return one config for each replica, by its name. A job or a lone replica has no name."""
    if "replicas" not in config:
        return {None: config}
    all_settings = _replica_settings(config.replicas)
    configs = {}
    gpus_taken = 0
    for index, (name, settings) in enumerate(all_settings.items()):
        if not isinstance(settings, dict):
            raise UsageError(f"replicas.{name} must hold settings: replicas.{name}.KEY=VALUE.")
        if settings.get("profiler") == "none":
            settings["profiler"] = None
        replica = copy.deepcopy(config)
        replica.replicas = len(all_settings)
        replica.replica = index
        for key, port in config.ports.items():
            replica.ports[key] = port + index * config.port_stride
        replica.merge_with(settings)
        replica.first_gpu = gpus_taken
        # A replica with a list of GPU ids takes none from the shared ones.
        if replica.gpus is None:
            gpus_taken += 1
        elif type(replica.gpus) is int:
            gpus_taken += replica.gpus
        configs[name] = replica
    return configs


@dataclass(frozen=True, eq=False)
class Draft:
    """A point's composed config, in which the ${...} references are not yet resolved."""

    job: str
    config: DictConfig
    # The overrides that tell this point from the others of its sweep, as (key, value).
    swept: list[tuple[str, str]]
    # The same in Hydra's syntax, as KEY=VALUE for each key.
    chosen: Mapping[str, str]
    # The words after `--`.
    command: Sequence[str]
    # hydra.launcher, resolved. It is empty if the point runs on this machine.
    launcher: dict[str, Any]
    # For each swept key: which of its values the point has, counted from 1.
    positions: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        OmegaConf.set_struct(self.config, False)
        self.config.pop("hydra", None)
        OmegaConf.set_struct(self.config, None)
        known_keys = keys_of(self.job)
        for key in self.config:
            if key not in known_keys:
                raise UsageError(unknown_key(str(key), self.job))
        # A recipe requires a key by giving it the value ???.
        missing = sorted(key for key, value in leaves(_unresolved(self.config)) if value == "???")
        if missing:
            settings = " ".join(f"{key}=..." for key in missing)
            raise UsageError(f"Required settings are missing. Add: {settings}")

    def multipliers(self) -> dict[str, int]:
        """Return the point's repeats and replicas, whose product is its number of runs.

        A value that is not a count is taken as 1 here. Resolving the point reports it.
        """
        counts = {}
        for key in ("repeats", "replicas"):
            value = OmegaConf.select(self.config, key, throw_on_resolution_failure=False)
            if isinstance(value, DictConfig):
                value = sum(settings is not None for _, settings in value.items_ex(resolve=False))
            if value == AUTO:
                value = LOOKS[-1]
            counts[key] = max(value, 1) if isinstance(value, int) else 1
        return counts

    def references_of(self, replica: str | None) -> references.References:
        """Return the references in the config of a replica, or of the job."""
        found = _references(_replica_configs(self.config)[replica])
        if "command" in found and self.command:
            start, rest = found["command"], self.command
            if isinstance(start, list):
                found["command"] = [*start, *map(references.escaped, rest)]
            else:
                found["command"] = f"{start} {references.escaped(shlex.join(rest))}"
        return found

    def resolve(self, placement: Placement | None = None, elsewhere: bool = False) -> Replicas:
        """Return the typed configs, with the GPUs and ports of the placement if there is one.

        `elsewhere` means that they will run on another machine, whose GPUs are not known yet.
        """
        _register_gpu_or_cpu(elsewhere)
        with as_usage_errors(self.job):
            config = placement.apply(self.job, self.config) if placement else self.config
            resolved: Any = {
                name: OmegaConf.to_object(_with_typed_vars(replica))
                for name, replica in _replica_configs(config).items()
            }
        # A replica can have its own count of repeats.
        repeats = max(typed.first_repeats for typed in resolved.values())
        check_run_count(repeats * len(resolved), "Lower repeats.")
        if kind_named(self.job).takes_command:
            # The words are added after resolving, so that a ${NAME} in them is left to the shell.
            for typed in resolved.values():
                typed.command = [*words(typed.command, "command"), *self.command]
        return cast(Replicas, resolved)
