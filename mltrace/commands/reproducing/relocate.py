"""Plan a stored config so that it runs in its checkout, and not in the user's folder."""

import os
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from mltrace.commands.reproducing.checkout import Checkout
from mltrace.commands.reproducing.stored import Stored, with_texts
from mltrace.commands.reproducing.supplies import supply, unaliased
from mltrace.jobs import common
from mltrace.jobs.common import JobConfig
from mltrace.jobs.kinds import plan_here
from mltrace.probes import code
from mltrace.process.command import Command
from mltrace.record.secrets.redact import MASK
from mltrace.runner.plan import Plan

_NO_PATHS = re.compile(r"(name|cwd|scenario|(tags|tracking|patterns|compare|stop)\..*)")
_WORKLOADS = ("mltrace", "workloads")
# Runs in the job's interpreter.
_LIST_EDITABLE = """
import importlib.metadata as m, json
for d in m.distributions():
    origin = json.loads(d.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        print(origin["url"])
"""


def _texts(config: dict[str, Any]) -> dict[str, list[str]]:
    """Of the keys that may hold paths or secrets."""
    found: dict[str, list[str]] = {}
    with_texts(config, lambda key, text: found.setdefault(key, []).append(text))
    return {key: texts for key, texts in found.items() if not _NO_PATHS.fullmatch(key)}


def lacking_secrets(config: JobConfig) -> list[str]:
    """The keys that are masked, other than variables that the environment has."""
    return [
        key
        for key, texts in _texts(asdict(config)).items()
        if any(MASK in text for text in texts)
        and not (".env." in f".{key}" and key.rpartition(".")[2] in os.environ)
    ]


def _unmasked(key: str, text: str) -> str | None:
    """A masked variable comes from the environment; without its value, it or a flag is dropped."""
    if MASK in text and ".env." in f".{key}":
        return os.environ.get(key.rpartition(".")[2])
    return None if text == MASK and ".args." in f".{key}" else text


def _with_import_path(
    command: Command, python: str | None, stored: Stored, checkout: Checkout
) -> Command:
    """An editable install, or PYTHONPATH, would import the user's files as they are now."""
    env = command.environment(os.environ)
    listed = python and code.output([python, "-c", _LIST_EDITABLE], checkout.path, env)
    projects = (Path(unquote(urlsplit(url).path)) for url in (listed or "").splitlines())
    own = [checkout.moved(p) for p in projects if p.is_relative_to(checkout.root) and stored.git]
    inherited = "" if "PYTHONPATH" in command.env else stored.facts["env"].get("PYTHONPATH", "")
    entries = f"{inherited}{os.pathsep}{env.get('PYTHONPATH', '')}".split(os.pathsep)
    folders = [Path(entry) for entry in entries if entry]
    if stored.git:
        for folder in (folder for folder in folders if not checkout.moved(folder).exists()):
            checkout.bring(folder)
        folders = list(map(checkout.moved, folders))
        folders += [folder / "src" if (folder / "src").is_dir() else folder for folder in own]
    elif (script := stored.facts["script"]) and not _is_built_in(script["path"]):
        folders.append(Path(script["path"]).parent)
        checkout.drift.append("code: it was in no git repository, so only its script was kept")
    path = os.pathsep.join(dict.fromkeys(map(str, folders)))
    return replace(command, env={**command.env, "PYTHONPATH": path}) if path else command


def _is_built_in(script: str | Path) -> bool:
    return Path(script).parts[-3:-1] == _WORKLOADS


def _with_old_workload(plan: Plan, stored: Stored, checkout: Checkout) -> Plan:
    """mltrace may have changed since. A script of several files needs its whole checkout."""
    old = checkout.script
    whole = old and (not stored.facts["sources"] or old.is_relative_to(checkout.path))
    if not (old and whole and plan.script and _is_built_in(plan.script)):
        return plan
    argv = tuple(str(old) if word == str(plan.script) else word for word in plan.command.argv)
    return replace(plan, script=old, command=replace(plan.command, argv=argv))


def plan(job: str, config: JobConfig, stored: Stored, checkout: Checkout) -> Plan:
    cwd = Path(stored.facts["cwd"])
    if config.cwd != stored.config["cwd"]:
        cwd = common.working_dir(config)

    def spelt(key: str, text: str) -> str:
        return text if _NO_PATHS.fullmatch(key) else unaliased(text, checkout.root)

    config = with_texts(with_texts(config, _unmasked), spelt)
    here = checkout.moved(cwd)
    if not here.is_dir():
        here = here if here.is_relative_to(checkout.path) else checkout.path
        here.mkdir(parents=True, exist_ok=True)
    # A recipe's own variables name only what its other keys use.
    texts = {
        k: v for k, v in _texts(asdict(config)).items() if not k.startswith(("paths.", "vars."))
    }
    supply(texts, _texts(with_texts(stored.config, spelt)), cwd, stored, checkout)
    in_root = re.compile(rf"(?<![\w./\-]){re.escape(str(checkout.root))}(?![\w.\-])")
    script = stored.facts["script"] and Path(stored.facts["script"]["path"])

    def moved(key: str, text: str) -> str:
        path = Path(os.path.normpath(cwd / text))
        if _NO_PATHS.fullmatch(key):
            return text
        # A relative path that leads into the root, or out of it, would miss.
        crosses = path.is_relative_to(checkout.root) != cwd.is_relative_to(checkout.root)
        if path == script and checkout.script and checkout.script != here / text:
            return str(checkout.script)
        if crosses and "/" in text and not text.startswith("/") and os.path.lexists(path):
            return str(checkout.moved(path))
        return in_root.sub(lambda _: str(checkout.path), text)

    planned = plan_here(job, replace(with_texts(config, moved), cwd=str(here)))
    planned = _with_old_workload(planned, stored, checkout)
    commands = [_with_import_path(c, planned.python, stored, checkout) for c in planned.commands]
    service = planned.service and replace(planned.service, client=commands[-1])
    stands_for = (checkout.path, checkout.root)
    return replace(planned, command=commands[0], service=service, stands_for=stands_for)
