"""Remove what launchers, containers and loggers put before a line, and keep who wrote it.

    3: 2026-03-02T10:00:00Z [rank7]: step 10 | loss 0.86

This line has three prefixes. Without them it is `step 10 | loss 0.86`, written by rank 7. Knowing
the writer matters because all ranks share one log, and their lines are mixed.
"""

import re

from mltrace.formats.logs.line_shapes import by_shape, place_of

TRACEBACK = "Traceback (most recent call last)"

# 10:00:00    10:00:00,114    10:00:00.123Z
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
# The same with an optional date:    2026-03-02T10:00:00    03/02 10:00:00
_TIME = rf"(?:(?:\d{{4}}[-/])?\d\d[-/]\d\d(?:/\d{{4}})?[T _])?{_CLOCK}"
_LEVEL = r"(?:DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)"
# train.py:212
_SOURCE_LINE = r"[\w./\-]{1,200}:\d{1,6}"
# A prefix takes at most one space after it, because a traceback's indentation has a meaning.
# A named group holds the name of the writer.
_KNOWN_PREFIXES = (
    # torch and torchrun:    [rank3]:
    r"\[(?:rank|default)(?P<rank>\d{1,9})\]: ?",
    # srun --label:    3:
    r" {0,4}(?P<task>\d{1,5}): ",
    # mpirun --tag-output:    [1,3]<stdout>:
    r"\[\d{1,9},(?P<mpi>\d{1,9})\]<std(?:out|err)>: ?",
    # vLLM and Ray:    (EngineCore_0 pid=812)
    r"\((?P<process>[\w.\- ]{0,80}pid=\d{1,9})[^)]{0,80}\) ?",
    # kubectl logs --prefix:    [pod/train-0/main]
    r"\[(?P<pod>pod/[^\] ]{1,200})\] ",
    # The script's own:    [Rank 3/8]    [GPU3]
    r"\[(?i:rank|gpu)[ :=_]{0,2}(?P<own>\d{1,9})(?:/\d{1,9})?\]:? ?",
    # Python's logging and loguru:    2026-03-02 10:00:00,114 - root - INFO -
    rf"{_TIME} [-|] (?:[\w.]{{1,100}} - )?{_LEVEL} *[-|] (?:[\w.:<>]{{1,200}} - )?",
    # Hydra, sglang and others:    [2026-03-02 10:00:00,114][train][INFO] -
    rf"\[{_TIME}[^\]]{{0,40}}\](?:\[[\w.]{{1,100}}\]\[{_LEVEL}\] -)? ?",
    # Containers:    2026-03-02T10:00:00.123Z
    rf"{_TIME} ",
    # glog:    W0302 10:00:00.114 812 api.py:897]
    rf"\[?[DIWEF]\d{{3,4}} (?:{_CLOCK} +(?:\d{{1,15}} )?)?{_SOURCE_LINE}\] ",
    # A level alone:    [INFO]    INFO:root:    INFO
    rf"\[{_LEVEL}\] ?|{_LEVEL}:(?:[\w.]{{1,100}}:)? ?|{_LEVEL} ",
    # A source line alone:    [logging.py:96:log_dist]
    rf"\[{_SOURCE_LINE}(?::\w{{1,100}})?\] ",
)
_PREFIX = re.compile("|".join(_KNOWN_PREFIXES))
# The groups in which the writer's name is its rank.
_RANK_GROUPS = ("rank", "task", "mpi", "own")
# torch's prefix, which can also stand in the middle of a line:    [rank3]:
_TORCH_RANK = re.compile(r"\[(?:rank|default)\d{1,9}\]:")
_TRACEBACK_FRAME = '  File "'
_MAX_PREFIXES = 8
_MAX_LEARNED = 16
_MAX_LEARNED_CHARS = 200


# A line's text without its prefixes, its writer and its rank. The writer tells apart the processes
# that share a log. It is empty if no prefix names one.
Stripped = tuple[str, str, int | None]


class Prefixes:
    """Knows the common prefixes, and learns any other from the first two lines of a traceback."""

    def __init__(self) -> None:
        self._patterns = [_PREFIX]
        self._places = by_shape(self._find_places)
        # If the previous line began a traceback, this is the text before the word "Traceback".
        self._candidate = ""

    def strip(self, text: str) -> Stripped:
        """Remove the prefixes of the next line. Call it for the lines in their order."""
        stripped = self._strip(text)
        candidate, rest = self._candidate, stripped[0]
        self._candidate = rest.partition(TRACEBACK)[0] if TRACEBACK in rest else ""
        if candidate.strip() and self._learn(candidate, rest):
            return self._strip(text)
        return stripped

    def strip_appended(self, text: str, bar_end: int) -> Stripped | None:
        """Return the text that was written onto the end of an unfinished line, if there is any.

        A progress bar does not end its line, so a traceback often starts right behind the bar.
        `bar_end` is where the bar ends, or 0 if the line has none.
        """
        rank = _TORCH_RANK.search(text, bar_end)
        start = rank.start() if rank else bar_end
        return self._strip(text[start:]) if start else None

    def _strip(self, text: str) -> Stripped:
        position, writer, rank = self._places(text)
        return text[position:], text[writer] if writer else "", int(text[rank]) if rank else None

    def _find_places(self, text: str) -> tuple[int, slice | None, slice | None]:
        """Return where the prefixes end, and where they name the writer and the rank."""
        position, writer, rank = 0, None, None
        for _ in range(_MAX_PREFIXES):
            for pattern in self._patterns:
                if match := pattern.match(text, position):
                    break
            if match is None:
                break
            position = match.end()
            if match.lastgroup:
                # The innermost name is the most exact: one task of srun can hold several ranks.
                writer = place_of(match, match.lastgroup)
                rank = writer if match.lastgroup in _RANK_GROUPS else rank
        return position, writer, rank

    def _learn(self, candidate: str, text: str) -> bool:
        """Add the candidate as a prefix if it also stands before the traceback's first frame."""
        is_full = len(self._patterns) > _MAX_LEARNED
        if is_full or len(candidate) > _MAX_LEARNED_CHARS or _TRACEBACK_FRAME not in text:
            return False
        # Its digits may change from line to line, as those of a time do.
        pattern = re.compile(re.sub(r"\d+", r"\\d{1,20}", re.escape(candidate)))
        match = pattern.match(text)
        if match is None or not text.startswith(_TRACEBACK_FRAME, match.end()):
            return False
        self._patterns.append(pattern)
        self._places = by_shape(self._find_places)  # This forgets the cached places.
        return True
