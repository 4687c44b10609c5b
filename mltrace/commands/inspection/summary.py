"""What `inspect` makes of a file."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Summary:
    format: str
    rows: int
    metrics: dict[str, float]
    # Further keys of the JSON, and what a person is shown in their place.
    extra: dict[str, Any] = field(default_factory=dict)
    text: str = ""
    notes: list[str] = field(default_factory=list)
