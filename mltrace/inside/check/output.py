"""The pass's settings and records, and its way of wrapping a function."""

from __future__ import annotations

import functools
import json
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from .. import records, torch_internals

SETTINGS = json.loads(os.environ["MLTRACE_OBSERVER_CHECK"])
_wrappers: list[Any] = []


def write(record_type: str, **fields: object) -> None:
    rank, ranks = records.rank_and_world_size()
    record = {"type": record_type, "rank": rank, "ranks": ranks, **fields}
    with open(os.path.join(SETTINGS["folder"], f"{os.getpid()}.jsonl"), "a") as file:
        file.write(json.dumps(record) + "\n")


def end(record_type: str = "done", **fields: object) -> NoReturn:
    """Write the last record, and wait to be killed, so that the job does nothing more."""
    write(record_type, **fields)
    while True:
        threading.Event().wait()


def around(owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """Replace a function by `handler(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    keep_uncompiled(wrapper, handler)


def keep_uncompiled(*functions: Any) -> None:
    _wrappers.extend(functions)
    if "torch._dynamo.eval_frame" in sys.modules:
        hide_from_dynamo(None)


def hide_from_dynamo(_: object) -> None:
    """Keep torch.compile from starting a graph in a wrapper. It may still trace through one."""
    while _wrappers:
        torch_internals.never_compile(_wrappers.pop())
