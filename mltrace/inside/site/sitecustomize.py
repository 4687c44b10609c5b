"""Python runs this file at start-up, because mltrace puts its folder first in PYTHONPATH.

It waits until the job imports torch or a logging library, and only then loads the observer. Until
then it imports nothing, so that other Python processes start as fast as before.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

_HERE = os.path.dirname(__file__)
_PACKAGE = "_mltrace_inside"
_LIBRARIES = {"torch", "safetensors", "tensorboardX", "wandb", "mlflow"}
_LIBRARIES |= {"lightning", "pytorch_lightning"}


def _observer() -> "Any":
    """Return the observer's `patches` module, loading the package on first use."""
    import importlib.util

    if _PACKAGE not in sys.modules:
        path = os.path.join(os.path.dirname(_HERE), "__init__.py")
        spec = importlib.util.spec_from_file_location(_PACKAGE, path)
        assert spec
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.patches")


class MltraceImportWatcher:
    """An import finder that lets the others find a module, and has it patched once it has run."""

    def __init__(self) -> None:
        # Another library's import hook may ask all finders again, and so come back here.
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name.partition(".")[0] not in _LIBRARIES or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: ModuleSpec | None = _observer().find_spec(name, path, target)
        except Exception:
            # The import goes on without the observer, and the run's notes say that it saw no step.
            spec = None
        finally:
            self._searching.discard(name)
        return spec


def _watch_imports() -> None:
    if any(type(finder).__name__ == MltraceImportWatcher.__name__ for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, MltraceImportWatcher())
    # A .pth file may have imported one of the libraries already.
    if not _LIBRARIES.isdisjoint(sys.modules):
        _observer().patch_loaded_modules()


def _run_the_users_sitecustomize() -> None:
    """Take this folder off the path, and import the sitecustomize that it was hiding."""
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    try:
        if os.environ.get("MLTRACE_OBSERVER_DIR"):
            _watch_imports()
    finally:
        _run_the_users_sitecustomize()
