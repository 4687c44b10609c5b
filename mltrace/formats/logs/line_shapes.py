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
_MAX_SHAPES = 256


def by_shape(function: Callable[[str], _Result]) -> Callable[[str], _Result]:
    """Make a function of a text get the text's shape instead, and cache its results.

    The function must treat all digits alike. It returns decisions or positions, but no part of the
    text that may have digits. The caller must not change the result.
    """
    cached = lru_cache(_MAX_SHAPES)(lambda shape: function(shape.decode()))
    # Bytes are translated several times faster than strings.
    return lambda text: cached(text.encode().translate(_TO_ZEROS))


def places_by_shape(find_places: Callable[[str], Places]) -> Callable[[str], Places]:
    """Like `by_shape`, but a text is searched itself if one of its names has a digit."""

    @by_shape
    def in_shape(shape: str) -> Places | None:
        places = find_places(shape)
        # The shape does not tell `top1` from `top5`.
        return None if any("0" in name for name in places) else places

    return lambda text: in_shape(text) or find_places(text)


def searcher(*patterns: re.Pattern[str]) -> Callable[[str], re.Match[str] | None]:
    """Return a function that gives the match of the first pattern that is found in a text."""

    @by_shape
    def in_shape(shape: str) -> re.Match[str] | None:
        return next(filter(None, (pattern.search(shape) for pattern in patterns)), None)

    def search(text: str) -> re.Match[str] | None:
        found = in_shape(text)
        return found and found.re.match(text, found.start())

    return search
