"""What a checkout needs from the original folder, without the job being able to write there."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mltrace.commands.reproducing.checkout import Checkout
from mltrace.commands.reproducing.stored import Stored
from mltrace.probes import inputs

_COPIED_UP_TO_BYTES = 256 << 20
_ABSOLUTE = re.compile(r"(?<![\w./\-})])(~|\$HOME|\$\{HOME\})?/[^\s:,;'\"<>|&\0]{1,1024}")


def unaliased(text: str, root: Path) -> str:
    """A path that reaches the root by a link, or by way of ~, is spelt from the root."""

    def spelt(match: re.Match[str]) -> str:
        path = Path(re.sub(r"^(~|\$HOME|\$\{HOME\})", lambda _: str(Path.home()), match[0]))
        if Path(match[0]).is_relative_to(root):
            return match[0]
        # Links within the root stay: a venv's python is one.
        entry = next((p for p in (path, *path.parents) if os.path.realpath(p) == str(root)), None)
        return str(root / path.relative_to(entry)) if entry else match[0]

    return _ABSOLUTE.sub(spelt, text)


def _named(texts: Mapping[str, Sequence[str]], cwd: Path) -> Iterator[tuple[str, Path]]:
    for key, words in texts.items():
        for flag, word in inputs.expanded(words, cwd, key):
            yield flag, cwd / word


def _environment_of(path: Path) -> Path | None:
    """A program works only within its whole environment."""
    folder = path.parent if inputs.is_program(path) else path
    marked = any((folder.parent / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))
    return folder.parent if folder.name == "bin" and marked else None


def supply(
    texts: Mapping[str, Sequence[str]],
    old_texts: Mapping[str, Sequence[str]],
    cwd: Path,
    stored: Stored,
    checkout: Checkout,
) -> None:
    """Bring the run's recorded inputs, and what new settings name. Make room for its outputs."""
    old_cwd = Path(stored.facts["cwd"])
    # What the original wrote to has no fingerprint that would make a link safe.
    recorded = {
        old_cwd / unaliased(word, checkout.root): None
        if word in stored.facts.get("written", ())
        else value
        for word, value in stored.facts.get("inputs", {}).items()
    }
    # What the original named, and did not find at its start, is its own output.
    known = {path for _, path in _named(old_texts, old_cwd)} if "inputs" in stored.facts else set()
    for key, path in _named(texts, cwd):
        with suppress(OSError, ValueError, RuntimeError):
            if not path.exists() or cwd.resolve().is_relative_to(path.resolve()):
                continue
            if home := _environment_of(path):
                checkout.bring(home if home != checkout.root else path)
            elif key.endswith(("PYTHONPATH", "LIBRARY_PATH")):
                if not checkout.moved(path).exists():
                    checkout.bring(path)
            elif (
                path in recorded
                or inputs.is_program(path)
                or not (path in known or inputs.names_an_output(key))
            ):
                _bring_input(path, recorded.get(path), checkout)
                if recorded.get(path, "") is None and checkout.moved(path) == path:
                    _make_room(path, checkout)
            elif inputs.names_an_output(key) or checkout.moved(path) != path:
                _make_room(path, checkout)


def _bring_input(path: Path, fingerprint: str | None, checkout: Checkout) -> None:
    if checkout.moved(path) == path:
        return
    sizes = inputs.sizes(path)
    if sizes is not None and sum(sizes.values()) <= _COPIED_UP_TO_BYTES:
        checkout.bring(path, copy=True)
    elif fingerprint == inputs.fingerprint(path):
        checkout.bring(path)
    else:
        # It may be where the job writes its checkpoints.
        checkout.drift.append(f"input: {path} is large and not as recorded; pass --link to use it")


def _make_room(path: Path, checkout: Checkout) -> None:
    here = checkout.moved(path).resolve()
    if here.is_relative_to(checkout.path):
        (here if path.is_dir() else here.parent).mkdir(parents=True, exist_ok=True)
    elif (path.is_dir() or path.is_file()) and inputs.sizes(path) != {}:
        checkout.drift.append(f"output: the job may overwrite {here}; give it another path")
