"""A shard whose data is still in the tensors that are being saved."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch

from shardckpt.errors import UsageError
from shardckpt.format.digests import ChunkHashes
from shardckpt.format.index import ShardRecord
from shardckpt.format.values import TensorLeaf
from shardckpt.host.buffers import Buffer, are_small, gather_memory
from shardckpt.host.tensors import Held, Pace, Request, bytes_of, copy_bits, is_opaque, is_plain_memory, tensor_in
from shardckpt.shards import lazy
from shardckpt.shards.reading.in_place import gather_into_place
from shardckpt.shards.writing.packing import ShardLayout
from shardckpt.shards.writing.sources import EncodedShard, ShardSource, StoredShard
from shardckpt.text import some_of

Finish = Callable[[], None]
_SAMPLE_BYTES = 64


def changed_too_early(names: Sequence[str]) -> UsageError:
    return UsageError(
        f"{some_of(dict.fromkeys(names), 3)} changed while save_async(overlap=True) was copying, so nothing was "
        "committed. With overlap, only an optimizer's step() may change parameters: turn it off here."
    )


class LiveShard(ShardSource):
    """The CPU copies it. GpuShard is the kind that a GPU copies."""

    def __init__(self, number: int, layout: ShardLayout, tensors: Sequence[Held]) -> None:
        super().__init__(number, layout.size, layout.itemsize)
        self.layout = layout
        self.pace = layout.pace
        self._tensors = tensors
        self._samples: list[tuple[str, int, bytes]] = []  # a piece's name, a place in the shard, and what was there

    def data(self) -> list[Any]:
        """For each piece, a view of its box, or the lazy tensor that it is a box of."""
        tensors, found = self._tensors, []
        if positions := self.layout.whole_tensors:
            return [tensors[at].data[0] for at in positions]
        for piece in self.layout.pieces:
            tensor, part = piece.origin
            held = tensors[tensor]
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

    @property
    def can_be_watched(self) -> bool:
        """A wrapper's values have no address to take a sample from."""
        data = self.data()
        return set(map(type, data)) <= {torch.Tensor, torch.nn.Parameter} or not any(map(is_opaque, data))

    @property
    def holds_the_gil(self) -> bool:
        """Whether its copy does, so that a second thread would only fight for it."""
        layout = self.layout
        return layout.device.type == "cpu" and are_small(layout.data_size, len(layout.pieces))

    def watch(self) -> None:
        """Makes a later copy fail where it finds other values than there are now. The CPU compares only a sample."""
        if self.layout.device.type != "cpu":
            return
        starts = accumulate(self.layout.lengths, initial=len(self.layout.header))
        for piece, data, start in zip(self.layout.pieces, self.data(), starts, strict=False):
            if is_plain_memory(data):
                middle = piece.length // 2
                sample = ctypes.string_at(data.data_ptr() + middle, min(_SAMPLE_BYTES, piece.length - middle))
                self._samples.append((piece.name, start + middle, sample))
            elif not (data.is_conj() or data.is_neg()):
                self._samples.append((piece.name, start, ctypes.string_at(data.data_ptr(), piece.itemsize)))

    def stored_callback(self) -> Callable[[StoredShard], None]:
        """What a copy of this shard calls once it is stored. It keeps no tensor alive."""
        return lambda _: None

    def without_a_copy(self) -> ShardSource | None:
        """A source that stays right after the tensors change, where one can be had without a copy to the host."""
        return None

    def begin_copy(self, buffer: Buffer, hashes: ChunkHashes | None = None) -> Finish:
        """Puts the header and the data in the buffer. The result waits until they are there, and checks them.

        `hashes` gets all of the data where hashing it on the way is quicker than afterwards, and otherwise none.
        """
        layout, all_data = self.layout, self.data()
        offset = len(layout.header)
        buffer.view[:offset] = layout.header
        if self._is_all_plain_memory(all_data):
            sources = list(map(torch.Tensor.data_ptr, all_data))
            if hashes and not self.holds_the_gil:
                gather_into_place(buffer.address + offset, sources, layout.lengths, hashes, layout.chunk_size)
            else:
                gather_memory(buffer.address + offset, sources, layout.lengths)
        else:
            requests = []
            for piece, data in zip(layout.pieces, all_data, strict=True):
                place = tensor_in(buffer.view, offset, piece.form.dtype, piece.box.size)
                if isinstance(data, TensorLeaf):
                    requests.append(Request(data, piece.box, place))
                else:
                    copy_bits(place, data)
                offset += piece.length
            lazy.fill(requests)
        samples = self._samples

        def check() -> None:
            if changed := [name for name, at, seen in samples if buffer.view[at : at + len(seen)] != seen]:
                raise changed_too_early(changed)

        return check

    def encode(self, scratch: Callable[[], Buffer]) -> EncodedShard:
        hashes = self.layout.new_hashes()
        finish = self.begin_copy(scratch(), hashes)
        finish()
        return self.layout.encoded(scratch().view[: self.size], hashes.found)

    def known_record(self) -> ShardRecord | None:
        """Hashes frozen weights where they lie, since they will probably be linked and need no copy."""
        if self.pace is not Pace.FROZEN or not self.layout.scanned_as:
            return None
        if not self._is_all_plain_memory(all_data := self.data()):
            return None
        hashes = self.layout.new_hashes()
        for view in map(bytes_of, all_data):
            hashes.take(view)
        record = self.layout.record(b"".join(hashes.found))
        return record if record.name == self.layout.scanned_as else None

    def _is_all_plain_memory(self, all_data: list[Any]) -> bool:
        """`is_plain_memory` of each, with the loops in C."""
        Tensor, kinds = torch.Tensor, set(map(type, all_data))
        return (
            self.layout.device.type == "cpu"
            and all(issubclass(kind, Tensor) for kind in kinds)
            and (kinds == {Tensor} or not any(map(is_opaque, all_data)))
            and all(map(Tensor.is_contiguous, all_data))
            and not any(map(Tensor.is_neg, all_data))
            and not (self.layout.has_complex and any(map(Tensor.is_conj, all_data)))
        )
