"""tqdm's progress bars in a script's own loop, and which of them count training steps."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mltrace.formats.logs import fields
from mltrace.formats.logs.observations import LOSS, Evaluation, Line, Observation, Reading, Tick
from mltrace.formats.logs.readers.step_lines import as_series, read_fields

_FRAME = re.compile(
    r"(?:\d%\|[^|]{0,1000}\| *(?P<n>\d{1,15})/(?P<total>\d{1,15})|(?<!\d)(?P<count>\d{1,15})it)"
    r" \[(?P<status>[^\]]{0,1000})\](?P<nested> *\x1b\[A)?"
)
# The title of a bar that counts something other than training steps.
_CHORE = re.compile(
    r"(?:^|\])\W*(?:(?:down|up)?load|fetch|map|filter|tokeniz|sav|writ|generat|eval|valid|test)"
    r"[^\]|]*$",
    re.IGNORECASE,
)
_EPOCH = re.compile(r"\bepochs?\b(?:\W{0,3}(\d{1,9}))?", re.IGNORECASE)
_NUMBERS = re.compile(r" *(?:[-+]?\d[\d.]*(?:e[-+]?\d+)?|\bnan\b|\binf\b)")
_MAX_TITLE_CHARS = 120
_MAX_KINDS = 50
SOURCE_PREFIX = "bar"
LOOP_PREFIX = f"{SOURCE_PREFIX} of a loop"


class Frame(NamedTuple):
    """One drawing of a bar."""

    title: str
    n: int
    total: int | None
    # What stands in the brackets: times, the rate, and the script's values.
    status: str
    nested: bool
    # Its place in the line.
    start: int
    end: int

    @property
    def is_chore(self) -> bool:
        return bool(self.title and _CHORE.search(self.title))


def frames(text: str) -> list[Frame]:
    found, end = [], 0
    for match in _FRAME.finditer(text) if "%|" in text or "it [" in text else ():
        before = text[end : match.start()][-_MAX_TITLE_CHARS:].rstrip("0123456789").rstrip()
        title = before[:-1].strip() if before.endswith(":") else ""
        total = int(match["total"]) if match["total"] else None
        n, end = int(match["n"] or match["count"]), match.end()
        found.append(Frame(title, n, total, match["status"], bool(match["nested"]), *match.span()))
    return found


@dataclass
class _Kind:
    """The bars with one title apart from its numbers, or the untitled bars of one length."""

    source: str
    titled: bool
    n: int
    epoch: int | None
    has_advanced: bool = False
    has_wanted_length: bool = False
    shows_loss: bool = False
    counts_epochs: bool = False

    @property
    def evidence(self) -> tuple[bool, bool, bool]:
        return self.has_wanted_length, self.shows_loss, self.epoch is not None


class BarReader:
    """A bar counts steps if it is `steps` long, shows a loss, or has an epoch in its title."""

    MARKERS = ("%|", "it [")

    def __init__(self, steps: int | None, redact: Callable[[str], str]) -> None:
        self._steps = steps
        self._redact = redact
        self._kinds: dict[str | int | None, _Kind] = {}
        self._best: list[_Kind] = []
        # A complete bar's values and their writer. They count once nothing redraws them.
        self._final: tuple[list[Observation], str] = [], ""
        # The length of the longest bar that shows no sign of counting steps.
        self.other_length = 0

    @property
    def source(self) -> str | None:
        return self._best[0].source if len(self._best) == 1 else None

    @property
    def is_ambiguous(self) -> bool:
        return len(self._best) > 1

    @property
    def is_named(self) -> bool:
        """Whether the `steps` setting names the bar that counts steps."""
        return bool(self._best) and self._best[0].has_wanted_length

    @property
    def is_titled(self) -> bool:
        """Whether something other than their length shows that the bars belong together."""
        return bool(self._best) and (self._best[0].titled or self._best[0].shows_loss)

    def read(self, frame: Frame, line: Line, with_values: bool) -> Iterator[Observation]:
        if fields.mentions_evaluation(frame.title):
            yield Evaluation(line.first_byte)
            return
        values = {} if frame.is_chore else self._values(frame)
        kind = None if frame.is_chore else self._kind(frame, LOSS in values)
        if kind is None:
            return
        advanced = self._update(kind, frame, LOSS in values)
        readings = [Reading(key, value, frame.n, line.last_byte) for key, value in values.items()]
        tick = Tick(kind.source, frame.n, line.first_byte, False, frame.total, kind.epoch)
        yield tick
        if kind.source != self.source or not with_values:
            return
        if frame.n == frame.total:
            self._final = [tick, *readings], line.writer
        elif advanced:
            yield from readings

    def take_final_values(self) -> tuple[list[Observation], str]:
        final, self._final = self._final, ([], "")
        return final

    def _values(self, frame: Frame) -> dict[str, float]:
        text = f"{frame.title}, {','.join(frame.status.split(',')[2:])}"
        if "loss" not in text.lower():
            return {}
        found = read_fields(text)
        counters = fields.step_names(found)
        values = [field for name, field in found.items() if name not in counters]
        return as_series(values, False, self._redact)

    def _kind(self, frame: Frame, shows_loss: bool) -> _Kind | None:
        key = _NUMBERS.sub("", frame.title) or frame.total
        if key not in self._kinds:
            epoch = _epoch_number(frame)
            has_wanted_length = frame.total is not None and frame.total == self._steps
            if not (shows_loss or epoch is not None or has_wanted_length):
                self.other_length = max(self.other_length, frame.total or 0)
                return None
            if len(self._kinds) >= _MAX_KINDS:
                return None
            source = f"{LOOP_PREFIX} {len(self._kinds)}"
            self._kinds[key] = _Kind(source, isinstance(key, str), frame.n, epoch)
        return self._kinds[key]

    def _update(self, kind: _Kind, frame: Frame, shows_loss: bool) -> bool:
        """Returns whether the bar has advanced."""
        epoch, advanced = _epoch_number(frame), frame.n > kind.n
        if epoch is None or kind.epoch is None:
            kind.counts_epochs |= bool(_EPOCH.search(f"{frame.title} {frame.status.split('=')[0]}"))
        elif epoch > kind.epoch and frame.n >= kind.n:
            # A bar over the epochs is renamed as often as it advances.
            kind.counts_epochs = abs(frame.n - epoch) <= 1
        kind.has_advanced |= advanced
        kind.has_wanted_length |= frame.total is not None and frame.total == self._steps
        kind.shows_loss |= shows_loss
        kind.n, kind.epoch = frame.n, epoch
        candidates = [
            one
            for one in self._kinds.values()
            if one.has_advanced and (one.has_wanted_length or not one.counts_epochs)
        ]
        most = max((one.evidence for one in candidates), default=None)
        self._best = [one for one in candidates if one.evidence == most]
        return advanced


def _epoch_number(frame: Frame) -> int | None:
    match = _EPOCH.search(frame.title)
    return int(match[1]) if match and match[1] else None
