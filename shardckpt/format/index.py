"""An index: where one rank's pieces and chunk digests are, and the state that is that rank's alone."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from shardckpt.format import envelope, limits, names
from shardckpt.format.boxes import Box, parse_boxes
from shardckpt.format.digests import DIGEST_BYTES, digest
from shardckpt.format.envelope import natural, typed
from shardckpt.format.shard import ALIGNMENT


class Compressed(NamedTuple):
    width: int  # planes per chunk
    sizes: tuple[tuple[int, ...], ...]  # per chunk, the stored size of each plane
    original: str  # the name that the shard would have uncompressed


class ShardRecord:
    """What it takes to read and check one shard."""

    def __init__(
        self,
        header_size: int,
        header_digest: bytes,
        data_size: int,
        chunk_size: int,
        digests: bytes,
        compressed: Compressed | None = None,
    ) -> None:
        self.header_size = header_size
        self.header_digest = header_digest
        self.data_size = data_size  # before compression
        self.chunk_size = chunk_size
        self.digests = digests
        self.compressed = compressed
        self.name = digest(header_digest, digests).hex() + names.SHARD_SUFFIX
        self.chunks = len(digests) // DIGEST_BYTES
        self._starts = list(accumulate(map(sum, compressed.sizes), initial=0)) if compressed else None
        self.size = self.position(self.chunks)

    def data_offset(self, chunk: int) -> int:
        return min(chunk * self.chunk_size, self.data_size)

    def position(self, chunk: int) -> int:
        """Where a chunk starts in the file."""
        return self.header_size + (self._starts[chunk] if self._starts else self.data_offset(chunk))

    def lengths(self, chunks: range) -> list[int]:
        """Of each chunk in the file."""
        if self.compressed:
            return [sum(self.compressed.sizes[chunk]) for chunk in chunks]
        return [*[self.chunk_size] * (len(chunks) - 1), self.data_offset(chunks.stop) - self.data_offset(chunks[-1])]

    def matches(self, stored: memoryview) -> bool:
        """Whether this is the shard's whole file."""
        chunks = (stored[self.position(at) : self.position(at + 1)] for at in range(self.chunks))
        has_its_header = len(stored) == self.size and digest(stored[: self.header_size]) == self.header_digest
        return has_its_header and b"".join(map(digest, chunks)) == self.digests

    def digest_of(self, chunk: int) -> bytes:
        return self.digests[chunk * DIGEST_BYTES : (chunk + 1) * DIGEST_BYTES]

    def digests_of(self, chunks: range) -> bytes:
        return self.digests[chunks.start * DIGEST_BYTES : chunks.stop * DIGEST_BYTES]

    def fields(self) -> dict[str, Any]:
        keys = ("header_size", "header_digest", "data_size", "chunk_size", "digests", "compressed")
        return {key: getattr(self, key) for key in keys}

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "ShardRecord":
        header_size, data_size, chunk_size = (natural(fields[f"{part}_size"]) for part in ("header", "data", "chunk"))
        limits.enforce("A shard's size in bytes", data_size, limits.SHARD_BYTES)
        limits.enforce("A shard header's size in bytes", header_size, limits.HEADER_BYTES)
        if chunk_size not in limits.CHUNK_BYTES or not header_size or header_size % ALIGNMENT or not data_size:
            raise ValueError("a shard's sizes are out of range")
        chunks = -(-data_size // chunk_size)
        if len(typed(fields["digests"], bytes)) != chunks * DIGEST_BYTES:
            raise ValueError("a shard does not have one digest per chunk")
        compressed = None
        if fields["compressed"] is not None:
            compressed = _parse_compressed(fields["compressed"], data_size, chunk_size)
        header_digest = typed(fields["header_digest"], bytes)
        return cls(header_size, header_digest, data_size, chunk_size, fields["digests"], compressed)


def _parse_compressed(fields: tuple[Any, ...], data_size: int, chunk_size: int) -> Compressed:
    compressed = Compressed(*fields)
    width, chunks = typed(compressed.width, int), -(-data_size // chunk_size)
    if width not in (1, 2, 4, 8, 16) or data_size % width or len(compressed.sizes) != chunks:
        raise ValueError("a shard's planes do not fit its chunks")
    for chunk, sizes in enumerate(compressed.sizes):
        plane = min(chunk_size, data_size - chunk * chunk_size) // width
        if len(sizes) != width or not all(0 < typed(size, int) <= plane for size in sizes):
            raise ValueError("a plane's size is out of range")
    typed(compressed.original, str)
    return compressed


class Piece(NamedTuple):
    box: Box
    shard: ShardRecord
    start: int  # in the shard's uncompressed data
    length: int


@dataclass(frozen=True)
class Index:
    shards: list[ShardRecord]
    pieces: dict[int, list[Piece]]  # by tensor number
    own_tensors: Any  # (dtype, shape, device) of tensors -1, -2, ..., and the boxes of one that is split
    own_values: Any  # encoded: path -> this rank's value
    generators: Any  # encoded, or None

    @classmethod
    def parse(cls, data: bytes, file: object) -> "Index":
        fields = envelope.unseal(envelope.INDEX_MAGIC, data, file)
        with envelope.parsing(file):
            shards = []
            pieces: dict[int, list[Piece]] = {}
            boxes = parse_boxes(fields["boxes"])
            for entry in fields["shards"]:
                shard = ShardRecord.parse(entry)
                start = 0
                for tensor, box, length in entry["pieces"]:
                    if type(tensor) is not int or natural(length) == 0:
                        raise ValueError("a piece is empty or has no tensor")
                    pieces.setdefault(tensor, []).append(Piece(boxes[natural(box)], shard, start, length))
                    start += length
                if start != shard.data_size:
                    raise ValueError("a shard's pieces do not add up to its size")
                shards.append(shard)
            own_tensors = typed(fields["own_tensors"], tuple)
            limits.enforce("Its number of tensors", len(own_tensors), limits.TENSORS)
            return cls(shards, pieces, own_tensors, fields["own_values"], fields["generators"])


def index_bytes(shards: list[tuple[ShardRecord, list[tuple[int, Box, int]]]], own: dict[str, Any]) -> bytes:
    """`shards` gives each shard's (tensor, box, length) in stored order; `own` the rank's own fields."""
    boxes: dict[Box, int] = {}
    entries = [
        {
            **record.fields(),
            "pieces": [(tensor, boxes.setdefault(box, len(boxes)), size) for tensor, box, size in pieces],
        }
        for record, pieces in shards
    ]
    return envelope.seal(envelope.INDEX_MAGIC, {"shards": entries, "boxes": list(boxes), **own})


def index_name(data: bytes) -> str:
    return digest(data).hex() + names.INDEX_SUFFIX
