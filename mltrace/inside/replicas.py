"""Find into how many different parts the ranks divide a step's data. Some may share a batch."""

from __future__ import annotations

import math
import re
from typing import Any

from . import records, torch_internals
from .hooks import Call
from .models import layers_of

# The names of a device mesh's dimensions along which ranks get the same samples. Along the second
# kind, each rank may be given only a part of each sequence.
_WHOLE = re.compile(r"(tp|pp|mp|tensor|model|pipe|pipeline)([_ -]?(model.)?parallel\w*)?", re.I)
_PARTS = re.compile(r"(cp|sp|context|seq|sequence|ulysses|ring)([_ -]?parallel\w*)?", re.I)
_DATA = re.compile(r"(dp|ddp|fsdp|data|batch|replicate|shard)([_ -]\w+)?", re.I)
# The size of each named dimension of the process's meshes.
_dimensions: dict[str, int] = {}


def mesh_created(call: Call) -> None:
    mesh = call.args[0]
    if mesh.mesh_dim_names:
        _dimensions.update(zip(mesh.mesh_dim_names, mesh.shape))


def of_loader(loader: Any) -> int | None:
    """Return the parts of a DistributedSampler, or of Accelerate's or Megatron's sharding."""
    batch_sampler = loader.batch_sampler
    for holder in (
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
        loader.sampler,
        loader.dataset,
    ):
        own = getattr(holder, "__dict__", {})
        if "micro_batch_times_data_parallel_size" in own:
            return int(own["micro_batch_times_data_parallel_size"] // own["micro_batch_size"])
        is_accelerates = type(holder).__module__.startswith("accelerate.")
        parts = own.get("num_processes" if is_accelerates else "num_replicas")
        if type(parts) is int:
            return parts
    return None


def _size(names: re.Pattern[str]) -> int:
    return math.prod(size for name, size in _dimensions.items() if names.fullmatch(name))


def _of_wrapper(layer: Any, world_size: int) -> int | None:
    """Return the ranks over which a layer is data-parallel, if it is such a wrapper."""
    kinds = {base.__name__ for base in type(layer).__mro__}
    if "DeepSpeedEngine" in kinds:
        return int(layer.dp_world_size)
    if kinds & {"DistributedDataParallel", "FullyShardedDataParallel"}:
        return torch_internals.data_parallel_size(layer)
    return world_size if "FSDPModule" in kinds else None


def record(modules: list[Any], of_sampler: int | None, world_size: int) -> None:
    """Record the parts, or 0 if they are not known, and whether each rank gets whole sequences."""
    if world_size == 1 or not records.has_process_group():
        records.write("replicas", data_replicas=world_size, has_whole_sequences=True)
        return
    layers = [layer for module in modules for layer in layers_of(module)]
    whole, parts = _size(_WHOLE), _size(_PARTS)
    known = [of_sampler, *(_of_wrapper(layer, world_size) for layer in layers)]
    is_data_parallel = any(known[1:]) or any(map(_DATA.fullmatch, _dimensions))
    if whole * parts == 1 and not is_data_parallel:
        # The ranks that hold parts of one tensor compute one batch together.
        tensors = (one for layer in layers for one in layer._parameters.values())
        whole = max(
            (one.device_mesh.size() for one in tensors if hasattr(one, "device_mesh")), default=1
        )
    if whole * parts > 1 or is_data_parallel:
        known.append(world_size // (whole * parts))
    replicas = min(filter(None, known), default=0)
    is_whole = replicas * whole == world_size
    records.write("replicas", data_replicas=replicas, has_whole_sequences=is_whole)
