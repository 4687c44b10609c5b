"""Search the lines of a log once for each shape of line, and not once for each line.

    step 120 | loss 0.86        and        step 130 | loss 0.79
    step 000 | loss 0.00        is the shape of both

A regular expression that treats all digits alike matches at the same places in every line of one
shape. A log of millions of lines has few shapes, so most of the searching can be saved.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

_Result = TypeVar("_Result")
# Where each value is in a text, by the value's name.
Places = dict[str, slice]

_TO_ZEROS = bytes.maketrans(b"123456789", b"000000000")
# These limits bound the memory. A longer text seldom has the shape of another.
_MAX_SHAPES = 1024
_MAX_CHARS = 1000


def place_of(match: re.Match[str], group: int | str = 0) -> slice:
    return slice(*match.span(group))


def by_shape(function: Callable[[str], _Result]) -> Callable[[str], _Result]:
    """Make a function of a text get the text's shape instead, and cache its results.

    The function must treat all digits alike. It returns decisions or positions, but no part of the
    text that may have digits. The caller must not change the result.
    """
    cached = lru_cache(_MAX_SHAPES)(lambda shape: function(shape.decode()))

    def look_up(text: str) -> _Result:
        if len(text) > _MAX_CHARS:
            return function(text)
        # Bytes are translated several times faster than strings.
        return cached(text.encode().translate(_TO_ZEROS))

    return look_up


def places_by_shape(find_places: Callable[[str], Places]) -> Callable[[str], Places]:
    """Like `by_shape`, but a text is searched itself if one of its names has a digit."""

    @by_shape
    def in_shape(shape: str) -> Places | None:
        places = find_places(shape)
        # The shape does not tell `top1` from `top5`.
        return None if any("0" in name for name in places) else places

    return lambda text: in_shape(text) or find_places(text)


def searcher(*patterns: re.Pattern[str]) -> Callable[[str], re.Match[str] | None]:
    """Return a function that searches a text for each pattern in turn, and gives the first match.

    The patterns must treat all digits alike.
    """

    @by_shape
    def in_shape(shape: str) -> re.Match[str] | None:
        return next(filter(None, (pattern.search(shape) for pattern in patterns)), None)

    def search(text: str) -> re.Match[str] | None:
        found = in_shape(text)
        return found and found.re.match(text, found.start())

    return search
