"""Format what users have typed or recorded, for a terminal."""

import re
import time
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str) -> str:
    """Spell out the characters that a terminal would obey, such as line ends and escapes."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def local_time(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return "-"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Align the columns to the left. Unlike `layout.columns`, this is quick for many rows."""
    cells = [[one_line(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
