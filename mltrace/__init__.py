"""Run GPU jobs from Hydra configs, and record them in MLflow."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mltrace.frames import load_modules, load_operators, load_runs, load_series, load_telemetry

__all__ = ["load_modules", "load_operators", "load_runs", "load_series", "load_telemetry"]


def __dir__() -> list[str]:
    """Let a notebook complete the functions' names."""
    return __all__


def __getattr__(name: str) -> object:
    # Every mltrace process imports this package, so pandas is imported only on first use.
    if name in __all__:
        from mltrace import frames

        return getattr(frames, name)
    raise AttributeError(f"module 'mltrace' has no attribute '{name}'")
