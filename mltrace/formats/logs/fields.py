"""Named numbers in a line of text, and which of the names mean a step or the loss."""

import re
from collections.abc import Iterable
from functools import lru_cache

from mltrace.record.catalogue import key_part

_UNITS = {
    **{unit: unit for unit in ("ns", "us", "ms", "s", "min", "h", "w", "j")},
    **{unit: unit for unit in ("kb", "mb", "gb", "tb", "kib", "mib", "gib", "tib")},
    **{"%": "pct", "µs": "us", "μs": "us", "sec": "s", "secs": "s", "seconds": "s"},
}
_ANY_UNIT = "|".join(sorted(_UNITS, key=len, reverse=True))
# An optional unit after a number, unless that word is the name of the next number.
UNIT = rf"(?: ?(?P<unit>(?i:(?:{_ANY_UNIT})(?:/[a-z]+)?|[a-z]+/(?:s|sec)))(?![\w/]| *[=:]))?"
_SEPARATOR = re.compile(r"""[,;|:="'{}\t]|  """)
_MAX_NAME_CHARS = 100
_MAX_NAME_WORDS = 4

_EVAL_WORDS = {"val", "valid", "validate", "validating", "validation", "dev", "test", "testing"}
_EVAL_WORDS |= {"eval", "evaluate", "evaluating", "evaluation"}
# Not within a path or a longer name, and not as the name of a score such as "val loss".
_EVAL_WORD = re.compile(
    rf"(?<![\w./\-])(?:{'|'.join(_EVAL_WORDS)})(?![\w/\-]|\.\w| (?:loss|acc))", re.IGNORECASE
)
_TRAIN_WORDS = {"train", "training", "trn"}
# These words leave "loss" the training's whole loss. Any other makes it a part, as in "kl loss".
_LOSS_QUALIFIERS = _TRAIN_WORDS | {"total", "reduced", "lm", "batch", "step", "iter", "current"}
_LOSS_QUALIFIERS |= {"avg", "average", "mean", "running", "value", "with", "the", "and", "is"}
_LOSS_SETTINGS = {"scale", "scaler", "weight", "coef", "coeff", "factor", "type", "fn", "best"}
# The names of a step counter, the most trusted first.
_STEP_NAMES = (
    *("global_step", "global_step/max_steps", "global_steps", "current_steps", "num_updates"),
    *("step", "steps", "update", "iteration", "iter", "itr", "it", "batch", "batch_idx"),
)
_GLOBAL_STEP_NAMES = 5
_STEP_PREFIX = re.compile(r"^(?:train(?:ing|er)?|val|valid|eval|test|optimizer)[_/]|^_|\(\w+\)$")
# After one of these words, "step" names a setting or a past event.
_NO_COUNTER = re.compile(
    r"\b(?:max|total|warm|best|resum|restor|from|sav|checkpoint|load|start|every|per\b|accum|last"
    r"|skip|micro|log\b|logging|global batch|time|num\b)"
)


def name_before(text: str) -> str:
    """Return the whole name that the text ends with, such as `kl(ref)/loss` or `grad norm`."""
    text = text[-_MAX_NAME_CHARS:].rstrip()
    tail = _SEPARATOR.split(text)[-1]
    words = tail.split()
    if len(words) > 1 and text.removesuffix(tail).endswith("=") and not tail.startswith(" "):
        del words[0]  # It is the value of the field before, as in `mode=train loss`.
    name: list[str] = []
    for word in reversed(words[-_MAX_NAME_WORDS:]):
        is_label = word.endswith("]") and bool(name)
        if is_label or not any(map(str.isalpha, word)) or (name and word[0].isdigit()):
            break
        name.insert(0, word)
    return " ".join(name).lstrip("([-")


def series_name(name: str, unit: str | None) -> str:
    """Return the name as part of a metric key: `fwd` in ms is `fwd_ms`."""
    key = key_part(name).lower()
    suffix = "_per_".join(_UNITS.get(part, part) for part in (unit or "").lower().split("/"))
    return f"{key}_{suffix}" if suffix and not key.endswith(f"_{suffix}") else key


def ends_in_unit(key: str) -> bool:
    return key.rpartition("_")[2] in _UNITS


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", name.lower()))


def is_of_evaluation(name: str) -> bool:
    return not _EVAL_WORDS.isdisjoint(words_of(name))


def mentions_evaluation(text: str) -> bool:
    return bool(_EVAL_WORD.search(text))


def without_phase(name: str) -> str:
    """Drop a first word that says "training" or "evaluation": the key's prefix says that."""
    first, *rest = re.split(r"[ _/]", name, maxsplit=1)
    return rest[0] if rest and first.lower() in _TRAIN_WORDS | _EVAL_WORDS else name


def is_a_loss(name: str) -> bool:
    """Whether it is the loss or one of its parts."""
    words = words_of(name)
    return any(word.endswith("loss") for word in words) and _LOSS_SETTINGS.isdisjoint(words)


def is_the_loss(name: str) -> bool:
    return set(words_of(name)) - _LOSS_QUALIFIERS - _EVAL_WORDS == {"loss"}


@lru_cache(maxsize=4096)
def _step_rank(name: str) -> int | None:
    name = name.lower().replace("global step", "global_step")
    last_word = _STEP_PREFIX.sub("", name.rpartition(" ")[2])
    if last_word not in _STEP_NAMES or _NO_COUNTER.search(name.removesuffix("/max_steps")):
        return None
    return _STEP_NAMES.index(last_word)


def step_names(names: Iterable[str]) -> list[str]:
    """Return the names that count steps, the most trusted first."""
    return sorted((n for n in names if _step_rank(n) is not None), key=lambda n: _step_rank(n) or 0)


def is_global_step(name: str) -> bool:
    """Whether this counter is known to run on through the epochs."""
    return _step_rank(name) in range(_GLOBAL_STEP_NAMES)
