"""What a run was made of: code, packages, hardware and environment."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

from mltrace.probes import code, inputs, nvml
from mltrace.record import tag_names
from mltrace.record.files import write_json, write_text
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.names import SecretNames
from mltrace.record.secrets.redact import MASK, Redactor

_RELEVANT = re.compile(
    r"(CUDA|CUBLAS|CUDNN|NVIDIA|NVTE|NCCL|GLOO|UCX|FI|(PY)?TORCH\w*?|TRITON|XLA|OMP|MKL|OPENBLAS"
    r"|NUMEXPR|HF|TRANSFORMERS|TOKENIZERS|ACCELERATE|SGLANG|VLLM|FLASHINFER|SLURM|CONDA|LD)_"
    r"|PYTHON|PATH$|VIRTUAL_ENV$"
)
# These say where things are, and differ from shell to shell.
_PLACES = re.compile(
    r"(SLURM|CONDA|LD)_|VIRTUAL_ENV|.*(PATH|HOME|DIR|VISIBLE_DEVICES|MASTER_PORT)$"
)
# Runs in the job's interpreter, which may be old and may have no pip.
_LIST_PACKAGES = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.metadata as m, platform
print("# Python", platform.python_version(), sys.executable)
found = {}
for d in m.distributions():
    fields = d.metadata
    found.setdefault(str(fields["Name"]), fields["Version"])
for name in sorted(found, key=str.lower):
    print("%s==%s" % (name, found[name]))
"""


@dataclass(frozen=True)
class Subject:
    """The job to describe. `code_dir` lies in the repository of the user's code, if any."""

    code_dir: Path
    script: Path | None
    python: str | None
    cwd: Path
    env: Mapping[str, str]
    configured_env: Sequence[str]
    gpus: Sequence[nvml.Gpu]
    sources: Sequence[Path]
    # Of all its commands.
    words: Sequence[str]
    # In a reproduction: the temporary checkout, and the folder that it stands for.
    stands_for: tuple[Path, Path] | None
    secret_names: SecretNames


def _digest(path: Path, skip_lines: int = 0) -> str | None:
    if not path.exists():
        return None
    return hashlib.sha256(path.read_bytes().split(b"\n", skip_lines)[-1]).hexdigest()


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"{key} {before.get(key, '(none)')} is now {now.get(key, '(none)')}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]


def environment_changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Of the variables that bear on performance. Secrets are left out."""
    now = Redactor().tree(dict(now))
    names = [
        name
        for name in {**before, **now}
        if _RELEVANT.match(name)
        and not _PLACES.match(name)
        and MASK not in before.get(name, "") + now.get(name, "")
    ]
    return changes(*({name: env[name] for name in names if name in env} for env in (before, now)))


def own_version() -> str:
    try:
        return metadata.version("mltrace-gpu")
    except metadata.PackageNotFoundError:
        return "unknown (not installed)"


def record(subject: Subject, run: RunDir) -> dict[str, str]:
    """Write the provenance artifacts, and return the tags that summarise them."""
    # The code comes first, as people go on editing it once a job is under way.
    names = subject.secret_names
    script = code.script(subject.script, run, names) if subject.script else None
    sources = [code.script(path, run, names) for path in subject.sources]
    text = " ".join(subject.words)
    git = code.repository(subject.code_dir, text, run, names)
    git = git or code.repository(subject.cwd, text, run, names)
    artifacts, redactor = run.artifacts, Redactor(run.redactor().values, names)
    machine = nvml.inventory()
    found = inputs.fingerprints(subject.words, subject.cwd, run.header.created)
    own = (subject.script, *subject.sources)
    env = {
        name: value
        for name, value in sorted(subject.env.items())
        if _RELEVANT.match(name) or name in subject.configured_env
    }
    write_json(
        artifacts.provenance,
        {
            "mltrace": own_version(),
            "host": platform.node(),
            "system": f"{platform.system()} {platform.release()} {platform.machine()}",
            "cpus": len(os.sched_getaffinity(0)),
            "cwd": str(subject.cwd),
            "python": subject.python,
            "script": script,
            "sources": sources,
            "git": git,
            "stands_for": subject.stands_for and list(map(str, subject.stands_for)),
            "inputs": {
                w: v
                for w, v in found.items()
                if subject.cwd / w not in own and redactor.text(w) == w
            },
            "driver": machine.driver,
            "cuda_driver": machine.cuda,
            "gpus": [asdict(gpu) for gpu in subject.gpus],
            "env": redactor.tree(env),
        },
    )
    if subject.python:
        packages = code.output([subject.python, "-c", _LIST_PACKAGES], subject.cwd, subject.env)
        if packages:
            write_text(artifacts.packages, packages)
    if subject.gpus and (topology := code.output(["nvidia-smi", "topo", "-m"], Path(), os.environ)):
        write_text(artifacts.topology, re.sub(r"\x1b\[\d*m", "", topology))
    limits = {gpu.power_limit_w for gpu in subject.gpus if gpu.power_limit_w}
    untracked = sorted(path for path in artifacts.untracked.rglob("*") if path.is_file())
    parts = [
        git and [git[k] for k in ("commit", "untracked_code", "unkept_sha256")],
        *map(_digest, (artifacts.diff, *untracked)),
    ]
    parts += [one["sha256"] for one in (script, *sources) if one]
    tags = {
        tag_names.CODE_SHA256: hashlib.sha256(repr(parts).encode()).hexdigest(),
        tag_names.HOST: platform.node(),
        tag_names.GPU: ", ".join(sorted({gpu.name for gpu in subject.gpus})),
        tag_names.DRIVER: subject.gpus and machine.driver,
        tag_names.POWER_LIMIT_W: ", ".join(f"{watts:g}" for watts in sorted(limits)),
        # The first line has the interpreter's path, which is of no consequence.
        tag_names.PACKAGES_SHA256: _digest(artifacts.packages, skip_lines=1),
        tag_names.DIFF_SHA256: _digest(artifacts.diff),
        tag_names.SCRIPT_SHA256: script and script["sha256"],
        tag_names.GIT_DIRTY: git and git["dirty"] is not None and str(git["dirty"]).lower(),
        tag_names.SOURCE_NAME: subject.script,
        tag_names.COMMIT: git and git["commit"],
    }
    return {name: str(value) for name, value in tags.items() if value}


def note_writes(subject: Subject, run: RunDir) -> None:
    """After the job: which inputs changed while it ran. Those named as outputs were none."""
    facts = json.loads(run.artifacts.provenance.read_bytes())
    outputs = {word for key, word in inputs.named(subject.words) if inputs.names_an_output(key)}
    began = run.header.created
    if written := [w for w in facts["inputs"] if inputs.changed_since(subject.cwd / w, began)]:
        facts["written"] = [word for word in written if word not in outputs]
        for word in outputs.intersection(written):
            del facts["inputs"][word]
        write_json(run.artifacts.provenance, facts)
