"""The user's code: its commit, what differs from that, and the script."""

import hashlib
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mltrace.record import manifest
from mltrace.record.files import write_text
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.record.secrets.names import SecretNames
from mltrace.record.secrets.redact import Redactor, secrets_in_file

_MAX_TEXT_BYTES = 10 << 20
_MAX_UNTRACKED = 200
_MAX_UNTRACKED_BYTES = 1 << 20
# Of untracked files only code is kept: any other may be data, or a file of credentials.
_CODE = ("*.py", "*.sh", "*.cu", "*.cuh", "*.cpp", "*.c", "*.h")
_PRIVATE = re.compile(r"secret|cred|passw", re.IGNORECASE)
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


def _keep(run: RunDir, artifact: Path, text: str, names: SecretNames) -> bool:
    """Returns whether a secret was masked, so that the copy is not the code that ran."""
    # A traceback, or `set -x`, echoes the code's secrets into the log.
    run.remember_secrets(secrets_in_file(artifact.name, text, names))
    kept = Redactor(run.redactor().values, names).file(artifact.name, text)
    write_text(artifact, kept)
    return kept != text


def _git(folder: Path, *args: str) -> str | None:
    return output(["git", "--no-optional-locks", *args], folder, os.environ)


def _untracked_code(root: Path) -> dict[str, str]:
    """The text of each file, by its name."""
    skipped = ("--exclude=site-packages", "--exclude=__pycache__")
    listed = _git(root, *_OTHERS, *skipped, "--", *_CODE) or ""
    paths = {name: root / name for name in listed.split("\0")[:_MAX_UNTRACKED] if name}
    return {
        name: _text(path)
        for name, path in paths.items()
        if path.is_file() and not path.is_symlink() and path.stat().st_size <= _MAX_UNTRACKED_BYTES
    }


def _in_use(root: Path, untracked: Mapping[str, str], command: str) -> list[str]:
    """Those that the command or other code names. Any other may be a private note."""
    stems = {
        name: path.parent.name if path.stem.startswith("__") else path.stem
        for name in untracked
        if not _PRIVATE.search((path := Path(name)).name)
    }
    patterns = [word for stem in set(stems.values()) if stem for word in ("-e", stem)]
    search = ("grep", "--no-color", "-h", "-o", "-w", "-F", "-I", *patterns, "--", *_CODE, "*.y*ml")
    text, used = f"{command} {patterns and _git(root, *search)}", list[str]()
    while found := [
        name
        for name, stem in stems.items()
        if name not in used and re.search(rf"(?<!\w){re.escape(stem)}(?!\w)", text)
    ]:
        used, text = used + found, " ".join(untracked[name] for name in found)
    return sorted(used)


def _text(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape")


def repository(
    folder: Path, command: str, run: RunDir, names: SecretNames
) -> dict[str, Any] | None:
    head = _git(folder, "rev-parse", "--show-toplevel", "HEAD")
    if head is None:
        return None
    root, commit = head.splitlines()
    # The user's settings must not change the format. Binary files may be checkpoints: no --binary.
    plain = ("--no-color", "--no-ext-diff", "--no-textconv", "--no-relative", "--unified=3")
    diff = _git(folder, "diff", *plain, "--src-prefix=a/", "--dst-prefix=b/", "HEAD")
    code = _untracked_code(Path(root))
    kept = _in_use(Path(root), code, command)
    for name, text in (*code.items(), ("diff", diff or "")):
        run.remember_secrets(secrets_in_file(name, text[:_MAX_TEXT_BYTES], names))
    masked = [
        name for name in kept if _keep(run, run.artifacts.untracked / name, code[name], names)
    ]
    if diff and len(diff) <= _MAX_TEXT_BYTES and _keep(run, run.artifacts.diff, diff, names):
        masked.append("the uncommitted diff")
    untracked = (_git(folder, *_OTHERS, "--directory", "--", ":/") or "").split("\0")[:-1]
    remote = (_git(folder, "remote", "get-url", "origin") or "").strip()
    # What is not kept, in submodules or untracked files, still makes the code another.
    left = {name: text for name, text in code.items() if name not in kept}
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
        "untracked_code": kept,
        "untracked_left": list(left),
        "unkept_sha256": hashlib.sha256(ascii([left, nested or None]).encode()).hexdigest(),
        "masked": masked,
    }


def script(path: Path, run: RunDir, names: SecretNames) -> dict[str, str]:
    digest = manifest.digest(path)
    if path.stat().st_size <= _MAX_TEXT_BYTES and "\0" not in (source := _text(path)):
        _keep(run, run.artifacts.script_copies / path.name, source, names)
    return {"path": str(path), "sha256": digest}
