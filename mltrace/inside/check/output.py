"""The pass's settings and records, and its way of wrapping a function."""

from __future__ import annotations

import functools
import json
import os
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from .. import hooks, records

SETTINGS = json.loads(os.environ["MLTRACE_OBSERVER_CHECK"])
# The steps that are compared.
STEPS = 8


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
    hooks.keep_from_dynamo(wrapper, handler)
