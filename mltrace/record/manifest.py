"""The artifacts' hashes, in the format of `sha256sum`."""

import hashlib
import re
from pathlib import Path

from mltrace.record.files import write_text
from mltrace.record.rundir import MANIFEST, Artifacts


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
    """Whether one artifact exists, and is as the manifest recorded it."""
    name = path.relative_to(artifacts.root).as_posix()
    try:
        return listed_in(artifacts.manifest).get(name) == digest(path)
    except OSError:
        return False


def differences(artifacts: Artifacts) -> dict[str, str]:
    """Each file that is "changed", "missing" or "added" since the manifest was written."""
    listed, found = listed_in(artifacts.manifest), _digests(artifacts)
    return {
        name: "missing" if name not in found else "added" if name not in listed else "changed"
        for name in sorted(listed | found)
        if listed.get(name) != found.get(name)
    }
