"""`workers`: load the batches in as many processes as the job's cores allow."""

from __future__ import annotations

import functools
import multiprocessing
import os
import weakref
from contextlib import suppress
from typing import Any

from .. import hooks, records
from . import effects

# Each worker holds two batches in shared memory. One core in eight is left to the loop.
_MAX_WORKERS, _CORES_FOR_EACH_SPARED = 16, 8
_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
# Where the first loader of each data set was made. A framework may make another from it.
_places: dict[int, tuple[weakref.ref[Any], effects.Place]] = {}


def _read(name: str) -> str:
    with open(f"/sys/fs/cgroup/{name}") as file:
        return file.read()


def _workers() -> int:
    cores = float(len(os.sched_getaffinity(0)))
    for names in _QUOTAS:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(map(_read, names)).split())
            cores = min(cores, quota / period) if quota > 0 else cores
    cores = min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE") or cores))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or records.rank_and_world_size()[1])
    share = int(cores * effects.SETTINGS["share"] / ranks)
    return min(share - share // _CORES_FOR_EACH_SPARED, _MAX_WORKERS)


def _obstacle(torch: Any, loader: Any, workers: int) -> str:
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return "the data set is a stream, which more workers would repeat or reorder"
    if loader.num_workers >= workers:
        return f"the loader has {loader.num_workers}, and the cores allow a process {workers}"
    if multiprocessing.current_process().daemon:
        return "the loader is in a daemon process, which cannot start workers"
    return ""


def _created(call: hooks.Call) -> None:
    dataset = call.args[0].dataset
    known = _places.get(id(dataset))
    if not (known and known[0]()):
        _places[id(dataset)] = weakref.ref(call.args[0]), effects.here()


def install(torch: Any) -> None:
    loader_class = torch.utils.data.DataLoader
    original = loader_class._get_iterator

    @functools.wraps(original)
    def get_iterator(loader: Any) -> Any:
        workers, own = _workers(), dict(vars(loader))
        place = _places.get(id(loader.dataset), (None, effects.here()))[1]
        if not effects.may_apply("workers", place, workers, _obstacle(torch, loader, workers)):
            return original(loader)
        # The workers do not persist, as they would miss what `set_epoch` changes in the data set.
        changes = {"num_workers": workers, "prefetch_factor": loader.prefetch_factor or 2}
        changes["pin_memory"] = loader.pin_memory or torch.cuda.is_initialized()
        vars(loader).update(changes)
        try:
            effects.record("workers", place, workers)
            return original(loader)
        finally:
            vars(loader).update({key: own[key] for key in changes})

    hooks.Part("speedups").wrap(loader_class, "__init__", _created)
    loader_class._get_iterator = get_iterator
