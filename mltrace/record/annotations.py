"""annotations.json: the notes and the exclusion that people add to a run.

They are tags, and the only part of a run that can change once it is final. Each note has a tag of
its own, so the notes of two people never overwrite each other in a store.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime

from mltrace.record import tag_names
from mltrace.record.files import checked, read_json, write_json
from mltrace.record.rundir import RunDir


@dataclass
class Annotations:
    """The content of the file. Its fields are the stored format, so they must not be renamed."""

    # An empty value stands for a tag that was taken away.
    tags: dict[str, str] = field(default_factory=dict)
    # The stores that have the present value of each tag.
    sent: dict[str, list[str]] = field(default_factory=dict)

    def change(self, tags: Mapping[str, str]) -> None:
        self.tags |= tags
        self.sent |= {key: [] for key in tags}

    def unsent(self, store: str) -> dict[str, str]:
        return {key: text for key, text in self.tags.items() if store not in self.sent.get(key, ())}


def read(run: RunDir) -> Annotations:
    """Return the run's annotations. Raises UsageError if their file is damaged."""
    advice = "Repair it, or delete it to drop the run's notes and its exclusion."
    try:
        return read_json(run.annotations, lambda fields: checked(Annotations(**fields)), advice)
    except FileNotFoundError:
        return Annotations()


@contextmanager
def editing(run: RunDir) -> Iterator[Annotations]:
    """Yield the run's annotations, and save them when the block ends."""
    with run.lock("annotations"):
        annotations = read(run)
        yield annotations
        write_json(run.annotations, asdict(annotations))


def new_note(text: str) -> dict[str, str]:
    """Return the tag for a note. Its name holds the time, so the names sort by age."""
    now = datetime.now(UTC)
    return {f"{tag_names.NOTE_PREFIX}{now:%Y%m%d-%H%M%S-%f}": text}


def notes_in(tags: Mapping[str, str]) -> list[str]:
    """Return the text of each note, the oldest first."""
    return [tags[key] for key in sorted(k for k in tags if k.startswith(tag_names.NOTE_PREFIX))]


def is_excluded(tags: Mapping[str, str]) -> bool:
    return tags.get(tag_names.EXCLUDED) == "true"
