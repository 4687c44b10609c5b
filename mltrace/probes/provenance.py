"""What a run was made of: code, packages, hardware and environment."""

import hashlib
import os
import platform
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from mltrace.probes import nvml
from mltrace.record import manifest
from mltrace.record.files import write_json, write_text
from mltrace.record.redact import secrets_in_file
from mltrace.record.rundir import OUTPUTS, RunDir

_MAX_TEXT_BYTES = 10 << 20
_MAX_UNTRACKED = 200
_RELEVANT = re.compile(
    r"(CUDA|CUBLAS|CUDNN|NVIDIA|NVTE|NCCL|GLOO|UCX|FI|(PY)?TORCH\w*?|TRITON|XLA|OMP|MKL|OPENBLAS"
    r"|NUMEXPR|HF|TRANSFORMERS|TOKENIZERS|ACCELERATE|SGLANG|VLLM|FLASHINFER|SLURM|CONDA|LD)_"
    r"|PYTHON|PATH$|VIRTUAL_ENV$"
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


def _output(command: Sequence[str], cwd: Path, env: Mapping[str, str]) -> str | None:
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=30,
            # Out of reach of the terminal's Ctrl-C, which is meant for the job.
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.decode(errors="surrogateescape")


def _keep(run: RunDir, artifact: Path, text: str) -> None:
    # A traceback, or `set -x`, echoes the code's secrets into the log.
    run.remember_secrets(secrets_in_file(artifact.name, text))
    write_text(artifact, run.redactor().file(artifact.name, text))


def _git(folder: Path, run: RunDir) -> dict[str, Any] | None:
    def git(*args: str) -> str | None:
        return _output(["git", "--no-optional-locks", *args], folder, os.environ)

    head = git("rev-parse", "--show-toplevel", "HEAD")
    if head is None:
        return None
    root, commit = head.splitlines()
    # The user's settings must not change the format. Binary files may be checkpoints: no --binary.
    plain = ("--no-color", "--no-ext-diff", "--no-textconv", "--no-relative")
    diff = git("diff", *plain, "--src-prefix=a/", "--dst-prefix=b/", "HEAD")
    if diff and len(diff) <= _MAX_TEXT_BYTES:
        _keep(run, run.artifacts.diff, diff)
    others = ("ls-files", "-z", "--others", "--exclude-standard", "--directory", "--full-name")
    ours = (f"--exclude={name}" for name in (OUTPUTS, "mlruns", "mlflow.db*", ".mlflow.db*"))
    untracked = (git(*others, *ours, "--", ":/") or "").split("\0")[:-1]
    return {
        "root": root,
        "commit": commit,
        "branch": (git("branch", "--show-current") or "").strip() or None,
        "remote": run.redactor().tree((git("remote", "get-url", "origin") or "").strip()) or None,
        "dirty": None if diff is None else bool(diff),
        "diff_stored": run.artifacts.diff.exists(),
        "untracked": untracked[:_MAX_UNTRACKED],
    }


def _script(script: Path, run: RunDir) -> dict[str, str]:
    digest = manifest.digest(script)
    if script.stat().st_size <= _MAX_TEXT_BYTES and b"\0" not in (source := script.read_bytes()):
        _keep(
            run, run.artifacts.script_copies / script.name, source.decode(errors="surrogateescape")
        )
    return {"path": str(script), "sha256": digest}


def _digest(path: Path, skip_lines: int = 0) -> str | None:
    if not path.exists():
        return None
    return hashlib.sha256(path.read_bytes().split(b"\n", skip_lines)[-1]).hexdigest()


def own_version() -> str:
    try:
        return metadata.version("mltrace-gpu")
    except metadata.PackageNotFoundError:
        return "unknown (not installed)"


def record(subject: Subject, run: RunDir) -> dict[str, str]:
    """Write the provenance artifacts, and return the tags that summarise them."""
    # The code comes first, as people go on editing it once a job is under way.
    script = _script(subject.script, run) if subject.script else None
    sources = [_script(path, run) for path in subject.sources]
    git = _git(subject.code_dir, run)
    artifacts, redactor = run.artifacts, run.redactor()
    machine = nvml.inventory()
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
            "driver": machine.driver,
            "cuda_driver": machine.cuda,
            "gpus": [asdict(gpu) for gpu in subject.gpus],
            "env": redactor.tree(env),
        },
    )
    if subject.python:
        packages = _output([subject.python, "-c", _LIST_PACKAGES], subject.cwd, subject.env)
        if packages:
            write_text(artifacts.packages, packages)
    if subject.gpus and (topology := _output(["nvidia-smi", "topo", "-m"], Path(), os.environ)):
        write_text(artifacts.topology, re.sub(r"\x1b\[\d*m", "", topology))
    limits = {gpu.power_limit_w for gpu in subject.gpus if gpu.power_limit_w}
    tags = {
        "mltrace.host": platform.node(),
        "mltrace.gpu": ", ".join(sorted({gpu.name for gpu in subject.gpus})),
        "mltrace.driver": subject.gpus and machine.driver,
        "mltrace.power_limit_w": ", ".join(f"{watts:g}" for watts in sorted(limits)),
        # The first line has the interpreter's path, which is of no consequence.
        "mltrace.packages_sha256": _digest(artifacts.packages, skip_lines=1),
        "mltrace.diff_sha256": _digest(artifacts.diff),
        "mltrace.script_sha256": script and script["sha256"],
        "mltrace.git_dirty": git and git["dirty"] is not None and str(git["dirty"]).lower(),
        "mlflow.source.name": subject.script,
        "mlflow.source.git.commit": git and git["commit"],
    }
    return {name: str(value) for name, value in tags.items() if value}
