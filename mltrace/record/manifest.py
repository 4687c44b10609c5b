"""The manifest: a file that lists the hash of each artifact, in the format of `sha256sum`.

The manifest's own hash is kept in a tag of the run, so that a change to the manifest shows too.
"""

import hashlib
import re
from pathlib import Path

from mltrace.record.artifacts import MANIFEST, Artifacts
from mltrace.record.files import write_text


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digests(artifacts: Artifacts) -> dict[str, str]:
    return {name: digest(path) for name, path in artifacts.files().items() if name != MANIFEST}


def write(artifacts: Artifacts) -> None:
    lines = [f"{value}  {name}\n" for name, value in _digests(artifacts).items()]
    write_text(artifacts.manifest, "".join(lines))


def listed_in(manifest: Path) -> dict[str, str]:
    """Return the recorded hashes by their files' names."""
    text = manifest.read_text(errors="surrogateescape")
    return {name: value for value, name in re.findall(r"^(\w{64})  (.+)$", text, re.MULTILINE)}


def is_intact(artifacts: Artifacts, path: Path) -> bool:
    """Return whether an artifact exists and has the hash that the manifest lists for it."""
    name = path.relative_to(artifacts.root).as_posix()
    try:
        return listed_in(artifacts.manifest).get(name) == digest(path)
    except OSError:
        return False


def differences(artifacts: Artifacts) -> dict[str, str]:
    """Return "changed", "missing" or "added" for each file that differs from the manifest."""
    listed, found = listed_in(artifacts.manifest), _digests(artifacts)
    states = {name: "changed" for name in listed if listed[name] != found.get(name)}
    states |= dict.fromkeys(listed.keys() - found.keys(), "missing")
    states |= dict.fromkeys(found.keys() - listed.keys(), "added")
    return dict(sorted(states.items()))
