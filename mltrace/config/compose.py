"""Compose the config of every point of a command line, by Hydra's rules.

All points are composed before the first one starts, so a mistake in the last costs no GPU time.
"""

import copy
import itertools
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import compose, version
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from mltrace.config import hydra_internals, overrides
from mltrace.config.arguments import Arguments
from mltrace.config.drafts import Draft
from mltrace.config.overrides import check_run_count
from mltrace.config.recipes import RecipeSource
from mltrace.config.usage_errors import CONFIG_GROUPS, as_usage_errors, keys_of, profiler_choices
from mltrace.console import say
from mltrace.errors import UsageError
from mltrace.jobs.kinds import kind_named
from mltrace.jobs.profilers import all_profilers
from mltrace.record.params import CONF
from mltrace.report.progress import counted

# Checking this many points takes long enough to be announced.
_MANY_POINTS = 50


def _user_config_dirs(arguments: Arguments) -> list[Path]:
    """Return the user's config folders. Refuse a chosen file there that a shipped one hides."""
    folders = [folder.resolve() for folder in (*arguments.config_dirs, Path("conf"))]
    folders = [folder for folder in dict.fromkeys(folders) if folder.is_dir() and folder != CONF]
    for folder, group in itertools.product(folders, CONFIG_GROUPS):
        for own in (folder / group).glob("*.yaml"):
            shipped = CONF / group / own.name
            is_chosen = any(own.stem in override for override in arguments.overrides)
            if is_chosen and shipped.exists() and shipped.read_bytes() != own.read_bytes():
                raise UsageError(
                    f"{own} has the name of a file that ships with mltrace. Rename it."
                )
    return folders


def _combinations(axes: Mapping[str, list[str]]) -> Iterator[dict[str, str]]:
    """Yield every way to choose one KEY=VALUE for each key."""
    for words in itertools.product(*axes.values()):
        yield dict(zip(axes, words, strict=True))


def _value_as_count(word: str) -> int:
    value = word.partition("=")[2]
    return int(value) if value.isdecimal() else 1


class Composer:
    """Composes the points of one command line. `hydra_session` creates it."""

    def __init__(self, job: str, arguments: Arguments) -> None:
        self._job = job
        self._arguments = arguments
        with self._as_usage_errors():
            self.overrides = overrides.parse(arguments.overrides)
            # The first point shows the settings of the whole sweep. An interval() cannot
            # affect those settings, and is refused later unless a study uses it.
            discrete = [item for item in self.overrides.values() if not item.is_interval_sweep()]
            words = [overrides.first(override) for override in discrete]
            first = compose(job, words, return_hydra_config=True)
        # Composing is slow, so `draft` uses this config if it is asked for the same point.
        self._unused = {tuple(words): first}
        # The composed files, by the words that chose them. No other setting is applied to them.
        self._files: dict[tuple[str, ...], DictConfig] = {}
        # The values of each swept key, numbered in the order in which they were first used.
        self._positions: dict[str, dict[str, int]] = defaultdict(dict)
        self.hydra: DictConfig = first.hydra
        self._groups = {*CONFIG_GROUPS, *self.hydra.runtime.choices}
        for key, override in self.overrides.items():
            if override.is_sweep_override() and re.match(r"hydra(?!\.launcher\.)[./]", key):
                raise UsageError(f"{key} applies to the whole sweep. Give it one value.")
        self.is_sweep = arguments.multirun or self.hydra.mode == RunMode.MULTIRUN
        if self.is_sweep:
            # A recipe can sweep too. The command line wins over it.
            params = self.hydra.sweeper.get("params") or {}
            with self._as_usage_errors():
                of_recipe = overrides.parse([f"{key}={value}" for key, value in params.items()])
            self.overrides = of_recipe | self.overrides

    @property
    def swept(self) -> dict[str, Override]:
        """The overrides that give their key several values."""
        return {key: item for key, item in self.overrides.items() if item.is_sweep_override()}

    def plugin(self, role: str) -> str | None:
        """Return the class name of the "launcher" or "sweeper", or None for Hydra's basic one."""
        target = str(self.hydra[role]._target_)
        return None if target.startswith(hydra_internals.BUILT_IN_PLUGINS) else target

    @contextmanager
    def _as_usage_errors(self) -> Iterator[None]:
        """Do as `as_usage_errors`, and also explain two errors that only composing raises."""
        try:
            with warnings.catch_warnings(action="ignore"), as_usage_errors(self._job):
                yield
        except AttributeError as error:
            # OmegaConf raises this if a map is added to a key that is null.
            key = re.search(r"full_key: (\S+)", str(error))
            if not key:
                raise
            raise UsageError(f"Hydra cannot add to {key[1]} here. Set it in a recipe.") from error
        except AssertionError as error:
            # OmegaConf raises this if a key is set under one that is null.
            words = self._arguments.overrides
            keys = [word.partition("=")[0] for word in words if "profiler." in word]
            if not keys:
                raise
            raise UsageError(f"{keys[0]} needs a profiler. Add {profiler_choices()}.") from error

    def _sets_a_value(self, key: str) -> bool:
        """Return whether the key is one of the job's own, and does not choose a config file."""
        return key.partition(".")[0] in keys_of(self._job) and key not in self._groups

    def _compose(self, words: Mapping[str, str]) -> DictConfig:
        """Return what Hydra's `compose` gives for these words, which are listed by their keys.

        Hydra merges the chosen files, and then sets the values. The first step takes nearly all
        the time, so it is done only once for each choice of files.
        """
        values = {key: word for key, word in words.items() if self._sets_a_value(key)}
        choice = tuple(word for key, word in words.items() if key not in values)
        if choice not in self._files:
            self._files[choice] = compose(self._job, list(choice), bool(self.plugin("launcher")))
        config = copy.deepcopy(self._files[choice])
        settings = [overrides.parse_word(word) for word in values.values()]
        hydra_internals.apply_overrides(settings, config)
        return config

    def draft(self, chosen: Mapping[str, str]) -> Draft:
        """Compose one point. `chosen` has a KEY=VALUE in Hydra's syntax for each swept key."""
        keys = {**self.overrides, **chosen}
        words = {key: chosen.get(key) or overrides.first(self.overrides[key]) for key in keys}
        swept = [(key, word.partition("=")[2].strip("'\"")) for key, word in chosen.items()]
        seen = self._positions
        positions = {key: seen[key].setdefault(value, len(seen[key]) + 1) for key, value in swept}
        with self._as_usage_errors():
            config = self._unused.pop(tuple(words.values()), None) or self._compose(words)
            launcher: Any = {}
            if self.plugin("launcher"):
                # The launcher's defaults refer to these two keys, which Hydra has not set.
                config.hydra.job.name = f"mltrace-{self._job}"
                config.hydra.sweep.dir = ""
                launcher = OmegaConf.to_container(config.hydra.launcher, resolve=True)
            command = self._arguments.command
            return Draft(self._job, config, swept, chosen, command, launcher, positions)

    def trial(self, settings: Sequence[str], arm: Draft | None = None) -> Draft:
        """Compose the point that a search has chosen, from settings such as ["bs=32"].

        The other swept keys get the values that they have in `arm`.
        """
        with self._as_usage_errors():
            chosen = {key: str(item.input_line) for key, item in overrides.parse(settings).items()}
        return self.draft({**(arm.chosen if arm else {}), **chosen})

    def grid(self) -> list[Draft]:
        """Compose one point for every combination of the swept keys' values."""
        counts = {key: overrides.count(override) for key, override in self.overrides.items()}
        swept = [key for key, count in counts.items() if count > 1]
        if swept and not self.is_sweep:
            key = swept[0]
            raise UsageError(
                f"{key} has several values. Add -m to sweep them; or write a list as "
                f"{key}=[A,B], and text as \"{key}='A,B'\"."
            )
        advice = "Lower repeats or replicas."
        if swept:
            advice = f"Give {' or '.join(swept)} fewer values, or lower repeats."
        total = math.prod(counts.values())
        check_run_count(total, advice)
        axes = {key: overrides.expand(self.overrides[key]) for key in swept}
        if axes:
            self._check_size(axes, advice)
        if total >= _MANY_POINTS:
            say(f"Checking {total:,} points before the first one starts.")
        drafts = []
        runs = 0
        for chosen in counted(_combinations(axes), total, "composed"):
            drafts.append(self.draft(chosen))
            # This count is exact even if repeats refers to a swept key.
            runs += math.prod(drafts[-1].multipliers().values())
            check_run_count(runs, advice)
        return drafts

    def _check_size(self, axes: Mapping[str, list[str]], advice: str) -> None:
        """Count the runs from a few points, as composing them all can take minutes.

        Only a choice of config file, or a sweep over repeats or replicas themselves, makes one
        point start more runs than another.
        """
        files = {key: words for key, words in axes.items() if key in CONFIG_GROUPS}
        runs = 0
        for chosen in _combinations(files):
            factors = self.draft(chosen).multipliers()
            for key in axes.keys() - files.keys():
                words = axes[key]
                factors[key] = sum(map(_value_as_count, words)) if key in factors else len(words)
            runs += math.prod(factors.values())
            check_run_count(runs, advice)


class _ShippedSource(hydra_internals.FolderSource):
    """mltrace's own config files. The profilers are imported only if a file asks for a schema."""

    @staticmethod
    def scheme() -> str:
        return "shipped"

    def is_config(self, config_path: str) -> bool:
        name, is_schema, _ = config_path.partition("_profiler_schema")
        if is_schema and (profiler := all_profilers().get(name)):
            ConfigStore.instance().store(config_path, profiler.schema, package="profiler")
        return super().is_config(config_path)


@contextmanager
def hydra_session(job: str, arguments: Arguments) -> Iterator[Composer]:
    """Set Hydra up for a command line, and yield its Composer."""
    ConfigStore.instance().store(f"{job}_schema", kind_named(job).schema)
    version.setbase("1.3")
    own = [(RecipeSource, folder) for folder in _user_config_dirs(arguments)]
    hydra_internals.initialize(job, [(_ShippedSource, CONF), *own])
    try:
        yield Composer(job, arguments)
    finally:
        GlobalHydra.instance().clear()


def restore(job: str, config: Mapping[str, Any], profiler: str, settings: Sequence[str]) -> Draft:
    """Compose a stored config. It overrides today's defaults, and `settings` override it."""
    ConfigStore.instance().store("stored", dict(config), group="arm", package="_global_")
    arguments = Arguments(["arm=stored", f"profiler={profiler}", *settings])
    with hydra_session(job, arguments) as composer:
        if composer.swept:
            raise UsageError("A reproduction takes one value for each key. Run it once for each.")
        return composer.draft({})
