"""Add up the time of modules, with the repeated layers of a model as one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from mltrace.features.traces.profile import Phase, Profile

_MODEL = "(the model)"


class ModuleTime(NamedTuple):
    """The own time in a step of one module, or of several repeated ones."""

    name: str
    module_class: str
    layers: int
    forward_s: float
    backward_s: float

    @property
    def seconds(self) -> float:
        return self.forward_s + self.backward_s

    @property
    def label(self) -> str:
        return self.name or _MODEL


def main_model(profile: Profile) -> str:
    """Return the class of the model of which the most modules were called."""
    counts = Counter(path.partition(".")[0] for path in sorted(profile.modules))
    return counts.most_common(1)[0][0] if counts else ""


def _patterns(classes: Mapping[str, str]) -> dict[str, str]:
    """Return each path with a "*" for the index of each repeated layer in it.

    Numbered siblings of one class are repeated layers. But among other classes, as in a Sequential
    of Linear and ReLU, only those that have layers of their own are.
    """
    siblings: dict[str, dict[str, str]] = defaultdict(dict)
    for path in classes:
        while "." in path:
            parent, _, name = path.rpartition(".")
            siblings[parent][name] = classes.get(path, "")
            path = parent
    repeated = set()
    for parent, children in siblings.items():
        counts = Counter(kind for name, kind in children.items() if name.isdigit())
        for name, kind in children.items():
            has_layers = f"{parent}.{name}" in siblings
            if name.isdigit() and counts[kind] > 1 and (has_layers or len(counts) == 1):
                repeated.add(f"{parent}.{name}")

    def pattern(path: str) -> str:
        parent, dot, name = path.rpartition(".")
        # with_stack=True gives a module no name, only its class and a number.
        if name.rpartition("_")[0] == classes.get(path) and parent:
            name = f"{classes[path]}_*"
        return f"{pattern(parent)}.{'*' if path in repeated else name}" if dot else path

    return {path: pattern(path) for path in classes}


def names(profile: Profile, are_summed: bool) -> dict[str, str]:
    """Return each module's name as in `named_modules`. Another model's start with its class."""
    main = main_model(profile)
    paths = _patterns(profile.modules) if are_summed else {path: path for path in profile.modules}
    return {
        path: name.partition(".")[2] if name.partition(".")[0] == main else name
        for path, name in paths.items()
    }


def listed(paths: Iterable[str], summed_names: Mapping[str, str]) -> str:
    """Return words such as "blocks.*.mlp.up and 1 more", or nothing if there are no modules."""
    distinct = list(dict.fromkeys(summed_names[path] or _MODEL for path in paths))
    return f"{distinct[0]} and {len(distinct) - 1} more" if distinct[1:] else "".join(distinct)


def own_times(profile: Profile, are_summed: bool) -> list[ModuleTime]:
    """Return every module that was called, the longest first."""
    seconds: dict[tuple[str, Phase], float] = defaultdict(float)
    for place in profile.fitted_places:
        seconds[place.module, place.phase] += place.seconds
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, name in names(profile, are_summed).items():
        groups[name, profile.modules[path]].append(path)
    times = []
    for (name, module_class), paths in groups.items():
        forward_s, backward_s = (
            sum(seconds[path, phase] for path in paths) for phase in (Phase.FORWARD, Phase.BACKWARD)
        )
        times.append(ModuleTime(name, module_class, len(paths), forward_s, backward_s))
    return sorted(times, key=lambda time: -time.seconds)


def tree(profile: Profile) -> Iterator[tuple[float, ModuleTime]]:
    """Yield each module with the time of all within it, and where its bar begins.

    A module comes before its children, whose bars lie side by side under its own.
    """
    own = own_times(profile, are_summed=True)
    totals = {time.name: time._replace(forward_s=0.0, backward_s=0.0) for time in reversed(own)}
    others = {path.partition(".")[0] for path in profile.modules} - {main_model(profile)}

    def lineage(name: str) -> list[str]:
        above = lineage(name.rpartition(".")[0]) if name and name not in others else []
        return [*above, name] if name in totals else above

    for time in own:
        for name in lineage(time.name):
            *what, forward_s, backward_s = totals[name]
            totals[name] = ModuleTime._make(
                [*what, forward_s + time.forward_s, backward_s + time.backward_s]
            )
    # Where the next child of each module begins.
    free_s: dict[str | None, float] = {None: 0.0}
    for name in sorted(totals, key=lambda n: [(-totals[up].seconds, up) for up in lineage(n)]):
        parent = [None, *lineage(name)][-2]
        free_s[name] = free_s[parent]
        free_s[parent] += totals[name].seconds
        yield free_s[name], totals[name]
