"""The limit on the size of a sweep, which is checked before the sweep is expanded."""

from mltrace.errors import UsageError

# Every point is composed and planned before the first starts, and then stays in memory.
MAX_RUNS = 10_000
_LARGEST_SHOWN = 10**15


def check_runs(count: int, advice: str) -> None:
    """Refuse a sweep that is known to have at least `count` runs, if that is too many."""
    if count > MAX_RUNS:
        raise UsageError(
            f"This would start at least {min(count, _LARGEST_SHOWN):,} runs, and the limit is "
            f"{MAX_RUNS:,}. {advice}"
        )
