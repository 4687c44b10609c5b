"""Plan a stored config so that it runs in its checkout, and not in the user's folder."""

import os
import re
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mltrace.jobs.common import JobConfig
from mltrace.launch.kinds import plan_here
from mltrace.probes import code, inputs
from mltrace.record.redact import MASK
from mltrace.reproducing.checkout import Checkout
from mltrace.reproducing.stored import Stored, with_texts
from mltrace.runner.plan import Plan

_NO_PATHS = re.compile(r"(name|cwd|scenario|(tags|tracking|patterns|compare|stop)\..*)")
_BETWEEN_PATHS = re.compile(r"[\s:,;'\"]+")
_WORKLOADS = ("mltrace", "workloads")
# Runs in the job's interpreter.
_LIST_EDITABLE = """
import importlib.metadata as m, json
for d in m.distributions():
    origin = json.loads(d.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        print(origin["url"])
"""


def _texts(config: JobConfig) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    with_texts(asdict(config), lambda key, text: found.setdefault(key, []).append(text))
    return found


def lacking_secrets(config: JobConfig) -> list[str]:
    """The keys that are masked, other than variables that the environment has."""
    return [
        key
        for key, texts in _texts(config).items()
        if any(MASK in text for text in texts)
        and not (".env." in f".{key}" and key.rpartition(".")[2] in os.environ)
        and not _NO_PATHS.fullmatch(key)
    ]


def _unmasked(key: str, text: str) -> str | None:
    """A masked variable comes from the environment; without its value, it or a flag is dropped."""
    if MASK in text and ".env." in f".{key}":
        return os.environ.get(key.rpartition(".")[2])
    return None if text == MASK and ".args." in f".{key}" else text


def _link_inputs(config: JobConfig, cwd: Path, checkout: Checkout) -> None:
    named = []
    for key, texts in _texts(config).items():
        words = [*texts, *(word for text in texts for word in _BETWEEN_PATHS.split(text))]
        for flag, word in () if _NO_PATHS.fullmatch(key) else inputs.named(words):
            if word and len(word) < 256 and "\0" not in word:
                named.append((inputs.names_an_output(flag or key), cwd / word))
    outputs = {path for is_output, path in named if is_output}
    for path in outputs:
        # With its folders in place, no link further up can lead an output to the user's.
        if (here := checkout.moved(path)).parent.is_relative_to(checkout.path):
            with suppress(OSError):
                (here if path.is_dir() else here.parent).mkdir(parents=True, exist_ok=True)
    for path in (path for _, path in named if path not in outputs):
        checkout.link(path)


def _import_path(plan: Plan, stored: Stored, checkout: Checkout) -> list[str]:
    """An editable install, or PYTHONPATH, would import the user's files as they are now."""
    env = plan.command.environment(os.environ)
    listed = plan.python and code.output([plan.python, "-c", _LIST_EDITABLE], checkout.path, env)
    projects = (Path(unquote(urlsplit(url).path)) for url in (listed or "").splitlines())
    own = [checkout.moved(p) for p in projects if p.is_relative_to(checkout.root) and stored.git]
    folders = [folder / "src" if (folder / "src").is_dir() else folder for folder in own]
    given = [Path(entry) for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    for entry in given:
        checkout.link(entry)
    if not stored.git and (script := stored.facts["script"]) and not _is_built_in(script["path"]):
        given.append(Path(script["path"]).parent)
        checkout.drift.append("code: it was in no git repository, so only its script was kept")
        return list(map(str, given))
    return list(map(str, [*map(checkout.moved, given), *folders]))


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
        cwd = Path(config.cwd or ".").absolute()
    config = with_texts(config, _unmasked)
    here = checkout.moved(cwd)
    if not here.is_dir():
        here = here if here.is_relative_to(checkout.path) else checkout.path
        here.mkdir(parents=True, exist_ok=True)
    _link_inputs(config, cwd, checkout)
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
    if folders := _import_path(planned, stored, checkout):
        env = {**planned.command.env, "PYTHONPATH": os.pathsep.join(folders)}
        planned = replace(planned, command=replace(planned.command, env=env))
    return replace(planned, stands_for=(checkout.path, checkout.root))
