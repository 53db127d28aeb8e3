"""Mends a damaged chunk with the bytes that its destination already has, as a frozen base model does."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from shardckpt.format import planes
from shardckpt.format.digests import digest
from shardckpt.format.index import ShardRecord
from shardckpt.host.buffers import memory_at
from shardckpt.shards.reading.ranges import Span


@dataclass
class Mending:
    spans: dict[ShardRecord, list[Span]]  # those whose destinations may hold the saved bytes
    mended: set[str] = field(default_factory=set)  # the shards' names

    def mend(self, shard: ShardRecord, start: int, data: memoryview) -> bool:
        """`data` is whole chunks of the shard's, from `start` on. Returns whether they now match their digests."""
        _take_from(self.spans[shard], start, data)
        for offset in range(0, len(data), shard.chunk_size):
            chunk = data[offset : offset + shard.chunk_size]
            stored = planes.compress(chunk, shard.compressed.width) if shard.compressed else [chunk]
            if digest(*stored) != shard.digest_of((start + offset) // shard.chunk_size):
                return False
        self.mended.add(shard.name)
        return True


def _take_from(spans: Iterable[Span], base: int, data: memoryview) -> None:
    for span in spans:
        start, stop = max(span.start, base), min(span.stop, base + len(data))
        if start >= stop:
            continue
        part = data[start - base : stop - base]
        if span.address:
            part[:] = memory_at(span.address + start - span.start, len(part))
        for live, values in span.pair_up(part, start) if span.pair_up else ():
            values.copy_(live.detach())
