"""Record whether each speed-up had an effect, and at which line of the job."""

from __future__ import annotations

import json
import os
import sys
from typing import NamedTuple

from .. import lines, records

# The `names` of the speed-ups, and the `share` of the machine that is the job's. In a `survey`,
# none is applied, and the records say which could be.
SETTINGS = json.loads(os.environ["MLTRACE_OBSERVER_SPEEDUPS"])
_FRAMEWORKS = {
    "/lightning/pytorch/": "lightning",
    "/pytorch_lightning/": "lightning",
    "/transformers/trainer.py": "trainer",
}
_written: set[tuple[object, ...]] = set()


class Place(NamedTuple):
    line: str
    framework: str = ""
    # The job's line that started the framework.
    framework_line: str = ""


def _own_line(stack: list[tuple[str, int]]) -> str:
    return lines.own_line(stack).partition(" (in ")[0]


def here() -> Place:
    stack = list(lines.outwards(sys._getframe()))
    for depth, (path, _) in reversed(list(enumerate(stack))):
        for part, framework in _FRAMEWORKS.items():
            if part in path:
                return Place(_own_line(stack), framework, _own_line(stack[depth:]))
    return Place(_own_line(stack))


def record(name: str, place: Place, subject: object, obstacle: str = "") -> None:
    """Without an obstacle, the speed-up took effect. A later record replaces this."""
    if (name, place, subject, obstacle) not in _written:
        _written.add((name, place, subject, obstacle))
        fields = {"subject": str(subject), "obstacle": obstacle, **place._asdict()}
        records.write("speedup", name=name, **fields)


def may_apply(name: str, place: Place, subject: object, obstacle: str) -> bool:
    if obstacle or SETTINGS["survey"]:
        record(name, place, subject, obstacle)
    return not (obstacle or SETTINGS["survey"])
