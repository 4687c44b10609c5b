"""A node's place in a job of several. Its run's tags keep it."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass

from mltrace.record import tag_names

_TAGS = (tag_names.NODES, tag_names.NODE_RANK, tag_names.RENDEZVOUS)


@dataclass(frozen=True)
class Place:
    count: int
    rank: int
    # HOST:PORT, which no other job can have at the same time.
    rendezvous: str

    @property
    def port(self) -> int:
        return int(self.rendezvous.rpartition(":")[2])

    @property
    def tags(self) -> dict[str, str]:
        return dict(zip(_TAGS, map(str, astuple(self)), strict=True))

    @classmethod
    def of(cls, tags: Mapping[str, str]) -> "Place | None":
        if _TAGS[0] not in tags:
            return None
        count, rank, rendezvous = (tags[name] for name in _TAGS)
        return cls(int(count), int(rank), rendezvous)
