"""A checkpoint that is ready to be written."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.format import bulk, copies
from shardckpt.format.beside import Beside
from shardckpt.format.index import ShardRecord
from shardckpt.format.manifest import COMPRESSION, Manifest, Metrics
from shardckpt.host.buffers import SHARD_BYTES
from shardckpt.shards.writing.non_finite import NonFinite
from shardckpt.shards.writing.sources import FileShard, ShardSource, StoredShard

S = TypeVar("S", bound=ShardSource, covariant=True)


class Identity(NamedTuple):
    """A checkpoint's place in its run."""

    sequence: int
    run: str


class Finiteness(NamedTuple):
    """The manifest has fields of these names."""

    turned: dict[str, int]
    infinite: tuple[str, ...]


class Outcome(NamedTuple):
    """What a manifest needs that is known only once all ranks have written."""

    identity: Identity
    indexes: tuple[str, ...]
    files: dict[str, int]
    metrics: Metrics
    finiteness: Finiteness
    saved_for: bytes
    home: str | None
    beside: Beside


class ManifestFacts(NamedTuple):
    """What a manifest needs that is known before the first byte is written."""

    step: int | None
    partial: str | None
    is_compressed: bool
    has_copies: bool
    unequal: tuple[str, ...]
    contents: bytes

    def manifest(self, outcome: Outcome) -> bytes:
        features = {
            COMPRESSION: self.is_compressed,
            copies.FEATURE: self.has_copies,
            bulk.FEATURE: bulk.is_named_in(self.contents),
        }
        return Manifest(
            run=outcome.identity.run,
            sequence=outcome.identity.sequence,
            step=self.step,
            created=time.time(),
            partial=self.partial,
            requires=tuple(name for name, is_used in features.items() if is_used),
            shard_size=SHARD_BYTES,
            indexes=outcome.indexes,
            files=outcome.files,
            contents=self.contents,
            metrics=outcome.metrics,
            nan=bool(outcome.finiteness.turned),
            turned=outcome.finiteness.turned,
            infinite=outcome.finiteness.infinite,
            saved_for=outcome.saved_for,
            beside=outcome.beside,
            home=outcome.home,
            unequal=self.unequal,
        ).to_bytes()


MakeManifest = Callable[[Outcome], bytes]


@dataclass(frozen=True)
class Draft(Generic[S]):
    shards: Sequence[S]  # this rank's, in the order in which to write them
    indexes: Callable[[Sequence[ShardRecord]], list[bytes]]  # this rank's, from its shards' records by number
    manifest: MakeManifest  # on the first rank
    non_finite: Callable[[], list[NonFinite]] = list  # this rank's, once its shards are stored

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)


def copy_of(checkpoint: OpenCheckpoint, ranks: Sequence[int], manifest: MakeManifest) -> Draft[FileShard]:
    """What those ranks have written, with the same bytes under the same names."""
    records = {record.name: record for record in checkpoint.shards(ranks)}
    checkpoint.require(records)
    shards = [FileShard(at, StoredShard(record, checkpoint.folder)) for at, record in enumerate(records.values())]
    indexes = [checkpoint.index_bytes(rank) for rank in ranks]
    return Draft(shards, lambda _: indexes, manifest)
