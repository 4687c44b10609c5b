"""Decide whether a setting is a secret, from the words of its name together with its value.

`token`, `key` and `pass` are everyday words in machine learning. The words around them say how
suspicious a name is, and the less suspicious it is, the more its value must look like a secret.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from fnmatch import fnmatchcase
from functools import lru_cache

# Only this much of a name or a value is judged, so that a judgement takes constant time.
JUDGED_CHARS = 256


class Suspicion(IntEnum):
    """How suspicious a name is. Each level says which values count as secrets under that name."""

    NONE = 0
    # A value that looks machine-made, as under `signature`.
    IF_RANDOM = 1
    # Also a value that is no identifier such as `first_token`, as under `sink_token`.
    UNLESS_IDENTIFIER = 2
    # Also a value that is no plain word, as under `ACME_KEY`.
    UNLESS_WORD = 3
    # Every value but a small number, as under `token`.
    UNLESS_NUMBER = 4
    # Every value, as under `password`.
    ALWAYS = 5


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# These words name a secret whatever comes before them.
_PASSWORDS = _set("password passwords passwd passphrase passcode secret secrets")
# Words of the next three sets make the noun after them a secret: `hf_token`, `api_key`, `db_pass`.
_SERVICES = _set(
    """anthropic aws azure claude clearml cohere comet databricks datadog deepseek discord docker
    fireworks gcp gemini gh github gitlab google groq hf hub huggingface kaggle langchain langsmith
    mistral mlflow modal neptune ngc ngrok npm openai openrouter pinecone pypi replicate s3
    sendgrid sentry slack stripe telegram twilio vault wandb"""
)
_PURPOSES = _set(
    """access account admin api app auth bearer client consumer decryption deploy encryption hmac
    jwt licence license master oauth private refresh sas secret security service signing ssh
    subscription"""
)
_ACCOUNTS = _set(
    """admin basic database db email ftp http keystore ldap login mail mongo mongodb mysql pg
    postgres proxy rabbitmq redis registry root smtp sql ssh sudo user vpn"""
)
# These follow the noun to tell one secret from another of its kind, as in `api_key_prod`.
_VARIANTS = _set(
    """alt backup ci default dev development for live local new old personal primary prod
    production read readonly ro rw secondary stage staging test v work write"""
)
# A name that ends in one of these describes a secret and does not hold it: `token_file`, `key_id`.
_LOCATIONS = _set("dir directory file filename folder path sock socket")
_ATTRIBUTES = _LOCATIONS | _set(
    """backend budget column count dim enabled endpoint env expiry field format header host id ids
    idx index len length limit manager method mode name names policy port prefix prompt provider
    region required scheme scope size source store strategy timeout ttl type uri url user username
    var version"""
)


@dataclass(frozen=True)
class _Noun:
    """A word such as `token`, which names a secret or not depending on the word before it."""

    # How suspicious it is as the whole name, or at the end of a variable's upper-case name.
    alone: Suspicion
    # How suspicious it is after a word that is not known.
    qualified: Suspicion
    # After one of these words, or a service's name, it is a secret.
    secret_after: frozenset[str] = frozenset()
    # After one of these words it is something ordinary, as in `eos_token`.
    ordinary_after: frozenset[str] = frozenset()


_TOKEN = _Noun(
    Suspicion.UNLESS_NUMBER,
    Suspicion.UNLESS_IDENTIFIER,
    _PURPOSES,
    _set(
        """action additional answer assistant audio begin blank boi bos class cls context decoder
        delimiter draft end eod eoi eol eom eos eot fim first image img initializer input instance
        label lang language last mask max middle min modifier negative new newline next num output
        pad padding patch per placeholder pooling positive prefix prompt query register reserved
        sentinel sep separator sos special speech split start stop suffix target task text think
        thinking time to tool trigger unk unknown video vision word"""
    ),
)
_KEY = _Noun(
    Suspicion.UNLESS_WORD,
    Suspicion.IF_RANDOM,
    _PURPOSES,
    _set(
        """answer audio batch cache caption checkpoint chosen ckpt col column config content data
        dataset dedup dict eval feature field foreign group hash idempotency image index input join
        label lookup loss mask messages meta metadata metric model monitor object obs output param
        partition prng prompt pub public query question random rejected response reward rng routing
        row run s3 sample score shard sort split state target task text time video weight"""
    ),
)
_PASS = _Noun(
    Suspicion.UNLESS_NUMBER,
    Suspicion.UNLESS_IDENTIFIER,
    _ACCOUNTS | _PURPOSES,
    _set(
        """backward band bwd by compile compiler current custom decode dual eval final first forward
        fusion fwd grad graph high inference last low max min multi n num one opt optimization per
        prefill render second single third train training two warmup"""
    ),
)
_CREDENTIAL = _Noun(Suspicion.UNLESS_NUMBER, Suspicion.UNLESS_NUMBER, _ACCOUNTS)
_NOUNS = {
    "token": _TOKEN,
    "key": _KEY,
    "pass": _PASS,
    "pin": _Noun(Suspicion.NONE, Suspicion.NONE, _ACCOUNTS),
    **dict.fromkeys(_set("auth authorization cookie credential credentials creds"), _CREDENTIAL),
    **dict.fromkeys(_set("bearer jwt pw pwd webhook"), _CREDENTIAL),
    **dict.fromkeys(_set("pat sig signature"), _Noun(Suspicion.IF_RANDOM, Suspicion.IF_RANDOM)),
    "keys": _Noun(Suspicion.IF_RANDOM, Suspicion.IF_RANDOM, _PURPOSES, _KEY.ordinary_after),
    "tokens": _Noun(Suspicion.NONE, Suspicion.NONE, _PURPOSES),
}

_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+")
# Words that were written without a separator, as in PGPASSWORD and wandbkey.
_JOINED = re.compile(r"(.+?)(password|passwd|secret|token|key|pass|pwd)")
# These match _JOINED, but are single words.
_NOT_JOINED = _set("bypass compass donkey hockey hotkey monkey oldpwd surpass turkey")
# curl takes NAME:PASSWORD after these, and docker takes UID:GID.
_USER_FLAGS = ("-u", "--user")
# These values choose an option, and are never secrets.
_SWITCHES = _set("true false yes no on off none null 0 1 basic bearer auto") | {""}
_NUMBER = re.compile(r"[-+]?(\d{1,7}|\d*\.\d+|[\d.]{1,8}e[-+]?\d+)")
# A tokenizer's special token, such as <eos> or [CLS].
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|\W+", re.DOTALL)
_PLAIN_WORD = re.compile(r"[A-Z]?[a-z]{1,9}|[A-Z]{1,7}|\w{1,5}")
_IDENTIFIER = re.compile(r"(?!.*(secret|passw))[a-z]{1,14}(_[a-z]{1,14})*")
_FILE = re.compile(r"[\w./~\-]+\.(json|ya?ml|txt|pem|key|toml|ini|env|cfg)")
_CHARACTER_RUN = re.compile(r"[A-Z]+[a-z]*|[a-z]+|\d+")


def _last_part(name: str) -> str:
    """Return `token` for both the flag `--token` and the dotted key `hub.token`."""
    return name[-JUDGED_CHARS:].strip(" .").rpartition(".")[2].lstrip("-+")


def _words(name: str) -> list[str]:
    """Split a name into lower-case words, without their numbers."""
    words: list[str] = []
    for written in _WORD.findall(name):
        word = written.lower()
        word = word if word == "s3" else word.rstrip("0123456789")
        joined = _JOINED.fullmatch(word)
        if joined and word not in _NOT_JOINED:
            words += joined.groups()
        elif word:
            words.append(word)
    return words


def _noun_level(word: str, before: Sequence[str], after: Sequence[str], upper: bool) -> Suspicion:
    """Return how suspicious a name is, supposing that `word` is its main noun.

    `before` and `after` are the name's other words, and `upper` says whether it is in upper case.
    """
    if word in _PASSWORDS:
        return Suspicion.ALWAYS
    noun = _NOUNS[word]
    previous = before[-1] if before else ""
    names_a_service = not _SERVICES.isdisjoint([*before, *after])
    if previous in noun.ordinary_after:
        # An ordinary token or pass does not look random, so a random value may be a secret after
        # all. That does not hold for an ordinary key, which is often a hash.
        is_doubtful = upper and (names_a_service or noun in (_TOKEN, _PASS))
        return Suspicion.IF_RANDOM if is_doubtful else Suspicion.NONE
    if previous in noun.secret_after or previous in _SERVICES:
        return Suspicion.UNLESS_NUMBER if word in ("keys", "tokens") else Suspicion.ALWAYS
    if after and after[0] not in _VARIANTS | _SERVICES:
        return min(noun.qualified, Suspicion.IF_RANDOM)
    if upper or (not before and noun is not _KEY):
        return noun.alone
    return noun.qualified


@lru_cache(maxsize=4096)
def _suspicion(name: str) -> tuple[Suspicion, str]:
    """Return how suspicious a name is, and the noun that makes it so."""
    last_part = _last_part(name)
    words = _words(last_part)
    if words in (["key"], ["value"]):
        # These say little without the key above them, as in `wandb.key`.
        words = _words(" ".join(name.split(".")[-2:]))
    found = [(Suspicion.NONE, "")]
    # PWD is the shell's working directory.
    if last_part == "PWD" or not words or words[-1] in _LOCATIONS:
        return found[0]
    for place, word in enumerate(words):
        if word not in _PASSWORDS and word not in _NOUNS:
            continue
        before, after = words[:place], words[place + 1 :]
        level = _noun_level(word, before, after, last_part.isupper())
        if word == "webhook" and after[:1] in (["url"], ["uri"]):
            # Whoever has a webhook's address can post to it.
            level = Suspicion.UNLESS_NUMBER
        elif after and after[-1] in _ATTRIBUTES:
            # The name describes a secret. In the strongest cases it may still hold one.
            is_doubtful = level == Suspicion.ALWAYS or after == ["header"]
            level = min(level, Suspicion.IF_RANDOM) if is_doubtful else Suspicion.NONE
        elif not _VARIANTS.issuperset(after):
            level = min(level, Suspicion.UNLESS_NUMBER)
        found.append((level, word))
    return max(found)


def _looks_random(value: str) -> bool:
    """Return whether a part of it is too long or too jumbled to be a name such as Llama-3-8B."""
    for part in re.findall(r"[A-Za-z0-9]{6,}", value):
        # A run is a word or a number: "Llama3Instruct" has three.
        runs = len(_CHARACTER_RUN.findall(part))
        mixed = not part.isalpha() and not part.isdigit()
        if len(part) >= 24 or runs >= 6 or (mixed and len(part) * runs >= 30):
            return True
    return False


def _is_location(value: str) -> bool:
    """Return whether the value says where a secret is kept."""
    if value.startswith(("/", "~/")) and os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111
        return True
    return bool(_FILE.fullmatch(value)) and not _looks_random(value)


def _is_secret_value(value: str, level: Suspicion, noun: str) -> bool:
    """Return whether the value is a secret under a name with this level and this noun."""
    if level == Suspicion.NONE or value.lower() in _SWITCHES or _is_location(value):
        return False
    if level == Suspicion.ALWAYS:
        return True
    if _NUMBER.fullmatch(value):
        # A password may be all digits. Under any other name a number is a count or an id.
        is_password = noun in ("pass", "pw", "pwd", *_PASSWORDS)
        return is_password and level == Suspicion.UNLESS_NUMBER and len(value) >= 4
    if _looks_random(value):
        return True
    if level == Suspicion.IF_RANDOM or (noun == "token" and _SPECIAL_TOKEN.fullmatch(value)):
        return False
    if level == Suspicion.UNLESS_IDENTIFIER and _IDENTIFIER.fullmatch(value):
        return False
    return level == Suspicion.UNLESS_NUMBER or not _PLAIN_WORD.fullmatch(value)


def plain_name(name: str) -> str:
    """Return the spelling in which `env.MY_VAR`, `--my-var` and `my_var` are the same."""
    return _last_part(name).lower().replace("-", "_")


def _listed(name: str, patterns: Sequence[str]) -> bool:
    """Return whether the name matches one of the user's wildcard patterns."""
    return any(fnmatchcase(plain_name(name), plain_name(pattern)) for pattern in patterns)


@dataclass(frozen=True)
class SecretNames:
    """Decides what is a secret, by the built-in rules and the user's exceptions to them."""

    # Patterns of names that always hold secrets.
    added: tuple[str, ...] = ()
    # Patterns of names that never do.
    exempt: tuple[str, ...] = ()

    def may_be_secret(self, name: str) -> bool:
        """Return whether any value would be a secret under this name."""
        suspicion, _ = _suspicion(name[-JUDGED_CHARS:])
        return bool(suspicion) or name in _USER_FLAGS or _listed(name, self.added)

    def is_secret(self, name: str, value: str) -> bool:
        if _listed(name, self.exempt):
            return False
        if _listed(name, self.added):
            return bool(value)
        value = value[:JUDGED_CHARS]
        if name in _USER_FLAGS:
            return bool(re.fullmatch(r"[\w.@\-]+:(?!\d+$)\S+", value))
        return _is_secret_value(value, *_suspicion(name[-JUDGED_CHARS:]))


BUILT_IN = SecretNames()
