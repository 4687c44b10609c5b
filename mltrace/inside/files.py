"""Follow the job's use of files, through Python's audit events.

In a trial, each file is kept before it is changed. In a sweep, the files that were changed since
the sweep began are recorded as they are read, because an earlier run may have saved them. With
`until`, changes are counted, because a job that only its log shows may be in the middle of a save.
This module is loaded at start-up, so it imports only what is built into Python.
"""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_IS_TRIAL = bool(os.environ.get("MLTRACE_OBSERVER_ORIGINALS"))
IS_CHECK = bool(os.environ.get("MLTRACE_OBSERVER_CHECK"))
HIDES_TRACKERS = bool(os.environ.get("MLTRACE_OBSERVER_TRACKERS"))
HAS_SPEEDUPS = bool(os.environ.get("MLTRACE_OBSERVER_SPEEDUPS"))
# The Unix times at which the sweep and this run began.
_SWEEP_SPAN = [
    float(time) for time in os.environ.get("MLTRACE_OBSERVER_SWEEP_SPAN", "").split(",") if time
]
WILL_BE_STOPPED = "MLTRACE_OBSERVER_STEPS" in os.environ
IS_WATCHING = _IS_TRIAL or bool(_SWEEP_SPAN) or WILL_BE_STOPPED

_WRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_H5_FLAGS = {"r": os.O_RDONLY, "w": _WRITE}
# The functions that open a file in native code, by their module: the position and the name of the
# argument with the path, and the flags that the call amounts to.
NATIVE_ACCESS: "dict[str, dict[str, tuple[int, str, int | None]]]" = {
    "torch": {
        "_C.PyTorchFileWriter.__init__": (1, "", _WRITE),
        "_C.ScriptModule.save": (1, "filename", _WRITE),
        "_C.ScriptFunction.save": (1, "filename", _WRITE),
    },
    "safetensors": {"serialize_file": (1, "filename", _WRITE)},
    "safetensors.torch": {"load_file": (0, "filename", os.O_RDONLY)},
    "h5py": {"File.__init__": (1, "name", None)},
}
_CACHES = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
OWN_CACHE = f"{_CACHES}/mltrace"
# These folders hold no checkpoints, and other jobs may be using them. A variable whose name ends
# in one of the suffixes names another such folder.
_TOOL_FOLDERS = (
    *("/__pycache__/", "/site-packages/", "/dist-packages/", "/.git/", "/mlruns/"),
    *("/wandb/run-", "/wandb/offline-run-", "/wandb/debug", "/wandb/latest-run"),
    *("/torchinductor_", "/torch_extensions/", "/.triton/", "/.nv/", "/.cache/huggingface/"),
    *(f"/.cache/{tool}/" for tool in ("torch", "pip", "uv", "matplotlib", "vllm", "flashinfer")),
)
_CACHE_VARIABLES = ("INDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "HUB_CACHE", "DATASETS_CACHE")
# A DataLoader's worker takes no step, so it would otherwise look at every sample's file.
_MAX_READS, _MAX_RECORDS = 10_000, 20

_WORKING_DIR = os.path.realpath("/proc/self/cwd") + "/" if IS_WATCHING else ""
_CHANGES = os.path.join(os.environ.get("MLTRACE_OBSERVER_DIR", ""), "changes")

_handlers: "dict[str, list[Callable[..., None]]]" = {}
_reads_left = _MAX_READS if _SWEEP_SPAN else 0
_recorded: "set[str]" = set()


def is_users(path: str) -> bool:
    """Return whether an absolute path may be one of the user's own files."""
    caches = [value for name, value in os.environ.items() if name.endswith(_CACHE_VARIABLES)]
    caches.append(os.path.realpath(OWN_CACHE))
    # If its creation were undone, every cache within it would go too.
    if path == os.path.dirname(caches[-1]):
        return False
    run = os.environ.get("MLTRACE_RUN_DIR", "")
    # The timed run follows a check's pass into the same output folder, and must not resume from it.
    run = run if IS_CHECK else os.path.basename(run)
    others = [*_TOOL_FOLDERS, *(f"{cache.rstrip('/')}/" for cache in caches if cache)]
    if os.environ.get("HF_HOME"):
        others += [os.path.join(os.environ["HF_HOME"], one) for one in ("hub/", "datasets/")]
    # The project itself may lie under such a folder.
    others = [folder for folder in others if folder not in _WORKING_DIR]
    is_special = path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm/")
    # A path with the run's id in it is the run's own.
    return not (is_special or (run and run in path) or any(one in f"{path}/" for one in others))


def audit(event: str, arguments: "tuple[Any, ...]") -> None:
    """Python calls this for every audit event. If it raises, the operation fails."""
    if event in _handlers:
        for handler in _handlers[event]:
            handler(*arguments)


def _opens(path: "Any", mode: object, flags: int) -> None:
    if isinstance(path, int):
        return
    if _IS_TRIAL and flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        originals.before_write(path, truncates=bool(flags & os.O_TRUNC))
    if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND:
        _count_change(path)
    if _reads_left > 0 and not flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
        _reads(os.fsdecode(path))


def _count_change(path: "Any", *_: object) -> None:
    """Add a byte to a file, whose size features/training/stopping.py watches."""
    try:
        if WILL_BE_STOPPED and "/__pycache__" not in os.fsdecode(path):
            with open(_CHANGES, "ab") as changes:
                changes.write(b".")
    except (OSError, TypeError):
        return


def _reads(path: str) -> None:
    global _reads_left
    if path.endswith((".py", ".pyc")):
        return
    _reads_left -= 1
    try:
        modified = os.stat(path).st_mtime
        path = os.path.abspath(path)
        is_recent = _SWEEP_SPAN[0] <= modified < _SWEEP_SPAN[1] and os.path.isfile(path)
        if is_recent and is_users(path) and path not in _recorded and len(_recorded) < _MAX_RECORDS:
            _recorded.add(path)
            from . import records

            records.write("loaded", path=path, modified=modified, time=records.now())
    except (OSError, ValueError, ImportError):
        return


def training_begins() -> None:
    """Take note of the process's first step."""
    global _reads_left
    _reads_left = 0
    if _IS_TRIAL:
        originals.accept_preparations()


def _announcing(original: "Any", position: int, name: str, flags: "int | None") -> "Any":
    import functools

    @functools.wraps(original)
    def announced(*args: "Any", **kwargs: "Any") -> "Any":
        path = args[position] if position < len(args) else kwargs.get(name)
        if isinstance(path, (str, bytes, os.PathLike)):
            mode = args[position + 1] if position + 1 < len(args) else kwargs.get("mode", "r")
            _opens(path, None, _H5_FLAGS.get(mode, os.O_RDWR) if flags is None else flags)
        return original(*args, **kwargs)

    return announced


def announce_native_access(module: "Any") -> None:
    """Wrap a module's functions that open files without an audit event."""
    for dotted, access in NATIVE_ACCESS[module.__name__].items():
        *owners, name = dotted.split(".")
        owner = module
        for part in owners:
            owner = getattr(owner, part, None)
        if hasattr(owner, name) and (_IS_TRIAL or access[2] != _WRITE):
            setattr(owner, name, _announcing(getattr(owner, name), *access))


_handlers["open"] = [_opens]
for _event in ("os.remove", "os.rename", "os.rmdir", "os.mkdir"):
    _handlers[_event] = [_count_change]
if _IS_TRIAL:
    from . import originals

    for _event, _handler in originals.HANDLERS.items():
        _handlers.setdefault(_event, []).append(_handler)
