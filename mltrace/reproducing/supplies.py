"""What a checkout needs from the original folder, without the job being able to write there."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mltrace.probes import inputs
from mltrace.reproducing.checkout import Checkout
from mltrace.reproducing.stored import Stored

_COPIED_UP_TO_BYTES = 256 << 20


def _named(texts: Mapping[str, Sequence[str]], cwd: Path) -> Iterator[tuple[str, Path]]:
    for key, words in texts.items():
        for flag, word in inputs.named(words, key):
            yield flag, cwd / word


def _environment_of(path: Path) -> Path | None:
    """A program works only within its whole environment."""
    folder = path.parent if inputs.is_program(path) else path
    return folder.parent if folder.name == "bin" and folder.is_dir() else None


def supply(
    texts: Mapping[str, Sequence[str]],
    old_texts: Mapping[str, Sequence[str]],
    cwd: Path,
    stored: Stored,
    checkout: Checkout,
) -> None:
    """Bring the run's recorded inputs, and what new settings name. Make room for its outputs."""
    old_cwd = Path(stored.facts["cwd"])
    recorded = {old_cwd / word: value for word, value in stored.facts.get("inputs", {}).items()}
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
            elif path in recorded or not (path in known or inputs.names_an_output(key)):
                _bring_input(path, recorded.get(path), checkout)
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
    elif path.is_dir() and inputs.sizes(path) != {}:
        checkout.outside.append(str(here))
