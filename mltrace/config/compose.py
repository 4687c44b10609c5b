"""From a command line to the config of every point, by Hydra's rules.

All points are composed before the first starts, so that a slip in the last costs no GPU time.
"""

import itertools
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import compose, version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from mltrace.config import overrides
from mltrace.config.arguments import Arguments
from mltrace.config.drafts import Draft
from mltrace.config.limits import check_runs
from mltrace.config.usage_errors import GROUPS, explained
from mltrace.errors import UsageError
from mltrace.jobs.kinds import KINDS
from mltrace.jobs.profilers import PROFILERS

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def _search_path(arguments: Arguments) -> list[Path]:
    folders = [folder.resolve() for folder in (*arguments.config_dirs, Path("conf"))]
    folders = [folder for folder in dict.fromkeys(folders) if folder.is_dir() and folder != CONF]
    for folder, group in itertools.product(folders, GROUPS):
        for own in (folder / group).glob("*.yaml"):
            shipped = CONF / group / own.name
            chosen = any(own.stem in override for override in arguments.overrides)
            if chosen and shipped.exists() and shipped.read_bytes() != own.read_bytes():
                raise UsageError(
                    f"{own} has the name of a file that ships with mltrace. Rename it."
                )
    return folders


def _combinations(axes: Mapping[str, list[str]]) -> Iterator[dict[str, str]]:
    for words in itertools.product(*axes.values()):
        yield dict(zip(axes, words, strict=True))


def _as_count(word: str) -> int:
    value = word.partition("=")[2]
    return int(value) if value.isdecimal() else 1


class Composer:
    """One command line. Use it within `session`."""

    def __init__(self, job: str, arguments: Arguments) -> None:
        self._job, self._arguments = job, arguments
        self._composed: dict[tuple[str, ...], DictConfig] = {}
        with self._explained():
            self.given = overrides.parse(arguments.overrides)
            # A range without steps has no first value, and is of no consequence here.
            listed = (one for one in self.given.values() if not one.is_interval_sweep())
            first = self._config([overrides.first(one) for one in listed])
        self.hydra: DictConfig = first.hydra
        self.is_sweep = arguments.multirun or self.hydra.mode == RunMode.MULTIRUN
        for key, one in self.given.items():
            if one.is_sweep_override() and re.match(r"hydra(?!\.launcher\.)[./]", key):
                raise UsageError(f"{key} holds for the whole sweep. Give it one value.")
        if self.is_sweep:
            params = self.hydra.sweeper.get("params") or {}
            with self._explained():
                self.given = overrides.parse([f"{k}={v}" for k, v in params.items()]) | self.given

    def plugin(self, role: str) -> str | None:
        """The class of the "launcher" or "sweeper", unless it is Hydra's basic one."""
        target = str(self.hydra[role]._target_)
        return None if target.startswith("hydra._internal.") else target

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(), explained(KINDS[self._job].schema):
                warnings.simplefilter("ignore")
                yield
        except AttributeError as error:
            # How OmegaConf answers a map that is added to a key that is null.
            if not (key := re.search(r"full_key: (\S+)", str(error))):
                raise
            raise UsageError(f"Hydra cannot add to {key[1]} here. Set it in a recipe.") from error
        except AssertionError as error:
            # How OmegaConf answers a key under one that is null.
            words = self._arguments.overrides
            keys = [word.partition("=")[0] for word in words if "profiler." in word]
            if not keys:
                raise
            raise UsageError(f"{keys[0]} needs a profiler. Add profiler=ncu.") from error

    def _config(self, words: Sequence[str]) -> DictConfig:
        key = tuple(words)
        if key not in self._composed:
            self._composed[key] = compose(self._job, list(words), return_hydra_config=True)
        return self._composed[key]

    def draft(self, chosen: Mapping[str, str]) -> Draft:
        """`chosen` has an override of one value for each key that is swept."""
        words = [chosen.get(k) or overrides.first(one) for k, one in self.given.items()]
        swept = [(key, word.partition("=")[2].strip("'\"")) for key, word in chosen.items()]
        with self._explained():
            self._config(words)
            config = self._composed.pop(tuple(words))
            launcher: Any = {}
            if self.plugin("launcher"):
                config.hydra.job.name, config.hydra.sweep.dir = f"mltrace-{self._job}", ""
                launcher = OmegaConf.to_container(config.hydra.launcher, resolve=True)
            return Draft(self._job, config, swept, self._arguments.command, launcher)

    def grid(self) -> list[Draft]:
        """Every combination of the swept keys' values."""
        counts = {key: overrides.count(one) for key, one in self.given.items()}
        swept = {key: count for key, count in counts.items() if count > 1}
        if swept and not self.is_sweep:
            key = next(iter(swept))
            raise UsageError(
                f"{key} has several values. Add -m to sweep them; or write a list as "
                f"{key}=[A,B], and text as \"{key}='A,B'\"."
            )
        advice = "Lower repeats or replicas."
        if swept:
            advice = f"Give {' or '.join(swept)} fewer values, or lower repeats."
        check_runs(math.prod(swept.values()), advice)
        axes = {key: overrides.values(self.given[key]) for key in swept}
        if axes:
            self._check_size(axes, advice)
        drafts, runs = [], 0
        for chosen in _combinations(axes):
            drafts.append(self.draft(chosen))
            # This is exact even where repeats is interpolated from a swept key.
            runs += math.prod(drafts[-1].multipliers().values())
            check_runs(runs, advice)
        return drafts

    def _check_size(self, axes: Mapping[str, list[str]], advice: str) -> None:
        """Count the runs from a few points, as composing them all can take minutes.

        Only a choice of config file, or a sweep over repeats or replicas themselves, makes one
        point start more runs than another.
        """
        files = {key: words for key, words in axes.items() if key in GROUPS}
        others = {key: words for key, words in axes.items() if key not in GROUPS}
        runs = 0
        for chosen in _combinations(files):
            factors = self.draft(chosen).multipliers()
            for key, words in others.items():
                factors[key] = sum(map(_as_count, words)) if key in factors else len(words)
            runs += math.prod(factors.values())
            check_runs(runs, advice)


@contextmanager
def session(job: str, arguments: Arguments) -> Iterator[Composer]:
    """As initialize_config_dir, which takes only one folder."""
    ConfigStore.instance().store(f"{job}_schema", KINDS[job].schema)
    for name, profiler in PROFILERS.items():
        ConfigStore.instance().store(f"{name}_profiler_schema", profiler.schema, package="profiler")
    version.setbase("1.3")
    search_path = create_config_search_path(str(CONF))
    for folder in _search_path(arguments):
        search_path.prepend("user", f"file://{folder}", SearchPathQuery(provider="schema"))
    Hydra.create_main_hydra2(job, search_path)
    try:
        yield Composer(job, arguments)
    finally:
        GlobalHydra.instance().clear()


def restore(job: str, config: Mapping[str, Any], settings: Sequence[str]) -> Draft:
    """A config that was resolved before, over today's defaults and under further settings."""
    ConfigStore.instance().store("stored", dict(config), group="arm", package="_global_")
    groups = ["arm=stored", f"profiler={'ncu' if config.get('profiler') else 'none'}"]
    with session(job, Arguments([*groups, *settings], False, [], False, [])) as composer:
        if any(one.is_sweep_override() for one in composer.given.values()):
            raise UsageError("A reproduction takes one value for each key. Run it once for each.")
        return composer.draft({})
