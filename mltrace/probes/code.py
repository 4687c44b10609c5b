"""The user's code: its commit, what differs from that, and the script."""

import hashlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mltrace.record import manifest
from mltrace.record.files import write_text
from mltrace.record.redact import secrets_in_file
from mltrace.record.rundir import OUTPUTS, RunDir

_MAX_TEXT_BYTES = 10 << 20
_MAX_UNTRACKED = 200
_MAX_UNTRACKED_BYTES = 1 << 20
# Of untracked files only code is kept: any other may be data, or a file of credentials.
_CODE = ("py", "sh", "cu", "cuh", "cpp", "c", "h")
_OTHERS = (
    *("ls-files", "-z", "--others", "--exclude-standard", "--full-name"),
    *(f"--exclude={name}" for name in (OUTPUTS, "mlruns", "mlflow.db*", ".mlflow.db*")),
)


def output(command: Sequence[str], cwd: Path, env: Mapping[str, str]) -> str | None:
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


def _keep(run: RunDir, artifact: Path, text: str) -> bool:
    """Returns whether a secret was masked, so that the copy is not the code that ran."""
    # A traceback, or `set -x`, echoes the code's secrets into the log.
    run.remember_secrets(secrets_in_file(artifact.name, text))
    kept = run.redactor().file(artifact.name, text)
    write_text(artifact, kept)
    return kept != text


def _git(folder: Path, *args: str) -> str | None:
    return output(["git", "--no-optional-locks", *args], folder, os.environ)


def _untracked_code(root: Path, run: RunDir) -> dict[str, bool] | None:
    """Keep it, and say of each file whether it was masked. None if there is too much."""
    skipped = ("--exclude=site-packages", "--exclude=__pycache__")
    listed = _git(root, *_OTHERS, *skipped, "--", *(f"*.{suffix}" for suffix in _CODE)) or ""
    names = [name for name in listed.split("\0") if name and not (root / name).is_symlink()]
    if len(names) > _MAX_UNTRACKED:
        return None
    return {
        name: _keep(run, run.artifacts.untracked / name, _text(root / name))
        for name in names
        if (root / name).is_file() and (root / name).stat().st_size <= _MAX_UNTRACKED_BYTES
    }


def _text(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape")


def repository(folder: Path, run: RunDir) -> dict[str, Any] | None:
    head = _git(folder, "rev-parse", "--show-toplevel", "HEAD")
    if head is None:
        return None
    root, commit = head.splitlines()
    # The user's settings must not change the format. Binary files may be checkpoints: no --binary.
    plain = ("--no-color", "--no-ext-diff", "--no-textconv", "--no-relative", "--unified=3")
    diff = _git(folder, "diff", *plain, "--src-prefix=a/", "--dst-prefix=b/", "HEAD")
    masked = []
    if diff and len(diff) <= _MAX_TEXT_BYTES and _keep(run, run.artifacts.diff, diff):
        masked.append("the uncommitted diff")
    code = _untracked_code(Path(root), run)
    untracked = (_git(folder, *_OTHERS, "--directory", "--", ":/") or "").split("\0")[:-1]
    remote = (_git(folder, "remote", "get-url", "origin") or "").strip()
    # What has changed inside submodules is not kept, but it does make the code another.
    nested = (
        diff and "Subproject commit" in diff and _git(folder, "diff", "--submodule=diff", "HEAD")
    )
    return {
        "root": root,
        "commit": commit,
        "branch": (_git(folder, "branch", "--show-current") or "").strip() or None,
        "remote": run.redactor().tree(remote) or None,
        "dirty": None if diff is None else bool(diff),
        "diff_stored": run.artifacts.diff.exists(),
        "untracked": untracked[:_MAX_UNTRACKED],
        "untracked_code": None if code is None else list(code),
        "submodules": hashlib.sha256(os.fsencode(nested)).hexdigest() if nested else None,
        "masked": masked + [name for name, was_masked in (code or {}).items() if was_masked],
    }


def script(path: Path, run: RunDir) -> dict[str, str]:
    digest = manifest.digest(path)
    if path.stat().st_size <= _MAX_TEXT_BYTES and "\0" not in (source := _text(path)):
        _keep(run, run.artifacts.script_copies / path.name, source)
    return {"path": str(path), "sha256": digest}
