"""One profiled kernel launch, in the same form whether it came from a report or from a CSV."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

# The x, y and z sizes of a grid or of a block.
LaunchGrid = tuple[int, ...]

_NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9}
_NANOSECONDS |= {"nsecond": 1, "usecond": 10**3, "msecond": 10**6, "second": 10**9}
# ncu's prefixes are decimal, for bytes too.
_PREFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


class Measure(NamedTuple):
    """One metric of a launch.

    On ncu's details page, `name` is a label that is unique only together with its section, group
    and unit. Elsewhere it is the metric's full name, and `section` and `group` are empty.
    """

    section: str
    group: str
    name: str
    unit: str
    value: float | str


class Advice(NamedTuple):
    """What one of ncu's rules suggests, with the speed-up that ncu expects from it."""

    rule: str
    text: str
    speedup_pct: float | None


@dataclass
class Launch:
    id: int
    name: str
    # Exports of old ncu versions have neither of these.
    grid: LaunchGrid | None = None
    block: LaunchGrid | None = None
    measures: list[Measure] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)

    def add_measure(
        self, name: str, unit: str, value: float | str, section: str = "", group: str = ""
    ) -> None:
        """Add a metric. A number is converted to its base unit."""
        if isinstance(value, float):
            value, unit = _in_base_unit(value, unit)
        self.measures.append(Measure(section, group, name, unit, value))

    def fill_in_dimensions(self) -> None:
        """Take the grid and the block from the metrics, if they had no columns of their own."""
        values = {measure.name.lower(): measure.value for measure in self.measures}

        def dimensions(part: str) -> LaunchGrid | None:
            sizes = [values.get(f"launch__{part}_dim_{axis}") for axis in "xyz"]
            valid = tuple(int(size) for size in sizes if isinstance(size, float) and size < 1e10)
            return valid if len(valid) == 3 else None

        self.grid = self.grid or dimensions("grid")
        self.block = self.block or dimensions("block")


def _in_base_unit(value: float, unit: str) -> tuple[float, str]:
    """Convert a time to ns, and remove the prefix from a unit such as Kbyte, Ghz or Gbyte/s."""
    numerator, slash, denominator = unit.lower().partition("/")
    scale = 1
    if numerator in _NANOSECONDS:
        scale = _NANOSECONDS[numerator]
        numerator = "ns"
    elif numerator[1:] in ("byte", "hz") and numerator[0] in _PREFIXES:
        scale = _PREFIXES[numerator[0]]
        numerator = numerator[1:]
    if scale != 1:
        # Rounding removes the error of the multiplication: 56.06 us is exactly 56,060 ns.
        value = float(f"{value * scale:.13g}")
    return value, numerator + slash + denominator


def to_grid(text: str) -> LaunchGrid | None:
    """Parse `(327, 1, 28)`, `327,1,28` or `327`, or return None. Missing dimensions are 1."""
    if not re.fullmatch(r"[(\[]? *\d{1,10}( *[,x] *\d{1,10}){0,2} *[)\]]?", text.strip()):
        return None
    return (*map(int, re.findall(r"\d+", text)), 1, 1)[:3]


def grid_text(grid: LaunchGrid | None) -> str:
    """Write a grid as ncu does."""
    return f"({', '.join(map(str, grid))})" if grid else "(unknown)"
