"""Packs boxes into shards. The same tensors always give the same shards, so an unchanged one is recognised.

Nothing here refers to a tensor or its memory, so the result can be kept for the next save.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

import torch

from shardckpt.format.boxes import Box, cut
from shardckpt.format.copies import BUFFERS, WEIGHTS
from shardckpt.format.digests import ChunkHashes, digest
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.index import ShardRecord
from shardckpt.format.manifest import Use
from shardckpt.format.shard import header_bytes
from shardckpt.host.buffers import SHARD_BYTES, SLOT_BYTES
from shardckpt.host.tensors import Form, Held, Pace
from shardckpt.shards.writing.non_finite import NonFinite, Scan, Stretch
from shardckpt.shards.writing.sources import EncodedShard

HEADER_ROOM = SLOT_BYTES - SHARD_BYTES
SMALL_BYTES = 1 << 20
_KEY_CHARACTERS = 300
_SMALLEST_CHUNK, _LARGEST_CHUNK = 64 << 10, 4 << 20
# A reader of part of a piece reads whole chunks, so a piece should have many.
_CHUNKS_PER_PIECE = 16


class Origin(NamedTuple):
    """Where a save finds a box: `tensors[tensor].data[part]`, among the tensors that it holds."""

    tensor: int
    part: int


class PlannedPiece(NamedTuple):
    """A box that this rank is to write."""

    number: int  # the tensor's, in the checkpoint
    name: str
    origin: Origin
    box: Box
    is_whole: bool  # whether the box is all of the tensor
    form: Form
    itemsize: int
    length: int


class ShardLayout:
    """Everything about a shard but its data."""

    def __init__(self, pieces: list[PlannedPiece]) -> None:
        # Wide elements first keeps every piece aligned, with no padding, which safetensors forbids.
        self.pieces = tuple(sorted(pieces, key=attrgetter("itemsize"), reverse=True))
        self.pace, self.device = pieces[0].form.pace, pieces[0].form.device
        self.itemsize = self.pieces[-1].itemsize
        self.has_complex = any("complex" in piece.form.dtype for piece in pieces)
        is_all_whole = all(piece.is_whole for piece in pieces)
        self.whole_tensors = [piece.origin.tensor for piece in self.pieces] if is_all_whole else None  # their positions
        self.lengths = tuple(piece.length for piece in self.pieces)
        self.data_size = sum(self.lengths)
        typical = max(1, self.data_size // len(pieces) // _CHUNKS_PER_PIECE)
        self.chunk_size = min(_LARGEST_CHUNK, max(_SMALLEST_CHUNK, 1 << typical.bit_length() - 1))
        entries = [(_key(piece), piece.form.dtype, piece.box.size, piece.length) for piece in self.pieces]
        self.header = header_bytes(entries, {"format": "pt"})
        self.size = len(self.header) + self.data_size
        # Of the data that it last had: the shard's name, and what was not finite.
        self.scanned_as: str | None = None
        self.non_finite: tuple[NonFinite, ...] = ()

    def record(self, digests: bytes) -> ShardRecord:
        return ShardRecord(len(self.header), digest(self.header), self.data_size, self.chunk_size, digests)

    def new_hashes(self) -> ChunkHashes:
        return ChunkHashes(min(self.chunk_size, left) for left in range(self.data_size, 0, -self.chunk_size))

    def encoded(self, shard: memoryview, digests: Sequence[bytes] = ()) -> EncodedShard:
        """Hashes a shard that has this layout, unless `digests` are given, and scans it while it is at hand."""
        starts = range(len(self.header), self.size, self.chunk_size)
        record = self.record(b"".join(digests or [digest(shard[start : start + self.chunk_size]) for start in starts]))
        if record.name != self.scanned_as:
            self.non_finite, self.scanned_as = tuple(self._scan.findings(shard)), record.name
        return EncodedShard(record, shard)

    @cached_property
    def _scan(self) -> Scan:
        spans = pairwise(accumulate(self.lengths, initial=len(self.header)))
        pairs = zip(self.pieces, spans, strict=True)
        return Scan(Stretch(piece.name, _use_of(piece.form), piece.form.dtype, *span) for piece, span in pairs)


def _use_of(form: Form) -> Use:
    if form.pace is Pace.OPTIMIZER_STEP and not form.is_trainable:
        return Use.OPTIMIZER_STATE
    if form.pace is not Pace.ANY_TIME or form.holders.kind == WEIGHTS:
        return Use.WEIGHT
    return Use.BUFFER if form.holders.kind == BUFFERS else Use.VALUE


def _key(piece: PlannedPiece) -> str:
    name = piece.name[:_KEY_CHARACTERS]
    return name if piece.is_whole else f"{name}{piece.box}"


def pieces_of(number: int, name: str, tensor: Held, origin: Origin) -> Iterator[PlannedPiece]:
    """One part of a tensor, cut so that each piece fits a shard."""
    form, itemsize = tensor.form, ITEMSIZE[tensor.dtype]
    for box in cut(form.boxes[origin.part], SHARD_BYTES // itemsize):
        yield PlannedPiece(number, name, origin, box, box.size == form.shape, form, itemsize, box.volume * itemsize)


def pack(pieces: Iterable[PlannedPiece], by_itemsize: bool) -> tuple[ShardLayout, ...]:
    """Keeps each pace apart, and small tensors from large, so that a step counter does not change a large shard.

    Each device has its own shards too, so that one transfer fills a shard.
    """
    classes: dict[tuple[Pace, torch.device, bool, int], list[PlannedPiece]] = {}
    for piece in pieces:
        key = (piece.form.pace, piece.form.device, piece.length < SMALL_BYTES, piece.itemsize if by_itemsize else 0)
        classes.setdefault(key, []).append(piece)
    return tuple(ShardLayout(batch) for members in classes.values() for batch in _batches(members))


def _batches(pieces: list[PlannedPiece]) -> Iterator[list[PlannedPiece]]:
    batch: list[PlannedPiece] = []
    data = header = 0
    for piece in pieces:
        # An upper bound: JSON spends up to 12 bytes on a character, and a dimension shows in the key and the shape.
        entry = 128 + 12 * min(len(piece.name), _KEY_CHARACTERS) + 56 * len(piece.box.size)
        if data + piece.length > SHARD_BYTES or header + entry > HEADER_ROOM - (8 << 10):
            yield batch
            batch, data, header = [], 0, 0
        batch.append(piece)
        data += piece.length
        header += entry
    yield batch
