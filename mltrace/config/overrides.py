"""KEY=VALUE as people type it, and as Hydra must be given it."""

import math
import re
from collections.abc import Sequence
from fractions import Fraction

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep

from mltrace.config.limits import MAX_RUNS, check_runs
from mltrace.errors import UsageError

_OVERRIDE = re.compile(r"\+{0,2}((replicas\.[^.=]+\.)?([^=]+))=(.*)", re.DOTALL)
_PASSED_ON = re.compile(
    r"(args|env|tags|paths|patterns|torchrun|client\.args|client\.env|profiler\.args)\."
)
_OPEN = re.compile(r"(vars|ports|client\.args\.body)\.")
# Text that is all brackets, commas and spaces, which Hydra's grammar would claim.
_VERBATIM = re.compile(r"patterns\..*|profiler\.kernel|((server|client)\.)?command")
_PLAIN = re.compile(r"(\[?)([\w.+\-]+(?:,[\w.+\-]+)*)(\]?)")


def _opened(override: str) -> str:
    """Let the open maps take new keys without `+`, and their numbers stay as they were typed."""
    match = _OVERRIDE.fullmatch(override)
    if match is None or override.startswith("~"):
        return override
    key, replica, inner, value = match.groups()
    is_list = inner.endswith("command") and value.startswith("[")
    if (
        _VERBATIM.fullmatch(inner)
        and value[:1] not in ("'", '"')
        and not is_list
        and value != "null"
    ):
        value = "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + (m[2] and r"\'"), value) + "'"
    elif _OPEN.match(inner):
        return f"++{key}={value}"
    elif _PASSED_ON.match(inner) and (plain := _PLAIN.fullmatch(value)):
        items = (item if item == "null" else f"'{item}'" for item in plain[2].split(","))
        value = plain[1] + ",".join(items) + plain[3]
    prefix = "++" if replica or _PASSED_ON.match(inner) else override[: match.start(1)]
    return f"{prefix}{key}={value}"


def parse(words: Sequence[str]) -> dict[str, Override]:
    """By key. A later mention of a key wins."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    return {one.key_or_group: one for one in parser.parse_overrides(list(map(_opened, words)))}


def _range_length(sweep: RangeSweep) -> int:
    """A range that never ends, or whose step is 0, counts as one without values."""
    try:
        start, stop, step = (Fraction(n or 0) for n in (sweep.start, sweep.stop, sweep.step))
        length = max(math.ceil((stop - start) / step), 0)
    except (ArithmeticError, ValueError):
        return 0
    # Hydra rounds as it adds the steps, which can give a range of floats one more value.
    return sum(1 for _ in sweep.range()) if 0 < length <= MAX_RUNS else length


def count(override: Override) -> int:
    """Return how many values the key takes, without listing those of a long range."""
    if not override.is_sweep_override():
        return 1
    value = override.value()
    if isinstance(value, RangeSweep):
        length = _range_length(value)
    else:
        length = len(list(override.sweep_iterator())) if override.is_discrete_sweep() else 0
    if not length:
        key = override.key_or_group
        raise UsageError(f"{override.input_line} gives no list of values. Write {key}=A,B,C.")
    return length


def values(override: Override) -> list[str]:
    """As overrides of one value each: several where the key is swept."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    check_runs(count(override), f"Give {override.key_or_group} fewer values.")
    return [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]


def first(override: Override) -> str:
    """Return an override with one of the key's values, however long its range is."""
    value = override.value()
    if isinstance(value, RangeSweep) and count(override):
        return f"{override.get_key_element()}={next(iter(value.range()))}"
    return values(override)[0]
