"""Keep a trial or a pass out of the user's own W&B and MLflow projects, whatever it names."""

from __future__ import annotations

import functools
import os
from typing import Any

_STORE = f"file://{os.environ['MLTRACE_OBSERVER_TRACKERS']}/mlruns"


def disable_wandb(wandb: Any) -> None:
    original = wandb.init

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "mode": "disabled"})

    wandb.init = init


def redirect_mlflow(module: Any) -> None:
    """Give every client a store in the run's own folder."""
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"

    def redirect(registry: Any) -> None:
        original = registry.get_store
        registry.get_store = lambda self, *_, **__: original(self, _STORE)

    for name in ("TrackingStoreRegistry", "ModelRegistryStoreRegistry"):
        if hasattr(module, name):
            redirect(getattr(module, name))
