"""A shard whose data is still in the tensors that are being saved."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardckpt.format.digests import digest
from shardckpt.format.index import ShardRecord
from shardckpt.format.values import TensorLeaf
from shardckpt.stream import lazy
from shardckpt.stream.buffers import Buffer, copy_memory, gather_memory
from shardckpt.stream.devices import Transfers
from shardckpt.stream.packing import ShardLayout
from shardckpt.stream.sources import EncodedShard, ShardSource
from shardckpt.stream.tensors import Held, Pace, Request, bytes_of, tensor_in


class LiveShard(ShardSource):
    def __init__(self, number: int, layout: ShardLayout, tensors: Sequence[Held], transfers: Transfers) -> None:
        super().__init__(number, layout.size, layout.itemsize)
        self.layout = layout
        self.pace = layout.pace
        self._tensors, self._transfers = tensors, transfers

    def _data(self) -> list[Any]:
        """For each piece, a view of its box, or the lazy tensor that it is a box of."""
        found = []
        for piece in self.layout.pieces:
            tensor, part = piece.origin
            held = self._tensors[tensor]
            data = held.data[part]
            if not piece.is_whole and piece.box != held.form.boxes[part] and not isinstance(data, TensorLeaf):
                data = data[piece.box.slices_in(held.form.boxes[part])]
            found.append(data)
        return found

    def named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors whose version counters show a change to this shard's data."""
        for piece in self.layout.pieces:
            tensor = self._tensors[piece.origin.tensor]
            yield piece.name, tensor.data[piece.origin.part]
            if tensor.wrapper is not None:
                yield piece.name, tensor.wrapper

    def copy_to(self, buffer: Buffer, offset: int) -> None:
        """Writes the header and then the data."""
        header, transfers = self.layout.header, self._transfers
        buffer.view[offset : offset + len(header)] = header
        offset += len(header)
        requests, all_data = [], self._data()
        if transfers.is_all_plain_memory(all_data, self.layout.has_complex):
            addresses = list(map(torch.Tensor.data_ptr, all_data))
            return gather_memory(buffer.address + offset, addresses, self.layout.lengths)
        try:
            for piece, data in zip(self.layout.pieces, all_data, strict=True):
                if isinstance(data, TensorLeaf):
                    requests.append(Request(data, piece.box, tensor_in(buffer, offset, piece.dtype, piece.box.size)))
                elif transfers.is_plain_memory(data):
                    copy_memory(buffer.address + offset, data.data_ptr(), piece.length)
                else:
                    transfers.copy(tensor_in(buffer, offset, piece.dtype, piece.box.size), data, buffer, data.device)
                offset += piece.length
        finally:
            transfers.wait()
        lazy.fill(requests)

    def encode(self, scratch: Callable[[], Buffer]) -> EncodedShard:
        self.copy_to(scratch(), 0)
        data = scratch().view[: self.size]
        return EncodedShard(self.layout.record_of(data), data)

    def known_record(self) -> ShardRecord | None:
        """Hashes frozen weights where they lie, since they will probably be linked and need no copy."""
        if self.pace is not Pace.FROZEN:
            return None
        pending: list[memoryview] = []
        digests, room = [], self.layout.chunk_size
        for data in self._data():
            if not isinstance(data, torch.Tensor) or not self._transfers.is_plain_memory(data):
                return None
            view = bytes_of(data)
            while len(view) >= room:
                digests.append(digest(*pending, view[:room]))
                view, pending, room = view[room:], [], self.layout.chunk_size
            if view:
                pending.append(view)
                room -= len(view)
        if pending:
            digests.append(digest(*pending))
        return self.layout.record(b"".join(digests))
