"""Copies shards into host memory in their final layout, so that they are hashed and written with no second copy."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from shardckpt.format.shard import round_up
from shardckpt.host import machine
from shardckpt.host.buffers import SLOT_BYTES, Buffer
from shardckpt.host.workers import run_parallel
from shardckpt.host.workspace import Workspace
from shardckpt.shards.writing.live import Finish, LiveShard
from shardckpt.shards.writing.sources import EncodedShard, ShardSource, StoredShard


class CopiedShard(ShardSource):
    def __init__(self, live: LiveShard, buffer: Buffer) -> None:
        super().__init__(live.number, live.size, live.itemsize)
        self._layout = live.layout
        self._data = buffer.view[: live.size]
        self._on_stored = live.stored_callback()

    def encode(self, scratch: Callable[[], Buffer]) -> EncodedShard:
        return self._layout.encoded(self._data)

    def on_stored(self, stored: StoredShard) -> None:
        self._on_stored(stored)


class Snapshot:
    """A buffer for each of as many shards, in their order, as the budget and the machine allow.

    They are separate because pinning a large one would stall every kernel. A buffer takes no memory until it is used.
    """

    def __init__(self, shards: Sequence[LiveShard], budget: int, workspace: Workspace) -> None:
        sizes: dict[int, int] = {}
        for shard in shards:
            if (size := round_up(shard.size)) <= budget:
                sizes[shard.number] = size
                budget -= size
        self._buffers = _reused(sizes, workspace.snapshot)
        try:
            for number, size in sizes.items():
                if number not in self._buffers:
                    self._buffers[number] = Buffer(size)
        except OSError:
            self._leave_room_to_stream()
        workspace.snapshot[:] = self._buffers.values()

    def _leave_room_to_stream(self) -> None:
        """The memory has run out, and the shards that are left need slots and threads."""
        needed = 2 * machine.threads() * SLOT_BYTES
        while self._buffers and needed > 0:
            _, buffer = self._buffers.popitem()
            needed -= len(buffer.view)
            buffer.release()

    def has_room_for(self, shard: LiveShard) -> bool:
        return shard.number in self._buffers

    def begin(self, shards: Sequence[LiveShard], threads: int) -> Callable[[], list[CopiedShard]]:
        """When it returns, the CPU's copies are done and the GPUs' are queued. The result waits for those."""
        begun: list[Finish] = []
        largest_first = sorted(shards, key=lambda shard: -shard.size)
        if all(shard.holds_the_gil for shard in shards):
            threads = 1
        run_parallel(largest_first, lambda shard: begun.append(shard.begin_copy(self._buffers[shard.number])), threads)

        def finish() -> list[CopiedShard]:
            for finish_one in begun:
                finish_one()
            return [CopiedShard(shard, self._buffers[shard.number]) for shard in shards]

        return finish


def _reused(sizes: dict[int, int], kept: list[Buffer]) -> dict[int, Buffer]:
    """Takes from the last snapshot the buffers that have these sizes, and frees the others."""
    wanted = defaultdict(list)
    for number, size in reversed(sizes.items()):
        wanted[size].append(number)
    reused = {}
    for buffer in kept:
        if numbers := wanted[len(buffer.view)]:
            reused[numbers.pop()] = buffer
        else:
            buffer.release()
    kept.clear()
    return reused
