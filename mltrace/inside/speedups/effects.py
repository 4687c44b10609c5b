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
_FRAMEWORKS = {"lightning/": "lightning", "/transformers/trainer.py": "trainer"}
_written: set[tuple[object, ...]] = set()


class Place(NamedTuple):
    line: str = ""
    framework: str = ""


def here() -> Place:
    stack = list(lines.outwards(sys._getframe()))
    found = (name for path, _ in stack for part, name in _FRAMEWORKS.items() if part in path)
    return Place(lines.own_line(stack).partition(" (in ")[0], next(found, ""))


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
