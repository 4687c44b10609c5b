"""One profiled kernel launch, whatever it was read from."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

LaunchGrid = tuple[int, ...]

_TIMES = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9}
_TIMES |= {"nsecond": 1, "usecond": 10**3, "msecond": 10**6, "second": 10**9}
# ncu's prefixes are decimal, for bytes too.
_PREFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


class Measure(NamedTuple):
    """On the details page `name` is a label, unique only with its section, group and unit."""

    section: str
    group: str
    name: str
    unit: str
    value: float | str


class Advice(NamedTuple):
    rule: str
    text: str
    speedup_pct: float | None


@dataclass
class Launch:
    id: int
    name: str
    # Old exports have neither.
    grid: LaunchGrid | None = None
    block: LaunchGrid | None = None
    measures: list[Measure] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)

    def find_dimensions(self) -> None:
        """Where the grid and block have no columns of their own, they may be among the metrics."""
        values = {measure.name.lower(): measure.value for measure in self.measures}

        def dimensions(part: str) -> LaunchGrid | None:
            sizes = [values.get(f"launch__{part}_dim_{axis}") for axis in "xyz"]
            whole = tuple(int(size) for size in sizes if isinstance(size, float) and size < 1e10)
            return whole if len(whole) == 3 else None

        self.grid, self.block = self.grid or dimensions("grid"), self.block or dimensions("block")


def in_base_units(value: float, unit: str) -> tuple[float, str]:
    """Times become ns; Kbyte, Ghz and the like lose their prefix."""
    head, slash, rest = unit.lower().partition("/")
    scale = 1
    if head in _TIMES:
        scale, head = _TIMES[head], "ns"
    elif head[1:] in ("byte", "hz") and head[0] in _PREFIXES:
        scale, head = _PREFIXES[head[0]], head[1:]
    # Scaling must not invent digits: 56.06 us is 56,060 ns.
    return value if scale == 1 else float(f"{value * scale:.13g}"), head + slash + rest


def to_grid(text: str) -> LaunchGrid | None:
    """From `(327, 1, 28)`, `327,1,28` or `327`. Missing dimensions are 1."""
    if not re.fullmatch(r"[(\[]? *\d{1,10}( *[,x] *\d{1,10}){0,2} *[)\]]?", text.strip()):
        return None
    return (*map(int, re.findall(r"\d+", text)), 1, 1)[:3]


def grid_text(grid: LaunchGrid | None) -> str:
    return f"({', '.join(map(str, grid))})" if grid else "(unknown)"
