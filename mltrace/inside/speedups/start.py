"""Install the speed-ups, once the job has imported torch."""

from __future__ import annotations

from typing import Any

from .. import torch_internals
from . import fused_optimizer, models, units, workers
from .effects import SETTINGS


def start(torch: Any) -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) < torch_internals.OLDEST_TORCH:
        raise RuntimeError(f"torch {torch.__version__} is too old for speedups")
    names = SETTINGS["names"]
    if "workers" in names:
        workers.install(torch)
    if "fused_optimizer" in names:
        fused_optimizer.install(torch)
    if chosen := [unit for unit in units.UNITS if unit.name in names]:
        models.install(chosen)
