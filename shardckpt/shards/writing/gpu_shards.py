"""Shards whose tensors are on a GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from shardckpt.errors import UsageError
from shardckpt.format.digests import ChunkHashes
from shardckpt.format.index import ShardRecord
from shardckpt.format.shard import round_up
from shardckpt.gpu import cuda
from shardckpt.gpu.workspace import BLOCK_BYTES
from shardckpt.host.buffers import Buffer
from shardckpt.host.tensors import Held, Pace
from shardckpt.shards.writing.downloads import Download, copy_pieces, gather, places_in
from shardckpt.shards.writing.live import Finish, LiveShard, changed_too_early
from shardckpt.shards.writing.packing import ShardLayout
from shardckpt.shards.writing.sources import EncodedShard, FileShard, ShardSource, StoredShard


class GpuShard(LiveShard):
    """With `may_skip`, a frozen shard is not transferred where its fingerprint is that of the one last stored."""

    def __init__(
        self, number: int, layout: ShardLayout, tensors: Sequence[Held], download: Download, may_skip: bool
    ) -> None:
        super().__init__(number, layout, tensors)
        self.download = download
        self._is_frozen = self.pace is Pace.FROZEN
        self._before = download.kept.frozen.get(layout) if may_skip else None
        self._sums: torch.Tensor | None = None  # room for two fingerprints
        self._at_call: torch.Tensor | None = None  # the fingerprint that every copy must have
        self._copied: bytes | None = None  # the fingerprint of a frozen shard's last copy
        self._room: torch.Tensor | None = None  # its copy in spare GPU memory

    @property
    def can_be_watched(self) -> bool:
        """Ask it, like `watch` and `set_aside`, with the download on a stream."""
        if self._sums is None and self.download.kept.staging is not None:
            room = self.download.gpu.allocate(2 * 8 * -(-self.layout.data_size // BLOCK_BYTES))
            self._sums = None if room is None else room.view(torch.int64).view(2, -1)
        return self._sums is not None

    def watch(self) -> None:
        if self._sums is not None and (staged := self.download.stage(self.layout, self.data())) is not None:
            self._at_call = self.download.kept.fingerprint(staged, self._sums[0])

    def set_aside(self, budget: int) -> int:
        """Queues a copy into spare GPU memory, where that is of use and there is enough. Returns the bytes taken."""
        size = round_up(self.layout.data_size, BLOCK_BYTES)
        if self._before or size > budget or (room := self.download.gpu.allocate(size)) is None:
            return 0
        self._room = gather(self.layout, self.data(), room, places_in(room, self.layout))
        return size

    @property
    def is_set_aside(self) -> bool:
        return self._room is not None

    def give_back(self) -> None:
        """Frees its GPU memory. Call it only once the download is drained."""
        self._room = self._sums = self._at_call = None

    def without_a_copy(self) -> ShardSource | None:
        if self.is_set_aside:
            return self
        if self._before and not FileShard(self.number, self._before[1]).is_there():
            self._before = None
        return _UnchangedShard(self, self._before[1]) if self._before and self.known_record() else None

    def known_record(self) -> ShardRecord | None:
        if not self._before:
            return None
        download, (fingerprint, stored) = self.download, self._before
        with download.on_our_stream():
            if self._at_call is None and self.can_be_watched:
                self.watch()
            done = download.gpu.record()
        download.gpu.wait(done)
        if self._at_call is None or download.fetch(self._at_call) != fingerprint:
            self._before = None
            return None
        self._copied = fingerprint
        return stored.record

    def begin_copy(self, buffer: Buffer, hashes: ChunkHashes | None = None) -> Finish:
        download, layout, fingerprint = self.download, self.layout, None
        download.kept.pin(buffer)
        buffer.view[: len(layout.header)] = layout.header
        host = torch.frombuffer(buffer.view, dtype=torch.uint8, count=layout.data_size, offset=len(layout.header))
        with download.on_our_stream():
            staged = download.stage(layout, self.data()) if self._room is None else self._room
            if staged is None:
                copy_pieces(places_in(host, layout), self.data())
            else:
                if (self._is_frozen or self._at_call is not None) and self.can_be_watched and self._sums is not None:
                    fingerprint = download.kept.fingerprint(staged, self._sums[1])
                cuda.launch(partial(host.copy_, staged[: layout.data_size], non_blocking=True))
            done = download.gpu.record()

        def finish() -> None:
            download.gpu.wait(done)
            if fingerprint is not None:
                self._check(download.fetch(fingerprint))

        return finish

    def _check(self, copied: bytes) -> None:
        if self._at_call is not None and (at_call := self.download.fetch(self._at_call)) != copied:
            raise changed_too_early(self._names_where(at_call, copied))
        self._copied = copied

    def _names_where(self, a: bytes, b: bytes) -> list[str]:
        """The pieces that lie in the blocks where two fingerprints differ."""
        names, start = [], 0
        for piece in self.layout.pieces:
            sums = slice(start // BLOCK_BYTES * 8, -(-(start + piece.length) // BLOCK_BYTES) * 8)
            if a[sums] != b[sums]:
                names.append(piece.name)
            start += piece.length
        return list(dict.fromkeys(names))

    def stored_callback(self) -> Callable[[StoredShard], None]:
        if not self._is_frozen or self._copied is None:
            return super().stored_callback()
        return partial(_remember, self.download.kept.frozen, self.layout, self._copied)

    def on_stored(self, stored: StoredShard) -> None:
        self.stored_callback()(stored)


def _remember(frozen: Any, layout: ShardLayout, fingerprint: bytes, stored: StoredShard) -> None:
    frozen[layout] = fingerprint, stored


class _UnchangedShard(ShardSource):
    """A frozen shard that a background save means to link, and has not copied."""

    def __init__(self, live: GpuShard, before: StoredShard) -> None:
        super().__init__(live.number, live.size, live.itemsize)
        self._live, self._file = live, FileShard(live.number, before)

    def known_record(self) -> ShardRecord:
        return self._file.known_record()

    def encode(self, scratch: Callable[[], Buffer]) -> EncodedShard:
        """Where it cannot be linked after all: the tensors if they still have their fingerprint, or else the file."""
        try:
            return self._live.encode(scratch)
        except UsageError:
            return self._file.encode(scratch)

    def on_stored(self, stored: StoredShard) -> None:
        self._live.on_stored(stored)
