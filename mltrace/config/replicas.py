"""One config for each replica of a serve job: its own overrides, then its own interpolations."""

import copy

from omegaconf import DictConfig, OmegaConf

from mltrace.errors import UsageError

_MAX_REPLICAS = 1024


def _overrides(config: DictConfig) -> dict[str | None, object]:
    replicas = config.replicas
    if type(replicas) is int and replicas > _MAX_REPLICAS:
        raise UsageError(f"replicas={replicas} is over the limit of {_MAX_REPLICAS:,}. Lower it.")
    if type(replicas) is int and replicas > 0:
        return {f"replica={n}" if replicas > 1 else None: {} for n in range(replicas)}
    if isinstance(replicas, DictConfig):
        named = OmegaConf.to_container(replicas, resolve=False)
        assert isinstance(named, dict)
        if any(own is not None for own in named.values()):
            return {str(name): own for name, own in named.items() if own is not None}
    raise UsageError("replicas must be a count, or settings by name: replicas.NAME.KEY=VALUE.")


def expand(config: DictConfig) -> dict[str | None, DictConfig]:
    """By the replica's name, which a lone one lacks. Other jobs have one, unchanged."""
    if "replicas" not in config:
        return {None: config}
    overrides = _overrides(config)
    configs, taken = {}, 0
    for index, (name, own) in enumerate(overrides.items()):
        if not isinstance(own, dict):
            raise UsageError(f"replicas.{name} must hold settings: replicas.{name}.KEY=VALUE.")
        if "profiler" in own and own["profiler"] == "none":
            own = {**own, "profiler": None}
        replica = configs[name] = copy.deepcopy(config)
        replica.replicas, replica.replica = len(overrides), index
        for key, port in config.ports.items():
            replica.ports[key] = port + index * config.port_stride
        replica.merge_with(own)
        replica.first_gpu, count = taken, replica.gpus
        taken += count if type(count) is int else count is None
    return configs
