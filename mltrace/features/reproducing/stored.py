"""Read the config and the provenance of a stored run, in the form that running it again needs."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from mltrace.comparison.arms import counted, left_out_remarks
from mltrace.config import references
from mltrace.config.references import References
from mltrace.console import say
from mltrace.errors import UsageError
from mltrace.jobs import variables
from mltrace.jobs.values import flatten
from mltrace.probes import provenance
from mltrace.probes.provenance import Provenance
from mltrace.record import tag_names
from mltrace.record.run import NAMES, Run
from mltrace.record.secrets.redact import MASK
from mltrace.wording import listing

# The keys that a config commonly refers to, and those that commonly refer to others.
_REFERRED_TO = re.compile(r"(vars|paths|args|env|ports)\..*|bs|steps|log_steps|lr|scenario")
_REFERRING = re.compile(
    r"(.*\.)?(args|env|paths|vars|torchrun)\..*|(.*\.)?command|script|cwd|python|bs|steps|lr"
    r"|(samples|tokens)_per_step|profiler\.launch_skip"
)
# A replica is composed again as a lone one, in which these keys have other values.
_PLACE_OF_REPLICA = re.compile(r"\$\{(replicas?|first_gpu)\}")


def runs_to_reproduce(runs: list[Run]) -> list[Run]:
    """Return the runs that count, or all of them if none does, as the user has named them."""
    kept = counted(runs)
    # A point that never started has no code to check out.
    started = [run for run in kept if tag_names.HOST in run.tags] or kept
    if started:
        for remark in left_out_remarks([runs]):
            say(remark)
        return started
    for run in runs:
        say(f"{run.id} was {run.why_left_out}. It is reproduced and compared all the same.")
    return [replace(r, deleted=False, tags={**r.tags, tag_names.EXCLUDED: ""}) for r in runs]


def map_strings(value: Any, change: Callable[[str, str], Any], key: str = "") -> Any:
    """Return a copy of a config in which each string is replaced by change(dotted key, string)."""

    def child(name: str, item: Any) -> Any:
        return map_strings(item, change, f"{key}.{name}" if key else name)

    if is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in fields(value)]
        return replace(value, **{name: child(name, getattr(value, name)) for name in names})
    if isinstance(value, dict):
        return {name: child(name, item) for name, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change, key) for item in value]
    return change(key, value) if isinstance(value, str) else value


@dataclass(frozen=True, eq=False)
class OriginalRun:
    """A run that is to be reproduced."""

    run: Run
    config: dict[str, Any]
    provenance: Provenance
    # None if the run is too old to have recorded them.
    references: References | None

    @classmethod
    def load(cls, run: Run) -> "OriginalRun":
        config, facts = run.artifact(NAMES.config), run.artifact(NAMES.provenance)
        if not (config and facts):
            raise UsageError(
                f"Run {run.id} has no record of its config and code: it was imported, never "
                "started, or is not uploaded in full. Choose another, or run `mltrace sync`."
            )
        written = run.artifact(NAMES.references)
        try:
            return cls(
                run,
                dict(yaml.safe_load(config.read_bytes())),
                provenance.parse_moved(facts.read_text()),
                dict(yaml.safe_load(written.read_bytes())) if written else None,
            )
        except (yaml.YAMLError, ValueError, TypeError) as error:
            raise UsageError(
                f"The record of run {run.id} is damaged. See `mltrace verify {run.id}`."
            ) from error

    @property
    def cwd(self) -> Path:
        return Path(self.provenance["cwd"])

    @property
    def root(self) -> Path:
        """The folder that a checkout stands for: the repository, or else the working directory."""
        git = self.provenance["git"]
        return Path(git["root"]) if git else self.cwd

    @property
    def script(self) -> Path | None:
        script = self.provenance["script"]
        return Path(script["path"]) if script else None

    @property
    def profiler(self) -> str:
        """The value for profiler=. Runs from before the tag existed could only use ncu."""
        has_profiler = self.config["profiler"] not in (None, "none")
        return self.run.tags.get(tag_names.PROFILER, "ncu") if has_profiler else "none"

    def config_with_vars_filled(self) -> dict[str, Any]:
        """Return the config with the command as the job got it."""
        command = variables.filled(self.config.get("command", []), self.config.get("vars", {}))
        return self.config | {"command": command}

    def kept_references(self, keys: Collection[str]) -> References:
        """Return the references that still hold when these keys get new values."""
        gone = [*keys, "tags", "tracking", "search", "repeats", "resume", "parallel"]
        kept = {
            k: v for k, v in (self.references or {}).items() if not references.overlaps(k, gone)
        }
        return dict(map_strings(kept, lambda _, text: self._with_own_place(text)))

    def _with_own_place(self, text: str) -> str:
        return _PLACE_OF_REPLICA.sub(lambda found: str(self.config.get(found[1])), text)

    def check_nothing_is_stale(self, keys: Collection[str], new: dict[str, Any]) -> None:
        """Without its references, refuse a new value whose old one is also in another key."""
        if self.references is not None:
            return
        before, now = flatten(self.config), flatten(new)
        others = [k for k in before if _REFERRING.fullmatch(k) and not references.overlaps(k, keys)]
        for key, old in before.items():
            is_changed = references.overlaps(key, keys) and now.get(key) != old
            if is_changed and _REFERRED_TO.fullmatch(key) and old not in ("", "null", MASK):
                whole = re.compile(rf"(?<![\d.]){re.escape(old)}(?!\.?\d)")
                if stale := [other for other in others if whole.search(before[other])]:
                    raise UsageError(
                        f"Run {self.run.id} is too old to have recorded which keys refer to {key}, "
                        f"and its value is also in {listing(stale)}. Set those too: to the new "
                        "value if they refer to it, or else to the old one."
                    )

    def config_to_compose(self, store: str, keys: Collection[str]) -> dict[str, Any]:
        """Return the config for one run of one replica, without what planning had added to it.

        Only what refers to `keys`, which get new values, is resolved again. The rest stays as it
        ran, even if it came from the environment or the clock.
        """
        resolved = map_strings(self.config, lambda _, text: references.escaped(text))
        following = references.following(self.kept_references(keys), keys)
        config = references.put_back(resolved, following)
        config |= {"repeats": 1, "resume": False, "parallel": False, "tags": {}}
        config.pop("search", None)
        # Runs that shared an output with each other must not lose it to their reproduction.
        config.pop("shared_output", None)
        config["tracking"]["uri"] = store
        if self.profiler == "none":
            config["profiler"] = None
        if config.get("engine") == "frontier":
            # Frontier times the kernels itself, and takes the rest of the shape from its model.
            del config["timing"]
            config["shape"] = {"max_model_len": config["shape"]["max_model_len"]}
            config["paths"]["frontier"] = str(self.cwd)
        if "nodes" in config:
            # The rendezvous was valid only for the original job.
            config["nodes"] |= dict.fromkeys(("rank", "master", "port"))
        if "torchrun" in config:
            config["torchrun"].setdefault("standalone", None)
        if "replicas" in config:
            config["replicas"] = 1
        return config
