"""Turns a plain shard into a compressed one."""

from shardckpt.format import planes
from shardckpt.format.digests import digest
from shardckpt.format.index import Compressed, ShardRecord
from shardckpt.format.manifest import COMPRESSION
from shardckpt.format.shard import header_bytes
from shardckpt.shards.writing.sources import EncodedShard


def compressed(shard: EncodedShard, width: int, into: memoryview) -> EncodedShard:
    """`into` may be the shard's own memory: no chunk grows, so each is put down at or before where it was."""
    plain, data = shard
    end = plain.header_size
    sizes, digests = [], []
    for chunk in range(plain.chunks):
        stored = planes.compress(data[plain.position(chunk) : plain.position(chunk + 1)], width)
        start = end
        for plane in stored:
            into[end : end + len(plane)] = plane
            end += len(plane)
        sizes.append(tuple(map(len, stored)))
        digests.append(digest(into[start:end]))
    length = end - plain.header_size
    metadata = {"compression": COMPRESSION, "original": plain.name}
    header = header_bytes([("planes", "uint8", (length,), length)], metadata)
    data = into[plain.header_size - len(header) : end]
    data[: len(header)] = header
    form = Compressed(width, tuple(sizes), plain.name)
    record = ShardRecord(len(header), digest(header), plain.data_size, plain.chunk_size, b"".join(digests), form)
    return EncodedShard(record, data)
