"""Import MLflow without the libraries that only its models and data sets use.

That saves about 85 MiB, and some time. MLflow supports running without them: the package
mlflow-skinny has the same code, and requires none of them.
"""

import importlib.metadata
from contextlib import nullcontext

from mltrace.imports import hidden
from mltrace.tracking.faults import causes_of


def _has_plugins() -> bool:
    return any(
        entry.group.startswith("mlflow.") and not entry.module.startswith("mlflow.")
        for package in importlib.metadata.distributions()
        for entry in package.entry_points
    )


def import_for_uploads() -> None:
    """Import MLflow for a process that only uploads runs. Its models and data sets may not work."""
    # MLflow loads its plugins on import, and leaves out one that misses a library.
    with nullcontext() if _has_plugins() else hidden("numpy", "pandas", "pyarrow", "scipy"):
        import mlflow  # noqa: F401


def may_have_caused(error: Exception) -> bool:
    """Return whether an upload may have failed because a library was hidden from MLflow.

    Its HDFS store, for example, ignores a failed import of Arrow, and later misses Arrow's names.
    """
    return any(isinstance(cause, NameError) for cause in causes_of(error))
