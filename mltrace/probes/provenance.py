"""Record what a run was made of: its code, inputs, packages, hardware and environment."""

import functools
import hashlib
import json
import os
import platform
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from mltrace.imports import installed_version
from mltrace.probes import code, inputs, nvml
from mltrace.record import clock, tag_names
from mltrace.record.artifacts import Artifacts
from mltrace.record.files import write_json, write_text
from mltrace.record.model import Header
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.names import SecretNames
from mltrace.record.secrets.redact import MASK, Redactor

# The environment variables that can affect performance, and so are recorded.
_RELEVANT_VARIABLE = re.compile(
    r"(CUDA|CUBLAS|CUDNN|NVIDIA|NVTE|NCCL|GLOO|UCX|FI|(PY)?TORCH\w*?|TRITON|XLA|OMP|MKL|OPENBLAS"
    r"|NUMEXPR|HF|TRANSFORMERS|TOKENIZERS|ACCELERATE|SGLANG|VLLM|FLASHINFER|SLURM|CONDA|LD)_"
    r"|PYTHON|PATH$|VIRTUAL_ENV$"
)
# These only say where things are. They differ from shell to shell, so changes are not reported.
_LOCATION_VARIABLE = re.compile(
    r"(SLURM|CONDA|LD)_|VIRTUAL_ENV|.*(PATH|HOME|DIR|VISIBLE_DEVICES|MASTER_PORT)$"
)
# This runs in the job's interpreter, which may be old and may have no pip. Its first line has the
# interpreter, and when each folder of packages last changed.
_LIST_PACKAGES = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.metadata as m, json, os, platform, re, site
folders = [*sys.path, site.getusersitepackages()]
changed = {f: os.stat(f).st_mtime_ns if os.path.exists(f) else None for f in folders}
print(json.dumps([sys.executable, changed]))
print("# Python", platform.python_version(), sys.executable)
found = {}
for d in m.distributions():
    # Parsing all of the metadata would take the job much more CPU time.
    head = (d.read_text("METADATA") or "").partition("\\n\\n")[0]
    fields = dict(re.findall(r"(?m)^(Name|Version): (.+)", head))
    fields = fields if len(fields) == 2 else d.metadata
    found.setdefault(str(fields["Name"]), fields["Version"])
for name in sorted(found, key=str.lower):
    print("%s==%s" % (name, found[name]))
"""
# The lists of packages so far, each with the times of its folders, by how Python was started.
_package_lists: dict[tuple[object, ...], tuple[dict[str, int | None], str]] = {}


@dataclass(frozen=True)
class Subject:
    """The job whose provenance is recorded."""

    # A folder in the repository of the user's code, if there is a repository.
    code_dir: Path
    script: Path | None
    python: str | None
    cwd: Path
    env: Mapping[str, str]
    # The names of the variables that the config sets.
    configured_env: Sequence[str]
    gpus: Sequence[nvml.Gpu]
    # Further files that are copied and hashed like the script.
    sources: Sequence[Path]
    # The words of all its commands, which are searched for the names of inputs.
    words: Sequence[str]
    # If it runs in a temporary checkout: that, and the original folder that it stands for.
    stands_for: tuple[Path, Path] | None
    secret_names: SecretNames


class Provenance(TypedDict):
    """The content of provenance.json. Older runs lack the optional fields."""

    mltrace: str
    host: str
    system: str
    cpus: int
    cwd: str
    python: str | None
    script: code.Script | None
    sources: NotRequired[list[code.Script]]
    git: code.GitState | None
    stands_for: NotRequired[list[str] | None]
    # The fingerprint of each input, by the word that names it in the command.
    inputs: NotRequired[dict[str, str]]
    driver: str | None
    cuda_driver: str | None
    gpus: list[dict[str, object]]
    env: dict[str, str]
    # The inputs that changed while the job ran. It is present only if something changed.
    written: NotRequired[list[str]]


def parse(text: str | bytes) -> Provenance:
    """Parse the content of a provenance.json."""
    return cast(Provenance, json.loads(text))


def parse_moved(text: str, new_place: Path | None = None) -> Provenance:
    """Parse a provenance.json, with the paths of a temporary checkout moved to a new place.

    By default that is the folder that the checkout stood for.
    """
    stands_for = parse(text).get("stands_for")
    if stands_for:
        # The paths are replaced in the JSON text, so they are escaped in the same way.
        folders = (stands_for[0], str(new_place or stands_for[1]))
        old, new = (json.dumps(folder)[1:-1] for folder in folders)
        text = text.replace(old, new)
    return parse(text)


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Describe each key whose value differs between the two mappings."""
    return [
        f"{key} {before.get(key, '(none)')} is now {now.get(key, '(none)')}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]


def environment_changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Describe the changes to the variables that affect performance, other than to secrets."""
    now = Redactor().tree(dict(now))

    def matters(name: str) -> bool:
        is_secret = MASK in before.get(name, "") + now.get(name, "")
        is_location = _LOCATION_VARIABLE.match(name)
        return bool(_RELEVANT_VARIABLE.match(name)) and not (is_location or is_secret)

    old = {name: value for name, value in before.items() if matters(name)}
    return changes(old, {name: value for name, value in now.items() if matters(name)})


def own_version() -> str:
    """Return the version of mltrace."""
    return installed_version("mltrace-gpu")


def _record_code_and_describe(subject: Subject, run: RunDir) -> Provenance:
    # The code comes first, as people go on editing it once a job has started.
    names = subject.secret_names
    script = code.record_script(subject.script, run, names) if subject.script else None
    sources = [code.record_script(path, run, names) for path in subject.sources]
    job = (subject.words, subject.cwd, subject.script)
    git = code.record_repository(subject.code_dir, *job, run, names)
    git = git or code.record_repository(subject.cwd, *job, run, names)
    redactor = Redactor(run.redactor().values, names)
    machine = nvml.inventory()
    fingerprints = inputs.fingerprints(subject.words, subject.cwd, run.header.created)
    for word in list(fingerprints):
        is_code = subject.cwd / word in (subject.script, *subject.sources)
        if is_code or redactor.text(word) != word:
            del fingerprints[word]
    env = {
        name: value
        for name, value in sorted(subject.env.items())
        if _RELEVANT_VARIABLE.match(name) or name in subject.configured_env
    }
    return Provenance(
        mltrace=own_version(),
        host=platform.node(),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpus=len(os.sched_getaffinity(0)),
        cwd=str(subject.cwd),
        python=subject.python,
        script=script,
        sources=sources,
        git=git,
        stands_for=list(map(str, subject.stands_for)) if subject.stands_for else None,
        inputs=fingerprints,
        driver=machine.driver,
        cuda_driver=machine.cuda,
        gpus=[asdict(gpu) for gpu in subject.gpus],
        env=redactor.tree(env),
    )


def _digest(path: Path, skip_lines: int = 0) -> str | None:
    if not path.exists():
        return None
    return hashlib.sha256(path.read_bytes().split(b"\n", skip_lines)[-1]).hexdigest()


def _code_hash(facts: Provenance) -> str:
    """Return one hash of all the code. Resuming compares it with stored runs: do not change it."""
    git = facts["git"]
    commit = [git["commit"], git["untracked_code"], git["unkept_sha256"]] if git else None
    uncommitted = [git["diff_sha256"], *git["untracked_sha256"]] if git else [None]
    parts = [commit, *uncommitted, *script_hashes(facts)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def script_hashes(facts: Provenance) -> list[str]:
    """Return the hashes of the script and of its further source files."""
    return [script["sha256"] for script in (facts["script"], *facts.get("sources", ())) if script]


def _changed_ns(folder: str) -> int | None:
    try:
        return Path(folder).stat().st_mtime_ns
    except OSError:
        return None


def _packages(python: str, cwd: Path, env: Mapping[str, str]) -> str | None:
    """List an interpreter's packages. In a sweep, do so again only if they may have changed."""
    prefixes = ("PYTHON", "PYENV", "PATH", "HOME")
    settings = sorted(item for item in env.items() if item[0].startswith(prefixes))
    key = (python, os.path.realpath(python), cwd, *settings)
    if key in _package_lists:
        changed, packages = _package_lists[key]
        if changed == {folder: _changed_ns(folder) for folder in changed}:
            return packages
    output = code.command_output([python, "-c", _LIST_PACKAGES], cwd, env) or ""
    found = re.search(r'(?m)^(\[".*\])\n(?=# Python)', output)
    if not found:
        return None
    executable, changed = json.loads(found[1])
    packages = output.replace(found[0], "", 1)
    # A wrapper may choose another interpreter the next time. Only of pyenv's is it known how.
    is_pyenv = Path(python).parts[-3:-1] == (".pyenv", "shims")
    if is_pyenv:
        choices = [folder / ".python-version" for folder in (cwd, *cwd.parents)]
        choices.append(Path(python).parents[1] / "version")
        changed |= {str(path): _changed_ns(str(path)) for path in choices}
    if is_pyenv or executable == python:
        _package_lists[key] = changed, packages
    return packages


@functools.cache
def _topology() -> str:
    topology = code.command_output(["nvidia-smi", "topo", "-m"], Path(), os.environ)
    # nvidia-smi underlines its heading with terminal escapes.
    return re.sub(r"\x1b\[\d*m", "", topology or "")


def record(subject: Subject, run: RunDir) -> dict[str, str]:
    """Write the provenance artifacts, and return the tags that summarise them."""
    artifacts = run.artifacts
    facts = _record_code_and_describe(subject, run)
    write_json(artifacts.provenance, facts)
    if subject.python and (packages := _packages(subject.python, subject.cwd, subject.env)):
        write_text(artifacts.packages, packages)
    if subject.gpus and (topology := _topology()):
        write_text(artifacts.topology, topology)
    git, script = facts["git"], facts["script"]
    limits = {gpu.power_limit_w for gpu in subject.gpus if gpu.power_limit_w}
    tags = {
        tag_names.CODE_SHA256: _code_hash(facts),
        tag_names.HOST: facts["host"],
        tag_names.GPU: ", ".join(sorted({gpu.name for gpu in subject.gpus})),
        tag_names.DRIVER: facts["driver"] if subject.gpus else None,
        tag_names.POWER_LIMIT_W: ", ".join(f"{watts:g}" for watts in sorted(limits)),
        # The first line has the interpreter's path, which does not affect a run.
        tag_names.PACKAGES_SHA256: _digest(artifacts.packages, skip_lines=1),
        tag_names.DIFF_SHA256: git["diff_sha256"] if git else None,
        tag_names.SCRIPT_SHA256: script["sha256"] if script else None,
        tag_names.GIT_DIRTY: json.dumps(git["dirty"]) if git and git["dirty"] is not None else None,
        tag_names.SOURCE_NAME: subject.script,
        tag_names.COMMIT: git["commit"] if git else None,
    }
    return {name: str(value) for name, value in tags.items() if value}


@contextmanager
def trial_record(
    subject: Subject, redactor: Redactor
) -> Iterator[tuple[dict[str, str], Artifacts]]:
    """Yield the tags and the artifacts that the job would have if it started now.

    They are recorded in a temporary run directory, which is deleted when the block ends.
    """
    with tempfile.TemporaryDirectory(prefix="mltrace-") as scratch:
        run = RunDir(Path(scratch))
        run.create(Header("", "", "", clock.now(), "", None), redactor).release()
        yield record(subject, run), run.artifacts


def note_writes(subject: Subject, run: RunDir) -> None:
    """Add to the provenance of a finished job which of its inputs changed while it ran.

    A changed path that the command names as an output was no input, and is removed from them.
    """
    facts = parse(run.artifacts.provenance.read_bytes())
    started = run.header.created
    changed = [
        word for word in facts["inputs"] if inputs.changed_since(subject.cwd / word, started)
    ]
    if changed:
        paths = inputs.possible_paths(subject.words)
        outputs = {word for key, word in paths if inputs.names_an_output(key)}
        facts["written"] = [word for word in changed if word not in outputs]
        for word in outputs.intersection(changed):
            del facts["inputs"][word]
        write_json(run.artifacts.provenance, facts)
