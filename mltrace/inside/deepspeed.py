"""Keep DeepSpeed's launcher on the GPUs that mltrace gave the job, and its other nodes observed.

With --num_gpus, --include or --exclude, the launcher discards CUDA_VISIBLE_DEVICES and counts from
the machine's first GPU, which may be another job's.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from .hooks import Call

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# These of the observer's settings hold only for this node.
_LOCAL = ("_GPUS", "_WINDOW", "_MEMORY_LINES")


def chosen_gpus(given: list[str], count: int, include: str, exclude: str) -> list[str] | None:
    """Return the given GPUs that the launcher's flags choose, or None if they ask for more.

    Ids that are not all among the given ones count within them, as they do for CUDA.
    """
    if count > len(given):
        return None
    ids = (include or exclude).partition(":")[2].split(",")
    if ids == [""]:
        return given[:count] if count > 0 else given
    by_position = {str(position): gpu for position, gpu in enumerate(given)}
    named = ids if set(ids) <= set(given) else [by_position.get(one, "") for one in ids]
    if exclude:
        return [gpu for gpu in given if gpu not in named] or None
    return named if all(named) else None


def arguments_parsed(call: Call) -> None:
    # The launcher passes variables with these prefixes on to the other nodes.
    settings = (name for name in os.environ if name.startswith("MLTRACE_OBSERVER_"))
    launcher: Any = sys.modules["deepspeed.launcher.runner"]
    launcher.EXPORT_ENVS += ["MLTRACE_RUN_DIR", *(n for n in settings if not n.endswith(_LOCAL))]
    flags, given = call.result, os.environ.get("MLTRACE_OBSERVER_GPUS")
    if not given or given != os.environ.get(_VISIBLE) or os.path.isfile(flags.hostfile):
        return
    gpus = chosen_gpus(given.split(","), flags.num_gpus, flags.include, flags.exclude)
    if gpus is None:
        raise SystemExit(
            f"Error: deepspeed's flags ask for GPUs that the job was not given. It has {given}. "
            "Change mltrace's gpus, or drop --num_gpus, --include and --exclude."
        )
    if flags.num_nodes <= 1:
        os.environ[_VISIBLE] = ",".join(gpus)
        flags.num_gpus, flags.num_nodes, flags.include, flags.exclude = -1, -1, "", ""
