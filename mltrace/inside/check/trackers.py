"""Keep a pass out of the user's own W&B and MLflow projects, whatever its script names."""

from __future__ import annotations

import os
from typing import Any

from .output import SETTINGS, around

_STORE = f"file://{SETTINGS['folder']}/mlruns"


def disable_wandb(wandb: Any) -> None:
    def init(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "mode": "disabled"})

    around(wandb, "init", init)


def redirect_mlflow(registry: Any) -> None:
    """Give every client a store in the pass's own folder."""
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"

    def get_store(original: Any, self: Any, *_: Any, **__: Any) -> Any:
        return original(self, _STORE)

    for name in ("TrackingStoreRegistry", "ModelRegistryStoreRegistry"):
        if hasattr(registry, name):
            around(getattr(registry, name), "get_store", get_store)
