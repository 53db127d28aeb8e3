"""Packs boxes into shards. The same tensors always give the same shards, so an unchanged one is recognised."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from shardckpt.format.boxes import Box, cut
from shardckpt.format.digests import digest
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.shard import header_bytes
from shardckpt.stream import lazy
from shardckpt.stream.buffers import Buffer, copy_memory
from shardckpt.stream.devices import Transfers
from shardckpt.stream.tensors import Held, Pace, Request, bytes_of, tensor_in
from shardckpt.stream.writer import HEADER_ROOM, SHARD_BYTES

SMALL_BYTES = 1 << 20
_KEY_CHARACTERS = 300
_SMALLEST_CHUNK, _LARGEST_CHUNK = 64 << 10, 4 << 20
# A reader of part of a piece reads whole chunks, so a piece should have many.
_CHUNKS_PER_PIECE = 16


class Part(NamedTuple):
    """A box that this rank is to write."""

    number: int
    name: str
    tensor: Held
    box: Box
    source: Any
    itemsize: int
    length: int


class PackedShard:
    def __init__(self, parts: list[Part], pace: Pace, transfers: Transfers) -> None:
        # Wide elements first keeps every piece aligned, with no padding, which safetensors forbids.
        self.parts = sorted(parts, key=attrgetter("itemsize"), reverse=True)
        self.pace = pace
        self.itemsize = self.parts[-1].itemsize
        self.data_size = sum(part.length for part in parts)
        typical = max(1, self.data_size // len(parts) // _CHUNKS_PER_PIECE)
        self.chunk_size = min(_LARGEST_CHUNK, max(_SMALLEST_CHUNK, 1 << typical.bit_length() - 1))
        entries = [(_key(part), part.tensor.dtype, part.box.size, part.length) for part in self.parts]
        self.header = header_bytes(entries, {"format": "pt"})
        self._transfers = transfers

    def copy_to(self, buffer: Buffer, offset: int) -> None:
        buffer.view[offset : offset + len(self.header)] = self.header
        offset += len(self.header)
        requests = []
        try:
            for _, _, tensor, box, source, _, length in self.parts:
                if not isinstance(source, torch.Tensor):
                    requests.append(Request(source, box, tensor_in(buffer, offset, tensor.dtype, box.size)))
                elif self._transfers.is_plain_memory(source):
                    copy_memory(buffer.address + offset, source.data_ptr(), length)
                else:
                    self._transfers.copy(
                        tensor_in(buffer, offset, tensor.dtype, box.size), source, buffer, source.device
                    )
                offset += length
        finally:
            self._transfers.wait()
        lazy.fill(requests)

    def chunk_digests(self) -> bytes | None:
        if self.pace is not Pace.FROZEN or not all(self._is_plain_memory(part.source) for part in self.parts):
            return None
        pending: list[memoryview] = []
        digests, room = [], self.chunk_size
        for part in self.parts:
            view = bytes_of(part.source)
            while len(view) >= room:
                digests.append(digest(*pending, view[:room]))
                view, pending, room = view[room:], [], self.chunk_size
            if view:
                pending.append(view)
                room -= len(view)
        return b"".join(digests) + (digest(*pending) if pending else b"")

    def _is_plain_memory(self, source: Any) -> bool:
        return isinstance(source, torch.Tensor) and self._transfers.is_plain_memory(source)


def _key(part: Part) -> str:
    name = part.name[:_KEY_CHARACTERS]
    return name if part.box.size == part.tensor.shape else f"{name}{part.box}"


def parts_of(number: int, name: str, tensor: Held, box: Box, source: Any) -> Iterator[Part]:
    itemsize = ITEMSIZE[tensor.dtype]
    for slab in cut(box, SHARD_BYTES // itemsize):
        view = source[slab.slices_in(box)] if slab is not box and isinstance(source, torch.Tensor) else source
        yield Part(number, name, tensor, slab, view, itemsize, slab.volume * itemsize)


def pack(parts: Iterable[Part], transfers: Transfers, by_itemsize: bool) -> list[PackedShard]:
    """Keeps each pace apart, and small tensors from large, so that a step counter does not change a large shard."""
    classes: dict[tuple[Pace, bool, int], list[Part]] = {}
    for part in parts:
        key = (part.tensor.pace, part.length < SMALL_BYTES, part.itemsize if by_itemsize else 0)
        classes.setdefault(key, []).append(part)
    return [
        PackedShard(batch, pace, transfers) for (pace, _, _), members in classes.items() for batch in _batches(members)
    ]


def _batches(parts: list[Part]) -> Iterator[list[Part]]:
    batch: list[Part] = []
    data = header = 0
    for part in parts:
        # An upper bound: JSON spends up to 12 bytes on a character, and a dimension shows in the key and the shape.
        entry = 128 + 12 * min(len(part.name), _KEY_CHARACTERS) + 56 * len(part.box.size)
        if data + part.length > SHARD_BYTES or header + entry > HEADER_ROOM - (8 << 10):
            yield batch
            batch, data, header = [], 0, 0
        batch.append(part)
        data += part.length
        header += entry
    yield batch
