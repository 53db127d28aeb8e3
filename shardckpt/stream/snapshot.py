"""Copies shards into host memory in their final layout, so that they are hashed and written with no second copy."""

from collections.abc import Callable, Sequence

from shardckpt.format.shard import round_up
from shardckpt.stream.buffers import Buffer
from shardckpt.stream.live import LiveShard
from shardckpt.stream.packing import ShardLayout
from shardckpt.stream.sources import EncodedShard, ShardSource
from shardckpt.stream.workers import cores, run_parallel
from shardckpt.stream.workspace import Workspace

_COPY_THREADS = 8  # more than this only queue up for memory bandwidth


class CopiedShard(ShardSource):
    def __init__(self, number: int, layout: ShardLayout, data: memoryview) -> None:
        super().__init__(number, layout.size, layout.itemsize)
        self._layout, self._data = layout, data

    def encode(self, scratch: Callable[[], Buffer]) -> EncodedShard:
        return EncodedShard(self._layout.record_of(self._data), self._data)


class Snapshot:
    """Room for as many of the shards, in their order, as the budget allows."""

    def __init__(self, shards: Sequence[LiveShard], budget: int, workspace: Workspace) -> None:
        self._offsets: dict[int, int] = {}
        self._kept = kept = workspace.snapshot
        size = 0
        for shard in shards:
            if size + round_up(shard.size) <= budget:
                self._offsets[shard.number] = size
                size += round_up(shard.size)
        if kept and not size <= len(kept[0].view) <= budget:
            workspace.release_snapshot()
        if size and not kept:
            kept.append(Buffer(size))

    def take(self, shards: Sequence[LiveShard], threads: int = _COPY_THREADS) -> list[CopiedShard]:
        """Copies those of the shards that it has room for."""
        copies = []

        def copy(shard: LiveShard) -> None:
            buffer, offset = self._kept[0], self._offsets[shard.number]
            shard.copy_to(buffer, offset)
            copies.append(CopiedShard(shard.number, shard.layout, buffer.view[offset : offset + shard.size]))

        fitting = [shard for shard in shards if shard.number in self._offsets]
        run_parallel(sorted(fitting, key=lambda shard: -shard.size), copy, min(threads, cores()))
        return copies
