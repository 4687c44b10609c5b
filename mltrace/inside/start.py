"""What the observer does as a Python process starts, when site/sitecustomize.py imports this.

The rest of the observer is loaded only once the job imports a library that it watches. Until then
nothing is imported that is not built into Python, so that other processes start as fast as before.
"""

import os
import sys

from . import files, libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

_IS_OBSERVED = bool(os.environ.get("MLTRACE_OBSERVER_DIR"))
# The dotted name of the function whose calls are the steps, in parts.
_STEP_ON = os.environ.get("MLTRACE_OBSERVER_STEP_ON", "").split(".")
_HAS_FUNCTION = _IS_OBSERVED and len(_STEP_ON) > 1
# The modules that are patched as soon as the job has imported them.
_WATCHED = {
    *(files.NATIVE_ACCESS if files.IS_WATCHING else ()),
    *((*libraries.PATCHED, *libraries.WRAPPED) if _IS_OBSERVED else ()),
    *(libraries.PATCHED_FOR_CHECK if files.IS_CHECK else ()),
    *(libraries.PATCHED_FOR_TRACKERS if files.HIDES_TRACKERS else ()),
    *(libraries.PATCHED_FOR_SPEEDUPS if files.HAS_SPEEDUPS else ()),
    *(".".join(_STEP_ON[:length]) for length in range(1, len(_STEP_ON)) if _HAS_FUNCTION),
}


def _observer() -> "Any":
    """Return the observer's `patches` module, which is loaded on first use."""
    return __import__(f"{__package__}.patches").patches


class MltraceImportWatcher:
    """An import finder that lets the others find a module, and has it patched once it has run."""

    def __init__(self) -> None:
        # Another library's import hook may ask all finders again, and so come back here.
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _WATCHED or name in self._searching:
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
    sys.meta_path.insert(0, MltraceImportWatcher())
    # A .pth file may have imported one of the libraries already.
    for name in list(sys.modules):
        if name in _WATCHED and name != "__main__":
            _observer().patch(name, sys.modules[name])


def _look_for_script(event: str, arguments: "tuple[Any, ...]") -> None:
    """Notice the start of a file that may be the script, and may define the steps' function."""
    if event == "exec" and _STEP_ON[1] in getattr(arguments[0], "co_names", ()):
        name = os.path.basename(arguments[0].co_filename).removesuffix(".py")
        # `python train.py` runs the module `train` under the name `__main__`.
        is_imported = sys._getframe().f_back and "importlib" in sys._getframe(1).f_code.co_filename
        if _STEP_ON[0] in (name, "__main__") and not is_imported:
            _observer().script_begins(_STEP_ON[1:])


class _StackDump:
    """Has faulthandler write this process's stacks to a deleted file, when SIGURG arrives.

    A process ignores SIGURG by default, so that signal never kills one. mltrace finds the file
    among the process's descriptors, and sends no signal to a process that does not have it.
    """

    def __init__(self) -> None:
        self._file: tuple[int, os.stat_result] | None = None
        # `signal` would take milliseconds to import. This is the built-in module behind it.
        self._signals = signals = __import__("_signal")
        set_handler = signals.signal

        def give_way(number: int, handler: object) -> object:
            if number == signals.SIGURG:
                self._close()
            return set_handler(number, handler)

        if signals.getsignal(signals.SIGURG) == signals.SIG_DFL:
            give_way.__doc__ = set_handler.__doc__
            signals.signal = give_way  # type: ignore[attr-defined]
            os.register_at_fork(after_in_child=self._renew)
            self._open()

    def _open(self) -> None:
        import faulthandler

        name = f"mltrace-stacks-{os.getpid()}-{os.urandom(4).hex()}"
        path = os.path.join(os.environ.get("TMPDIR") or "/tmp", name)
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            os.unlink(path)
        except OSError:
            return
        self._file = descriptor, os.fstat(descriptor)
        faulthandler.register(self._signals.SIGURG, descriptor)

    def _close(self) -> None:
        import faulthandler

        if self._file:
            (descriptor, identity), self._file = self._file, None
            faulthandler.unregister(self._signals.SIGURG)
            try:
                # The job may have closed the descriptor, and reused its number.
                if os.path.samestat(identity, os.fstat(descriptor)):
                    os.close(descriptor)
            except OSError:
                return

    def _renew(self) -> None:
        """Give a forked process a file of its own."""
        if self._file:
            self._close()
            self._open()


if files.IS_WATCHING:
    sys.addaudithook(files.audit)
if _HAS_FUNCTION:
    sys.addaudithook(_look_for_script)
if _WATCHED:
    _watch_imports()
if _IS_OBSERVED:
    _StackDump()
