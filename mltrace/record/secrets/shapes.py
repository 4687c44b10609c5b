"""Recognise secrets by their shape, such as `hf_...`, whatever name they are given.

Every pattern must take linear time. So an unbounded repeat is allowed in only two places: at the
end of a pattern, where a long match is consumed and not read again, and where the repeat cannot
match the text that starts the pattern.
"""

import re
from collections.abc import Iterator

# Every shape can be recognised from this many bytes.
LONGEST_BYTES = 1 << 14


def _token(prefix: str, rest: str, starts_word: bool = False) -> tuple[str, str]:
    """Return the hint and the pattern for a secret that begins with `prefix`.

    Set `starts_word` if ordinary words can end in the prefix, as `task-` ends in `sk-`.
    """
    literal = re.escape(prefix)
    boundary = rf"(?<![A-Za-z0-9]{literal})" if starts_word else ""
    return prefix, f"({literal}{boundary}{rest})"


def _after(prefix: str, rest: str) -> tuple[str, str]:
    """Return the hint and the pattern for a secret that comes after `prefix`."""
    return prefix, re.escape(prefix) + rest


# Each value is a hint and a pattern. The hint is literal text that every match contains, so data
# without it is ruled out quickly. Group 1 of the pattern is the secret. Some prefixes lack their
# first letter, so that they match whether it is a capital or not.
_PATTERNS = {
    "password in a URL": _after("://", r"[^\s/:@]{0,256}+:([^\s/]{1,1024})@"),
    "token in a URL": _after("://", r"([\w\-]{20,1024}+)@"),
    "signed URL": _after("ignature=", r"([\w%+/\-]{24,}=*)"),
    "Azure signed URL": _after("&sig=", r"([\w%+/\-]{24,}=*)"),
    "Azure connection string": _after("AccountKey=", r"([\w+/]{40,}=*)"),
    "Slack webhook": _after("hooks.slack.com/", r"[a-z]{1,20}/([\w/\-]{8,})"),
    "Discord webhook": _after("/api/webhooks/", r"(\d{5,30}/[\w\-]{8,})"),
    "Teams webhook": _after("webhook.office.com/", r"([\w/@\-]{20,})"),
    "Telegram bot": _after(":AA", r"(?<=\d{6}:AA)([\w\-]{30,})"),
    "authorization header": _after(
        "uthorization", r"""['"]?: ['"]?(?:Basic|[Tt]oken|bearer) ([\w.~+/\-]{6,}=*)"""
    ),
    "bearer token": _after("Bearer ", r"([\w.~+/\-]{8,}=*)"),
    "JSON web token": _token("eyJ", r"(?<![\w\-]eyJ)[\w\-]{8,}+\.[\w\-]{8,}+\.[\w\-]{8,}"),
    # A single dash belongs to the body, as a diff puts one before each line that was removed.
    "private key": _after(
        "PRIVATE KEY",
        r"(?: BLOCK)?-----((?:[\w+/=\s\\:,]|(?<=\n)-(?!----E)|-(?!-)){20,8192}+)-----END",
    ),
    "Hugging Face": _token("hf_", r"[A-Za-z0-9]{30,}"),
    "Hugging Face organisation": _token("api_org_", r"[A-Za-z0-9]{30,}"),
    "OpenAI, Anthropic and others": _token("sk-", r"[\w\-]{20,}", starts_word=True),
    "GitHub": _token("gh", r"[pousr]_[A-Za-z0-9]{30,}"),
    "GitHub fine-grained": _token("github_pat_", r"\w{30,}"),
    "GitLab": _token("gl", r"(?:pat|dt|rt|ptt|cbt|oas|soat|agent)-[\w\-]{20,}(?:\.\w+)*", True),
    "Slack": _token("xox", r"[abceprs]-[A-Za-z0-9\-]{10,}"),
    "Slack app": _token("xapp-", r"\d-[A-Za-z0-9\-]{10,}"),
    "AWS": _token("AKIA", r"[A-Z0-9]{16}\b", starts_word=True),
    "AWS session": _token("ASIA", r"[A-Z0-9]{16}\b", starts_word=True),
    "Google": _token("AIza", r"[\w\-]{35,}"),
    "Google OAuth": _token("ya29.", r"[\w.\-]{20,}"),
    "Google client": _token("GOCSPX-", r"[\w\-]{20,}"),
    "W&B login": _after("wandb login ", r"(?:--\w++ ){0,5}(\w{40,})"),
    "W&B": _token("wandb_v1_", r"\w{30,}"),
    "Databricks": _token("dapi", r"[0-9a-f]{32,}(?:-\d)?"),
    "NVIDIA": _token("nvapi-", r"[\w\-]{30,}"),
    "Groq": _token("gsk_", r"[A-Za-z0-9]{30,}"),
    "Replicate": _token("r8_", r"[A-Za-z0-9]{30,}", starts_word=True),
    "xAI": _token("xai-", r"[A-Za-z0-9]{30,}"),
    "Perplexity": _token("pplx-", r"[A-Za-z0-9]{30,}"),
    "LangSmith": _token("lsv2_", r"(?:pt|sk)_\w{30,}"),
    "Stripe": _token("sk_", r"(?:live|test)_[A-Za-z0-9]{16,}", starts_word=True),
    "Stripe restricted": _token("rk_", r"(?:live|test)_[A-Za-z0-9]{16,}", starts_word=True),
    "SendGrid": _token("SG.", r"[\w\-]{20,24}\.[\w\-]{30,}"),
    "npm": _token("npm_", r"[A-Za-z0-9]{30,}"),
    "PyPI": _token("pypi-Ag", r"[\w\-]{30,}"),
    "Docker Hub": _token("dckr_pat_", r"[\w\-]{20,}"),
    "DigitalOcean": _token("dop_v1_", r"[0-9a-f]{30,}"),
    "Vault": _token("hvs.", r"[\w\-]{24,}", starts_word=True),
}
_SHAPES = [(hint.encode(), pattern.encode()) for hint, pattern in _PATTERNS.values()]
_ANY_HINT = re.compile(b"|".join(re.escape(hint) for hint, _ in _SHAPES))
# Up to this size, one search for all the hints is faster than a search for each.
_SHORT_BYTES = 500


def _candidate_patterns(data: bytes) -> list[re.Pattern[bytes]]:
    """Return the patterns whose hints occur in the data."""
    if len(data) <= _SHORT_BYTES and not _ANY_HINT.search(data):
        return []
    return [re.compile(pattern) for hint, pattern in _SHAPES if hint in data]


def find(data: bytes) -> Iterator[bytes]:
    """Yield every secret in the data."""
    for shape in _candidate_patterns(data):
        yield from shape.findall(data)


def masked(data: bytes, mask: bytes) -> bytes:
    """Return the data with every secret replaced by `mask`."""

    def without_secret(match: re.Match[bytes]) -> bytes:
        whole = match.string
        return whole[match.start() : match.start(1)] + mask + whole[match.end(1) : match.end()]

    for shape in _candidate_patterns(data):
        data = shape.sub(without_secret, data)
    return data
