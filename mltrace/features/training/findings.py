"""Findings on the work in a step: padding, and garbage collection."""

from mltrace.features.training.phases import Speed
from mltrace.record import tag_names
from mltrace.record.findings import Finding

_MIN_PADDING_PCT = 20
_MIN_COLLECTION_PCT = 5


def of(speed: Speed) -> dict[str, str]:
    """Return the findings as tags."""
    found, padding_pct = {}, speed.metrics.get("padding_pct", 0)
    if padding_pct >= _MIN_PADDING_PCT and not speed.work.is_generation:
        found["padding"] = Finding(
            f"{padding_pct:.0f}% of the positions in a batch are padding. Packing the texts, or "
            f"batching them by length, could give up to {100 / (100 - padding_pct):.1f} times the "
            "tokens a second.",
            padding_pct=padding_pct,
        )
    collection_pct = speed.metrics.get("garbage_collection_pct", 0)
    if collection_pct >= _MIN_COLLECTION_PCT:
        found["garbage_collection"] = Finding(
            f"Python's garbage collection takes {collection_pct:.0f}% of the loop's time. Call "
            "gc.freeze() once the model and the data are loaded, or raise gc.set_threshold().",
            garbage_collection_pct=collection_pct,
        )
    return {tag_names.FINDING_PREFIX + name: text for name, text in found.items()}
