"""Shorten long names of arms to the parts in which they differ."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

# Names are shown whole unless one of them is longer than this. The same goes for values.
_MAX_NAME_LENGTH = 32
_MAX_VALUE_LENGTH = 24
# A value is cut at a slash if that makes it short enough, and else at any punctuation.
_PIECES = (re.compile(r"[^/]+|/"), re.compile(r"[^\W_]+|."))


def _shared_length(lists: Sequence[Sequence[str]]) -> int:
    """Return how many items at the start are the same in all the lists."""
    alike = [len(set(items)) == 1 for items in zip(*lists, strict=False)]
    return [*alike, False].index(False)


def _without_common_ends(values: Sequence[str], piece: re.Pattern[str]) -> list[str]:
    """Replace the start and the end that all the values share with an ellipsis."""
    pieces = [piece.findall(value) for value in values]
    # Each value keeps at least one piece.
    start = _shared_length([each[:-1] for each in pieces])
    end = _shared_length([each[:start:-1] for each in pieces])
    before, after = "…" * bool(start), "…" * bool(end)
    return [before + "".join(each[start : len(each) - end]) + after for each in pieces]


def _short_values(values: Sequence[str]) -> list[str]:
    """Shorten the different values of one key no more than is necessary. A list stays whole."""
    short = list(values)
    if any(value.startswith(("[", "{")) for value in values):
        return short
    for piece in _PIECES:
        if len(values) > 1 and max(map(len, short)) > _MAX_VALUE_LENGTH:
            short = _without_common_ends(values, piece)
    return short


def short_names(names: Sequence[str]) -> list[str]:
    """Return a label for each name, such as "model=…fp8 bs=8". Different names stay different."""
    if len(names) < 2 or max(map(len, names)) <= _MAX_NAME_LENGTH:
        return list(names)
    words = [name.split() for name in names]
    shared = set(words[0]).intersection(*words)
    values_by_key = defaultdict(list)
    for word in dict.fromkeys(word for name in words for word in name if word not in shared):
        key = word[: word.find("=") + 1]
        values_by_key[key].append(word.removeprefix(key))
    short_words = {
        key + value: key + short
        for key, values in values_by_key.items()
        for value, short in zip(values, _short_values(values), strict=True)
    }
    labels = [" ".join(short_words[w] for w in name if w not in shared) for name in words]
    return labels if all(labels) and len(set(labels)) == len(names) else list(names)


def shortener(names: Sequence[str]) -> Callable[[str], str]:
    """Return a function that replaces these names with their labels in any sentence."""
    labels = dict(zip(names, short_names(names), strict=True))
    longest_first = sorted(names, key=len, reverse=True)
    any_name = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)")
    return lambda text: any_name.sub(lambda match: labels[match[0]], text)
