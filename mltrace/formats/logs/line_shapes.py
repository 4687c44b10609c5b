"""Search the lines of a log once for each shape of line, and not once for each line.

    step 120 | loss 0.86        and        step 130 | loss 0.79
    step 000 | loss 0.00        is the shape of both

A regular expression that treats all digits alike matches at the same places in every line of one
shape. A log of millions of lines has few shapes, so most of the searching can be saved.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

_Result = TypeVar("_Result")
# Where each number is in a line, by the number's name.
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


def number_reader(find_places: Callable[[str], Places]) -> Callable[[str], dict[str, float]]:
    """Turn a function that finds the places of named numbers into one that returns the numbers."""

    @by_shape
    def usual_places(shape: str) -> Places | None:
        places = find_places(shape)
        # The shape does not tell `top1` from `top5`.
        return None if any("0" in name for name in places) else places

    def read_numbers(text: str) -> dict[str, float]:
        places = usual_places(text) or find_places(text)
        return {name: float(text[place].replace(",", "")) for name, place in places.items()}

    return read_numbers
