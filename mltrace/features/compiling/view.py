"""Say when runs with a cold and a warm compiler cache are averaged or compared."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from mltrace.comparison.arms import Arm
from mltrace.comparison.view import View
from mltrace.record import tag_names
from mltrace.wording import listing

_COMPILE_S = "torch/compile_s"
# Inductor does not count the graphs that bypass its cache, though their kernels are cached. Such a
# run seems cold if it compiles this many times as long as a repeat, and this many seconds longer.
_COLD_FACTOR, _COLD_S = 2.0, 3.0
_ADVICE = (
    f"That changes wall_s, startup_s, warmup_s and {_COMPILE_S}, but not the steady step. To "
    "compare those, run again now that the cache is warm."
)


def _seconds_by_cache(arm: Arm) -> dict[str, list[float]]:
    seconds = defaultdict(list)
    times = arm.values(_COMPILE_S)
    for run, time in zip(arm.usual, times, strict=False):
        if tag_names.COMPILER_CACHE in run.tags:
            seconds[run.tags[tag_names.COMPILER_CACHE]].append(time)
        elif max(times) > max(_COLD_FACTOR * min(times), min(times) + _COLD_S):
            is_slow = time > _COLD_FACTOR * min(times)
            seconds["probably cold" if is_slow else "probably warm"].append(time)
    return seconds


def _in_words(seconds: dict[str, list[float]]) -> str:
    """Return words such as "1 cold in 31.0 s, 2 warm in 4.9 s"."""
    return ", ".join(f"{len(s)} {cache} in {fmean(s):.1f} s" for cache, s in seconds.items())


class _CompilerCache(View):
    def warnings(self, arms: Sequence[Arm]) -> Iterator[str]:
        found = {arm.name: seconds for arm in arms if (seconds := _seconds_by_cache(arm))}
        if len({cache for seconds in found.values() for cache in seconds}) > 1:
            details = listing(f"{name} ({_in_words(seconds)})" for name, seconds in found.items())
            yield f"The runs compiled with a cold and a warm compiler cache: {details}. {_ADVICE}"

    def remarks(self, arms: Sequence[Arm]) -> Iterator[str]:
        # The repeats of a single arm get no warnings.
        return self.warnings(arms if len(arms) == 1 else ())


VIEWS = [_CompilerCache()]
