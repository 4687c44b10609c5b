"""What a run recorded of itself, in the form that running it again needs."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from mltrace.errors import UsageError
from mltrace.record.model import CPU_MODEL_SHAPE
from mltrace.record.run import NAMES, Run


def with_texts(value: Any, change: Callable[[str, str], Any], key: str = "") -> Any:
    """A copy of a config in which each text has been through `change`, with its dotted key."""

    def under(name: str, item: Any) -> Any:
        return with_texts(item, change, f"{key}.{name}" if key else name)

    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{f.name: under(f.name, getattr(value, f.name)) for f in fields(value)}
        )
    if isinstance(value, dict):
        return {name: under(name, item) for name, item in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change, key) for item in value]
    return change(key, value) if isinstance(value, str) else value


def read_facts(provenance: Path) -> dict[str, Any]:
    """A reproduction's are given in terms of the folder that its checkout stood for."""
    text = provenance.read_text()
    if stands_for := json.loads(text).get("stands_for"):
        checkout, root = (json.dumps(path)[1:-1] for path in stands_for)
        text = text.replace(checkout, root)
    return {"sources": [], **json.loads(text)}


def _literal(_key: str, text: str) -> str:
    """What is left of ${...} in a resolved config is the shell's."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)


@dataclass(frozen=True, eq=False)
class Stored:
    run: Run
    config: dict[str, Any]
    facts: dict[str, Any]

    @classmethod
    def of(cls, run: Run) -> "Stored":
        config, provenance = run.artifact(NAMES.config), run.artifact(NAMES.provenance)
        if not (config and provenance):
            raise UsageError(
                f"Run {run.id} has no record of its config and code: it was imported, never "
                "started, or is not uploaded in full. Choose another, or run `mltrace sync`."
            )
        try:
            return cls(run, dict(yaml.safe_load(config.read_bytes())), read_facts(provenance))
        except (yaml.YAMLError, ValueError, TypeError) as error:
            raise UsageError(
                f"The record of run {run.id} is damaged. See `mltrace verify {run.id}`."
            ) from error

    @property
    def git(self) -> dict[str, Any]:
        return dict(self.facts["git"] or {})

    @property
    def root(self) -> Path:
        """The folder that a checkout stands for."""
        return Path(self.git.get("root") or self.facts["cwd"])

    def as_input(self, store: str) -> dict[str, Any]:
        """The config, without what planning had added, for one run of one replica."""
        config: dict[str, Any] = with_texts(self.config, _literal)
        config |= {"repeats": 1, "resume": False, "parallel": False}
        config["tracking"]["uri"] = store
        if config["profiler"] == "none":
            config["profiler"] = None
        if config.get("engine") == "frontier":
            del config["timing"]
            config["shape"] = {"max_model_len": config["shape"]["max_model_len"]}
            config["paths"]["frontier"] = self.facts["cwd"]
        if "nodes" in config:
            # The rendezvous was that job's own.
            config["nodes"] |= dict.fromkeys(("rank", "master", "port"))
        if "torchrun" in config:
            config["torchrun"].setdefault("standalone", None)
        if self.run.kind == "train" and config["script"] is None:
            unset = [name for name in CPU_MODEL_SHAPE if config["args"].get(name) is None]
            config["args"] |= {name: CPU_MODEL_SHAPE[name] for name in unset}
        if "replicas" in config:
            config["replicas"] = 1
        return config
