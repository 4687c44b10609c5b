r"""The reader for the user's own regular expressions, from the `patterns` config key.

    patterns.loss='iter (?P<step>\d+): (\S+)'        reads        iter 10: 0.86

A group named `step` gives the step, and any other named group gives the series of that name. If
there is no such group, the first unnamed group gives the series that is named after the pattern.
A pattern sees the whole line, including its prefixes.
"""

import re
from collections.abc import Iterator, Mapping

from mltrace.errors import UsageError
from mltrace.formats.logs.fields import to_numbers, to_step
from mltrace.formats.logs.lines import Line
from mltrace.formats.logs.observations import NO_STEP, Evaluation, Observation, Tick, readings
from mltrace.formats.logs.readers.base import Context, Reader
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


def _key_for(name: str) -> str:
    """Return the metric key: `loss` gives train/loss, and `eval_wer` gives eval/wer."""
    name = re.sub(r"^eval_", "eval/", name)
    return key_part(name if "/" in name else f"train/{name}")


class PatternReader(Reader):
    SOURCE = "pattern"
    STEP_SOURCES = (SOURCE,)

    def __init__(self, patterns: Mapping[str, str]) -> None:
        """Compile the patterns. Raise `UsageError` for one that cannot work."""
        super().__init__(Context())
        self._patterns = {name: _compile(name, text) for name, text in patterns.items()}
        self.wants_every_line = bool(patterns)
        # The names of the patterns that have not yet given a number.
        self.unmatched = set(patterns)

    def read(self, line: Line) -> Iterator[Observation]:
        for name, pattern in self._patterns.items():
            match = pattern.search(line.with_prefixes)
            if match is None:
                continue
            texts = match.groupdict("")
            step = to_step(texts.pop("step", None))
            unnamed_groups = set(range(1, pattern.groups + 1)) - set(pattern.groupindex.values())
            if unnamed_groups and not texts:
                texts[name] = match[min(unnamed_groups)] or ""
            values = to_numbers((_key_for(key), text.rstrip(",;")) for key, text in texts.items())
            if values or step is not None:
                self.unmatched.discard(name)
            if values and all(key.startswith("eval/") for key in values):
                yield Evaluation(line.time)
            elif step is not None:
                yield Tick(self.SOURCE, step, line.time, has_values=bool(values))
            yield from readings(values, NO_STEP if step is None else step, line.time)
