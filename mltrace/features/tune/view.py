"""Give a tuning's comparison its baseline, and say which speed-ups of an arm did nothing."""

from collections.abc import Iterator, Sequence

from mltrace.comparison.arms import Arm
from mltrace.comparison.view import View
from mltrace.record import tag_names
from mltrace.wording import listing


def listed(text: str | None) -> list[str]:
    """Return the names in a param or a tag such as [tf32,compile]."""
    return [name for name in (text or "").strip("[]").split(",") if name not in ("", "null")]


class _Speedups(View):
    def own_baseline(self, arms: Sequence[Arm]) -> Arm | None:
        sweeps = {(arm.runs[0].sweep, tag_names.TUNE_STAGE in arm.tags) for arm in arms}
        plain = [arm for arm in arms if arm.good and not listed(arm.config.get("speedups"))]
        # The survey comes first, and has only one run.
        return plain[-1] if plain and sweeps == {(plain[0].runs[0].sweep, True)} else None

    def warnings(self, arms: Sequence[Arm]) -> Iterator[str]:
        for arm in arms:
            runs = [run for run in arm.good if tag_names.SPEEDUPS in run.tags]
            asked = [name for run in runs for name in listed(run.params.get("speedups"))]
            applied = {name for run in runs for name in listed(run.tags[tag_names.SPEEDUPS])}
            if idle := [name for name in asked if name not in applied]:
                yield f"In {arm.name}, {listing(idle)} had no effect, and explains no difference."


VIEWS = [_Speedups()]
