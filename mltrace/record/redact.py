"""Find secrets by their names and shapes, and keep them out of everything that is uploaded."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

MASK = "***"
# Hiding every echo of a shorter value would shred the log. It is still hidden beside its name.
_MIN_ECHO = 6

_STRONG = {"secret", "password", "passwd", "passphrase", "apikey", "pgpassword"}
# These are also ordinary words, so a number is not taken for a secret under them.
_WEAK = {"pass", "pwd", "credential", "credentials", "auth", "authorization", "pat", "sig"}
_WEAK |= {"signature", "cookie"}
_VOCABULARY = {"bos", "eos", "pad", "unk", "mask", "sep", "cls", "per", "stop", "start", "end"}
_VOCABULARY |= {"special", "first", "last", "max", "image", "audio", "blank"}
_KEY_KINDS = {"api", "access", "private", "license", "auth", "account", "signing", "encryption"}
_NOT_SECRET = {"", "true", "false", "yes", "no", "none", "null", "0", "1", "basic", "bearer"}

# Each shape has a literal by which a large log is ruled out quickly. Group 1 is the secret.
_SHAPES = [
    (hint, re.compile(pattern))
    for hint, pattern in [
        (b"://", rb"://[^\s/:@]{0,256}:([^\s/]{1,1024})@"),
        (b"://", rb"://([\w\-]{20,1024})@"),
        (b"hf_", rb"\b(hf_[A-Za-z0-9]{30,})"),
        (b"sk-", rb"\b(sk-[\w\-]{20,})"),
        (b"ghp_", rb"\b(ghp_\w{30,})"),
        (b"github_pat_", rb"\b(github_pat_\w{30,})"),
        (b"AKIA", rb"\b(AKIA[A-Z0-9]{16})\b"),
        (b"uthorization", rb"uthorization['\"]?: ['\"]?(?:Basic|Token) ([\w.~+/\-]{6,}=*)"),
        (b"wandb login", rb"wandb login (?:--\w+ )*(\w{40,})"),
        (b"PRIVATE KEY-----", rb"PRIVATE KEY-----([\w+/=\s\\]{20,8192})-----END"),
        (b"Bearer ", rb"Bearer ([\w.~+/\-]{8,}=*)"),
    ]
]
_QUOTED = r"""(?:"([^"\n]*)"|'([^'\n]*)'"""
# `--flag value`, `name=value` and `"name": value` inside one string, such as a shell command.
_IN_COMMAND = re.compile(
    rf"""(?=(?<![\w\-])(--[\w\-]+ +|[\w\-]+["']? *[=:] *){_QUOTED}|([^\s&;,"'}}]+)))"""
)
# In Python an unquoted value is an expression. This takes `name = "value"`, with or without a type,
# `"name": "value"` and `("NAME", "value")`.
_IN_PYTHON = re.compile(
    rf"""(?=(?<![\w\-])([\w\-]+)(?:["']\]? *[=:,]|(?:: [\w\[\] |.]{{1,40}})? *="""
    rf"""(?: *\(\s*)?) *{_QUOTED}))"""
)
_SHELL_DEFAULT = re.compile(r"\$\{(\w+):?[-=]([^}\n]+)\}")
_FLAG_WITH_VALUE = re.compile(r"(--?[\w\-]+)=(.*)", re.DOTALL)


def _looks_random(value: str) -> bool:
    kinds = sum(any(map(test, value)) for test in (str.isdigit, str.islower, str.isupper))
    return len(value) >= {3: 8, 2: 16}.get(kinds, 32)


def is_secret(name: str, value: str) -> bool:
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    while words and words[-1].isdigit():
        words.pop()
    if not words or value.lower() in _NOT_SECRET:
        return False
    if value.startswith("/") and os.access(value, os.F_OK):
        return False  # Where a secret is kept, not the secret.
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    if last in _STRONG:
        return True
    if re.fullmatch(r"-?[\d.]{1,5}(e-?\d+)?", value):
        return False
    if _STRONG.intersection(words) or last in _WEAK:
        return name != "PWD"
    if last == "token":
        return before not in _VOCABULARY and not value.startswith(("<", "["))
    if last.endswith(("key", "keys", "token")):
        # `text_key=input_ids` names a column; a key that opens something looks random.
        in_environment = name.isupper() and last == "key" and len(value) >= 8
        return before in _KEY_KINDS or in_environment or _looks_random(value)
    return name in ("-u", "--user") and bool(re.fullmatch(r"[\w.@\-]+:(?!\d+$)\S+", value))


def _named(pattern: re.Pattern[str], text: str) -> Iterator[tuple[str, int, int]]:
    for match in pattern.finditer(text):
        group = match.lastindex or 0
        if is_secret(match[1], match[group]) and not match[group].startswith(("$", "-")):
            yield match[group], *match.span(group)


def secrets_in_file(name: str, text: str) -> set[str]:
    """The secrets written into a source file, a data file or a diff."""
    if text.startswith("diff --git "):
        files = (part.partition("\n") for part in re.split(r"(?m)^diff --git ", text)[1:])
        return {secret for path, _, hunks in files for secret in secrets_in_file(path, hunks)}
    quoted_only = name.endswith((".py", ".ipynb", ".json", ".jsonl", ".c", ".cpp", ".cu", ".h"))
    patterns = [_IN_PYTHON] if quoted_only else [_IN_PYTHON, _IN_COMMAND, _SHELL_DEFAULT]
    return {secret for pattern in patterns for secret, _, _ in _named(pattern, text)}


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _mask_group(match: re.Match[bytes]) -> bytes:
    whole = match.string
    return whole[match.start() : match.start(1)] + MASK.encode() + whole[match.end(1) : match.end()]


def find_secrets(value: Any, name: str = "") -> Iterator[str]:
    """The secrets in an environment, a config or a command line."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from find_secrets(item, str(key))
    elif isinstance(value, list | tuple):
        for flag, item in _with_flags(value, name):
            yield from find_secrets(item, flag)
    elif value is not None:
        text = str(value)
        if is_secret(name, text):
            yield text
        if (word := _FLAG_WITH_VALUE.fullmatch(text)) and is_secret(*word.groups()):
            yield word[2]
        yield from (secret for secret, _, _ in _named(_IN_COMMAND, text))
        for _, shape in _SHAPES:
            for found in shape.findall(_encode(text)):
                secret = found.decode(errors="surrogateescape")
                yield from (secret, unquote(secret))


def _with_flags(items: Iterable[Any], name: str) -> Iterator[tuple[str, Any]]:
    """Name each item of a list by the flag before it, if there is one."""
    for before, item in pairwise(["", *items]):
        follows_flag = re.fullmatch(r"--?[\w\-]+", str(before)) and not str(item).startswith("--")
        yield (before if follows_flag else name), item


class Redactor:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = {value for value in values if len(value) >= _MIN_ECHO}
        spellings = {
            _encode(spelling)
            for value in self.values
            for spelling in (value, quote(_encode(value), safe=""), json.dumps(value)[1:-1])
        }
        self._spellings = sorted(spellings, key=len, reverse=True)

    def data(self, data: bytes) -> bytes:
        for spelling in self._spellings:
            data = data.replace(spelling, MASK.encode())
        for hint, shape in _SHAPES:
            if hint in data:
                data = shape.sub(_mask_group, data)
        return data

    def keeping_length(self, data: bytes) -> bytes:
        """For a binary file, whose offsets must not move."""
        for spelling in self._spellings:
            data = data.replace(spelling, b"*" * len(spelling))
        return data

    def text(self, text: str) -> str:
        return self.data(_encode(text)).decode(errors="replace")

    def file(self, name: str, text: str) -> str:
        """A file's text, which may hold secrets of its own."""
        wider = Redactor(self.values | secrets_in_file(name, text))
        return wider.data(_encode(text)).decode(errors="surrogateescape")

    def tree(self, value: Any, name: str = "") -> Any:
        """A copy of an environment, a config or a command line, without its secrets."""
        if isinstance(value, Mapping):
            return {key: self.tree(item, str(key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.tree(item, flag) for flag, item in _with_flags(value, name)]
        if value is not None and is_secret(name, str(value)):
            return MASK
        if not isinstance(value, str):
            return value
        if (flag := _FLAG_WITH_VALUE.fullmatch(value)) and is_secret(*flag.groups()):
            return f"{flag[1]}={MASK}"
        text = self.text(value)
        for _, start, end in reversed(list(_named(_IN_COMMAND, text))):
            text = text[:start] + MASK + text[end:]
        return text

    def copy(self, source: BinaryIO, target: BinaryIO) -> None:
        """Copy a stream of any size, hiding also the secrets that straddle two reads."""
        overlap = max([4096, *map(len, self._spellings)])
        held = b""
        while piece := source.read(1 << 22) + source.readline(1 << 16):
            data = self.data(held + piece)
            held = data[-overlap:]
            target.write(data[:-overlap])
        target.write(held)
