"""The user's own regular expressions, from the `patterns` config key."""

import re
from collections.abc import Iterator, Mapping

from mltrace.errors import UsageError
from mltrace.formats.logs.observations import (
    NO_STEP,
    Evaluation,
    Line,
    Observation,
    Reading,
    Tick,
    to_number,
    to_step,
)
from mltrace.record.catalogue import key_part


def _compile(name: str, text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError) as error:
        raise UsageError(f"patterns.{name} is not a regular expression: {error}. Fix it.") from None
    if not pattern.groups:
        raise UsageError(
            f"patterns.{name} captures nothing. Put the number in a group, as in 'loss (\\S+)'."
        )
    return pattern


class PatternReader:
    """A group named `step` gives the step; any other named group gives the series of that name.

    The first unnamed group gives the series named after the pattern.
    """

    SOURCE = "pattern"

    def __init__(self, patterns: Mapping[str, str]) -> None:
        self.patterns = {name: _compile(name, text) for name, text in patterns.items()}
        self.unmatched = set(patterns)

    def read(self, line: Line) -> Iterator[Observation]:
        for name, pattern in self.patterns.items():
            match = pattern.search(line.text)
            if match is None:
                continue
            texts = match.groupdict("")
            step = to_step(to_number(texts.pop("step", "")))
            unnamed = set(range(1, pattern.groups + 1)) - set(pattern.groupindex.values())
            if unnamed and not texts:
                texts[name] = match[min(unnamed)] or ""
            numbers = ((_series(key), to_number(text.rstrip(",;"))) for key, text in texts.items())
            values = {key: value for key, value in numbers if value is not None}
            if values or step is not None:
                self.unmatched.discard(name)
            if values and all(key.startswith("eval/") for key in values):
                yield Evaluation(line.last_byte)
            elif step is not None:
                yield Tick(self.SOURCE, step, line.last_byte, bool(values))
            for key, value in values.items():
                yield Reading(key, value, NO_STEP if step is None else step, line.last_byte)


def _series(name: str) -> str:
    """`eval_wer` is eval/wer, as it is for the Trainer."""
    name = re.sub(r"^eval_", "eval/", name)
    return key_part(name if "/" in name else f"train/{name}")
