"""A finding about a run: a sentence for people, and its figures for programs. Both become tags."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from mltrace.record.tag_names import FIGURES_PREFIX, FINDING_PREFIX

# Workers repeat a stream that does not shard itself.
FEED_ADVICE = "Prepare the data ahead, or add loader workers if they can divide it among them."


class Finding(str):
    """A finding's text with its figures, each named with its unit. Unknown ones are left out."""

    figures: dict[str, float]

    def __new__(cls, text: str, **figures: float | None) -> Self:
        finding = super().__new__(cls, text)
        finding.figures = {k: v for k, v in figures.items() if v is not None and math.isfinite(v)}
        return finding


def with_figures(tags: Mapping[str, str]) -> dict[str, str]:
    """Return the tags, and one more with the figures of each Finding among them."""
    return dict(tags) | {
        FIGURES_PREFIX + key.removeprefix(FINDING_PREFIX): json.dumps(text.figures, default=float)
        for key, text in tags.items()
        if isinstance(text, Finding) and text.figures
    }


def figures_in(tags: Mapping[str, str], name: str) -> dict[str, float]:
    """Return the figures of a run's finding. Anybody can edit a tag, so this never fails."""
    with suppress(ValueError, TypeError, AttributeError, OverflowError):
        return Finding("", **json.loads(tags.get(FIGURES_PREFIX + name, "{}"))).figures
    return {}
