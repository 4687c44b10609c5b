"""Parse KEY=VALUE settings, which Hydra calls overrides, and count the values that they sweep."""

import functools
import math
import re
from collections.abc import Sequence
from fractions import Fraction

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep

from mltrace.errors import UsageError

# There is a limit because every point is composed and planned before the first one starts, and
# then stays in memory.
MAX_RUNS = 10_000
_LARGEST_COUNT_SHOWN = 10**15

# The groups are: any plus signs, a replica's prefix, the rest of the key, and the value.
_OVERRIDE = re.compile(r"(\+{0,2})(replicas\.[^.=]+\.|)([^=]+)=(.*)", re.DOTALL)
# Maps that take any key, and whose values reach the job as text. 1e-3 must not become 0.001.
_TEXT_MAP = re.compile(
    r"(args|env|tags|paths|patterns|torchrun|client\.args|client\.env|profiler\.args)\."
)
# Maps that take any key, and whose values have the types that Hydra gives them.
_TYPED_MAP = re.compile(r"(vars|ports|client\.args\.body)\.")
# Keys whose values are full of brackets, commas and spaces, which Hydra would try to parse.
_VERBATIM_KEY = re.compile(r"patterns\..*|profiler\.kernel|((server|client)\.)?command")
# A or A,B or [A,B], where the items need no quotes.
_PLAIN_VALUE = re.compile(r"(\[?)([\w.+\-]+(?:,[\w.+\-]+)*)(\]?)")


def check_run_count(count: int, advice: str) -> None:
    """Refuse a sweep that is known to have at least `count` runs, if that is too many."""
    if count > MAX_RUNS:
        raise UsageError(
            f"This would start at least {min(count, _LARGEST_COUNT_SHOWN):,} runs, and the limit "
            f"is {MAX_RUNS:,}. {advice}"
        )


def _quoted(text: str) -> str:
    """Quote a value for Hydra, which unescapes only the backslashes that come before a quote."""
    doubled = re.sub(r"(\\+)(?='|$)", r"\1\1", text)
    return "'" + doubled.replace("'", r"\'") + "'"


def _in_hydra_syntax(override: str) -> str:
    """Add the quotes and plus signs that Hydra needs and that mltrace's users may leave out."""
    match = _OVERRIDE.fullmatch(override)
    if match is None or override.startswith("~"):
        return override
    signs, replica, key, value = match.groups()
    is_list = key.endswith("command") and value.startswith("[")
    is_bare_text = not (is_list or value.startswith(("'", '"')) or value == "null")
    plain = _PLAIN_VALUE.fullmatch(value)
    names_a_sweep = key == "resume" and value.startswith(("latest~", "tag:"))
    if names_a_sweep or (_VERBATIM_KEY.fullmatch(key) and is_bare_text):
        value = _quoted(value)
    elif plain and _TEXT_MAP.match(key) and not _TYPED_MAP.match(key):
        items = [item if item == "null" else _quoted(item) for item in plain[2].split(",")]
        value = plain[1] + ",".join(items) + plain[3]
    if replica or _TEXT_MAP.match(key) or _TYPED_MAP.match(key):
        # ++ sets a key whether or not it exists.
        signs = "++"
    return f"{signs}{replica}{key}={value}"


def parse(words: Sequence[str]) -> dict[str, Override]:
    """Return the overrides by their keys. If a key is given twice, the later value wins."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    overrides = parser.parse_overrides([_in_hydra_syntax(word) for word in words])
    return {override.key_or_group: override for override in overrides}


@functools.cache
def parse_word(word: str) -> Override:
    """Parse one value of one key, in Hydra's own syntax. The points of a sweep share most words."""
    return OverridesParser.create().parse_override(word)


def _range_length(sweep: RangeSweep) -> int:
    """Return how many values a range has. That is 0 if it never ends, or if its step is 0."""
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


def expand(override: Override) -> list[str]:
    """Return one KEY=VALUE for each value that the key takes."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    check_run_count(count(override), f"Give {override.key_or_group} fewer values.")
    return [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]


def first(override: Override) -> str:
    """Return KEY=VALUE for one of the key's values, however long its range is."""
    value = override.value()
    if isinstance(value, IntervalSweep):
        return f"{override.get_key_element()}={value.start}"
    if isinstance(value, RangeSweep) and count(override):
        return f"{override.get_key_element()}={next(iter(value.range()))}"
    return expand(override)[0]
