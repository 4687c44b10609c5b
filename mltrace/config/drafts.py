"""A point's config before it is resolved, which is done where and when the point runs."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from mltrace.config import replicas
from mltrace.config.limits import check_runs
from mltrace.config.usage_errors import explained, unknown_key
from mltrace.errors import UsageError
from mltrace.jobs.attention import has_gpu
from mltrace.jobs.common import JobConfig, words
from mltrace.jobs.kinds import KINDS
from mltrace.jobs.run import RunConfig


def _missing(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _missing(item, f"{key}.{name}" if key else name)
    elif value == "???":
        yield key


def _register_resolver(elsewhere: bool) -> None:
    def gpu_or_cpu(on_gpu: object, on_cpu: object, *, _root_: DictConfig) -> object:
        gpu = _root_.gpus != 0 if elsewhere else has_gpu(_root_.gpus, _root_.env)
        return on_gpu if gpu else on_cpu

    OmegaConf.register_new_resolver("gpu_or_cpu", gpu_or_cpu, replace=True)


@dataclass(frozen=True, eq=False)
class Draft:
    job: str
    config: DictConfig
    # The overrides that tell this point from the others of its sweep, as (key, value).
    swept: list[tuple[str, str]]
    # The words after `--`.
    command: list[str]
    # hydra.launcher, resolved.
    launcher: dict[str, Any]

    def __post_init__(self) -> None:
        known = [field.name for field in fields(KINDS[self.job].schema)]
        if unknown := [str(key) for key in self.config if key not in (*known, "hydra")]:
            raise UsageError(unknown_key(unknown[0], known))
        OmegaConf.set_struct(self.config, False)
        self.config.pop("hydra", None)
        OmegaConf.set_struct(self.config, None)
        if missing := sorted(_missing(OmegaConf.to_container(self.config))):
            settings = " ".join(f"{key}=..." for key in missing)
            raise UsageError(f"Required settings are missing. Add: {settings}")

    def multipliers(self) -> dict[str, int]:
        """Return the point's repeats and replicas, whose product is its number of runs.

        A value that is no count is taken as 1 here. Resolving the point reports it.
        """
        found = {}
        for key in ("repeats", "replicas"):
            value = OmegaConf.select(self.config, key, throw_on_resolution_failure=False)
            if isinstance(value, DictConfig):
                value = sum(own is not None for _, own in value.items_ex(resolve=False))
            found[key] = max(value, 1) if isinstance(value, int) else 1
        return found

    def resolve(
        self, changes: Mapping[str, object] | None = None, elsewhere: bool = False
    ) -> dict[str | None, JobConfig]:
        """What runs at once: each replica by its name, or the one job. `changes` are dotted."""
        _register_resolver(elsewhere)
        config = copy.deepcopy(self.config) if changes else self.config
        with explained(KINDS[self.job].schema):
            for key, value in (changes or {}).items():
                OmegaConf.update(config, key, value, force_add=True)
            resolved = {
                name: cast(JobConfig, OmegaConf.to_object(replica))
                for name, replica in replicas.expand(config).items()
            }
        # A replica can have a count of repeats of its own.
        repeats = max(one.repeats for one in resolved.values())
        check_runs(repeats * len(resolved), "Lower repeats.")
        for one in resolved.values():
            if isinstance(one, RunConfig):
                # Added after resolving, so that a shell's ${NAME} in it is left to the shell.
                one.command = [*words(one.command, "command"), *self.command]
        return resolved
