"""Remove what launchers, containers and loggers put before a line, and keep who wrote it."""

import re
from typing import NamedTuple

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_TIME = rf"(?:(?:\d{{4}}[-/])?\d\d[-/]\d\d(?:/\d{{4}})?[T _])?{_CLOCK}"
_LEVEL = r"(?:DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)"
_SOURCE_LINE = r"[\w./\-]{1,200}:\d{1,6}"
# A prefix takes at most one space after it, because a traceback's indentation has a meaning.
_PREFIX = re.compile(
    "|".join(
        (
            # torch and torchrun; srun --label; mpirun --tag-output.
            r"\[(?:rank|default)(?P<rank>\d{1,9})\]: ?",
            r" {0,4}(?P<task>\d{1,5}): ",
            r"\[\d{1,9},(?P<mpi>\d{1,9})\]<std(?:out|err)>: ?",
            # vLLM and Ray; kubectl logs --prefix; a rank in the script's own words.
            r"\((?P<process>[\w.\- ]{0,80}pid=\d{1,9})[^)]{0,80}\) ?",
            r"\[(?P<pod>pod/[^\] ]{1,200})\] ",
            r"\[(?i:rank|gpu)[ :=_]{0,2}(?P<own>\d{1,9})(?:/\d{1,9})?\]:? ?",
            # Times, levels and source lines, as Python's logging and glog write them.
            rf"{_TIME} [-|] (?:[\w.]{{1,100}} - )?{_LEVEL} *[-|] (?:[\w.:<>]{{1,200}} - )?",
            rf"\[{_TIME}[^\]]{{0,40}}\](?:\[[\w.]{{1,100}}\]\[{_LEVEL}\] -)? ?",
            rf"{_TIME} ",
            rf"\[?[DIWEF]\d{{3,4}} (?:{_CLOCK} +(?:\d{{1,15}} )?)?{_SOURCE_LINE}\] ",
            rf"\[{_LEVEL}\] ?|{_LEVEL}:(?:[\w.]{{1,100}}:)? ?|{_LEVEL} ",
            rf"\[{_SOURCE_LINE}(?::\w{{1,100}})?\] ",
        )
    )
)
_TORCH_RANK = re.compile(r"\[(?:rank|default)\d{1,9}\]:")
_RANK_GROUPS = ("rank", "task", "mpi", "own")
_MAX_PREFIXES = 8
_MAX_LEARNED = 16
_MAX_LEARNED_CHARS = 200
TRACEBACK = "Traceback (most recent call last)"


class Stripped(NamedTuple):
    text: str
    # Tells the processes that share a log apart. It is empty if no prefix names one.
    writer: str
    rank: int | None


def _shape(prefix: str) -> str:
    """Return a regular expression for the prefix in which any digits may change."""
    return re.sub(r"\d+", r"\\d{1,20}", re.escape(prefix))


class Prefixes:
    """Knows the common prefixes, and learns any other from the first lines of a traceback."""

    def __init__(self) -> None:
        self._learned: list[re.Pattern[str]] = []
        self._before_traceback = ""

    def strip(self, text: str) -> Stripped:
        stripped = self._strip(text)
        if self._learn(stripped.text):
            return self._strip(text)
        return stripped

    def strip_appended(self, text: str, start: int) -> Stripped | None:
        """Return what was written onto an unfinished line, such as a bar that ends at `start`."""
        rank = _TORCH_RANK.search(text, start)
        start = rank.start() if rank else start
        return self._strip(text[start:]) if start else None

    def _strip(self, text: str) -> Stripped:
        position, writer, rank = 0, "", None
        for _ in range(_MAX_PREFIXES):
            match = _PREFIX.match(text, position) or self._match_learned(text, position)
            if match is None:
                break
            position = match.end()
            if match.lastgroup:
                # The innermost name is the most exact: srun's task can hold several ranks.
                writer = match[match.lastgroup]
                rank = int(writer) if match.lastgroup in _RANK_GROUPS else rank
        return Stripped(text[position:], writer, rank)

    def _match_learned(self, text: str, position: int) -> re.Match[str] | None:
        for pattern in self._learned:
            if match := pattern.match(text, position):
                return match
        return None

    def _learn(self, text: str) -> bool:
        """Text that stands before both `Traceback` and the frame under it is a prefix."""
        candidate = self._before_traceback
        self._before_traceback = text[: max(text.find(TRACEBACK), 0)]
        if not candidate.strip() or len(candidate) > _MAX_LEARNED_CHARS:
            return False
        if len(self._learned) >= _MAX_LEARNED or '  File "' not in text:
            return False
        pattern = re.compile(_shape(candidate))
        match = pattern.match(text)
        if match is None or not text.startswith('  File "', match.end()):
            return False
        self._learned.append(pattern)
        return True
