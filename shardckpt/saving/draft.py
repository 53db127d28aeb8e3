"""A checkpoint that is ready to be written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shardckpt.format.index import ShardRecord
from shardckpt.format.manifest import Metrics
from shardckpt.shards.writing.sources import ShardSource

S = TypeVar("S", bound=ShardSource, covariant=True)


class Identity(NamedTuple):
    """A checkpoint's place in its run."""

    sequence: int
    run: str


class Outcome(NamedTuple):
    """What a manifest needs that is known only once all ranks have written."""

    identity: Identity
    indexes: tuple[str, ...]
    files: dict[str, int]
    metrics: Metrics
    nan: bool
    home: str | None


MakeManifest = Callable[[Outcome], bytes]


@dataclass(frozen=True)
class Draft(Generic[S]):
    shards: Sequence[S]  # this rank's, in the order in which to write them
    indexes: Callable[[Sequence[ShardRecord]], list[bytes]]  # this rank's, from its shards' records by number
    manifest: MakeManifest  # on the first rank

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)
