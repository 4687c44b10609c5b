"""Pick the search that a command line's config asks for."""

from mltrace.config.compose import Composer
from mltrace.errors import UsageError
from mltrace.sweep.points import PointGroup, points_in
from mltrace.sweep.search import Search, SearchFactory


def _choose(composer: Composer, groups: list[PointGroup]) -> Search | None:
    points = points_in(groups)
    has_sweeper = composer.plugin("sweeper")
    if not (has_sweeper or any(point.config.is_adaptive for point in points)):
        return None
    if any(point.plan.place for point in points):
        raise UsageError("Each node would choose different runs. Use hydra/launcher=slurm.")
    from mltrace.features.searches import key_search, optuna_study, repeats

    if has_sweeper:
        return optuna_study.Study(composer, groups)
    if any(point.config.search.key for point in points):
        return key_search.KeySearch(composer, groups)
    return repeats.AutoRepeats(groups)


SEARCHES: list[SearchFactory] = [_choose]
