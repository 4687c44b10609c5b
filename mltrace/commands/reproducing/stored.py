"""Read the config and the provenance of a stored run, in the form that running it again needs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from mltrace.analysis.comparison.arms import counted, left_out_remarks
from mltrace.errors import UsageError
from mltrace.jobs import variables
from mltrace.jobs.kinds import KINDS
from mltrace.probes import provenance
from mltrace.probes.provenance import Provenance
from mltrace.record import tag_names
from mltrace.record.run import NAMES, Run
from mltrace.report.console import say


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


def _escape_references(_key: str, text: str) -> str:
    """Hide ${...} from OmegaConf. Any that is left in a resolved config is meant for the shell."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


@dataclass(frozen=True, eq=False)
class OriginalRun:
    """A run that is to be reproduced."""

    run: Run
    config: dict[str, Any]
    provenance: Provenance

    @classmethod
    def load(cls, run: Run) -> "OriginalRun":
        config, facts = run.artifact(NAMES.config), run.artifact(NAMES.provenance)
        if not (config and facts):
            raise UsageError(
                f"Run {run.id} has no record of its config and code: it was imported, never "
                "started, or is not uploaded in full. Choose another, or run `mltrace sync`."
            )
        try:
            return cls(
                run,
                dict(yaml.safe_load(config.read_bytes())),
                provenance.parse_moved(facts.read_text()),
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

    def config_to_compose(self, store: str) -> dict[str, Any]:
        """Return the config for one run of one replica, without what planning had added to it."""
        config: dict[str, Any] = map_strings(self.config, _escape_references)
        config |= {"repeats": 1, "resume": False, "parallel": False}
        config.pop("search", None)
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
        KINDS[self.run.kind].complete_stored_config(config)
        return config
