"""Check the values of a config, and write them as text and as a command's words."""

import math
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mltrace.errors import UsageError

MAX_PORT = 65535


def text_of(value: object) -> str:
    """Return a config value as a person would type it."""
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    if isinstance(value, float):
        # Python writes 1e-5 as 1e-05.
        return re.sub(r"e([-+])0(?=\d)", r"e\1", repr(value))
    if isinstance(value, list):
        return f"[{','.join(map(text_of, value))}]"
    return str(value)


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each value in a nested config."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    return {key: text_of(value) for key, value in leaves(tree, prefix)}


def items_of(value: object) -> list[str]:
    """Return the items of a key that takes a list, a single item or null."""
    if isinstance(value, list):
        return [text_of(item) for item in value]
    return [] if value is None else [text_of(value)]


def names_of(value: object) -> list[str]:
    """Return the items of a key whose list may also be written as one text, "a,b"."""
    return [name.strip() for item in items_of(value) for name in item.split(",")]


def _flag(name: str, value: object, style: str) -> list[str]:
    # A name with dashes of its own, such as Hydra's --config-name, is a flag in every style.
    flag = name if name.startswith("-") or style == "bare" else f"--{name}"
    if style == "space" or (value == [] and flag.startswith("-")):
        return [flag, *items_of(value)]
    return [f"{flag}={text_of(value)}"]


def flags(values: Mapping[str, object], style: str = "space") -> list[str]:
    """Turn each K=V into `--K V`, or into the form of another arg_style.

    A value of [] gives a flag without a value, and null gives nothing.
    """
    argv = []
    for name, value in values.items():
        if isinstance(value, dict):
            argv += flags({f"{name}.{part}": item for part, item in value.items()}, style)
        elif value is not None:
            argv += _flag(name, value, style)
    return argv


def words(value: object, key: str) -> list[str]:
    """Return the words of a command: a list, or a line to split as a shell would."""
    if value is None or isinstance(value, list):
        return items_of(value)
    try:
        return shlex.split(text_of(value))
    except ValueError as error:
        raise UsageError(f"{key} cannot be split into words: {error}. Check its quotes.") from None


def require_positive(key: str, value: float | None) -> None:
    """Raise UsageError unless the key is null or a finite number above 0."""
    if value is not None and not 0 < value < math.inf:
        raise UsageError(f"{key}={text_of(value)} makes no sense. Give a number above 0.")


def product(key: str, value: object) -> float | None:
    """Return a positive number that may be written as a product, such as 8*4. It may be null."""
    if value is None:
        return None
    try:
        factors = [float(factor) for factor in str(value).split("*")]
    except ValueError:
        raise UsageError(
            f"{key}={text_of(value)} is not valid. Give a number, or a product such as '8*4'."
        ) from None
    for number in (*factors, math.prod(factors)):
        require_positive(key, number)
    return math.prod(factors)


def require_choice(key: str, value: str, choices: Collection[str], when: str = "") -> str:
    """Return the value, or raise UsageError if it is not one of the choices."""
    if value not in choices:
        raise UsageError(f"{key}={value} is unknown{when}. Choose from {', '.join(choices)}.")
    return value


def require_port(key: str, port: int) -> None:
    if not 0 < port <= MAX_PORT:
        raise UsageError(f"{key}={port} is not a port. Give 1 to {MAX_PORT}.")


def require_range(key: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:
        raise UsageError(f"{key}={text_of(value)} is out of range. Give {lowest} to {highest}.")


def require_not_negative(key: str, value: float | None, unit: str) -> None:
    if value is not None and not 0 <= value < math.inf:
        raise UsageError(f"{key}={text_of(value)} makes no sense. Give 0 or more {unit}.")
