"""Moves bytes straight to their addresses, and hashes each step while it is in the CPU's cache."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from shardckpt.format.digests import ChunkHashes
from shardckpt.format.shard import round_up
from shardckpt.host.buffers import Window, copy_memory, memory_at
from shardckpt.shards.reading.ranges import Task
from shardckpt.storage.interface import File

_READ_STEP_BYTES = 1 << 20
_COPY_STEP_BYTES = 512 << 10  # its source passes through the cache too


def read_into_place(file: File, task: Task, window: Window) -> ChunkHashes:
    hashes, position = ChunkHashes(task.shard.lengths(task.chunks)), task.position
    for length, address in task.stretches():
        # Bytes that nobody wants are only hashed, so each step of them overwrites the last.
        into = memory_at(address, length) if address else window.view[:_READ_STEP_BYTES]
        for start in range(0, length, _READ_STEP_BYTES):
            part = into[start : start + _READ_STEP_BYTES] if address else into[: length - start]
            count = file.read_into(part, position)
            if count < len(part):
                hashes.take(part[:count])
                return hashes
            hashes.take(part)
            position += count
    return hashes


def copy_into_place(stored: memoryview, task: Task, window: Window) -> ChunkHashes:
    hashes, offset, source = ChunkHashes(task.shard.lengths(task.chunks)), 0, window.address
    for length, address in task.stretches():
        stretch = stored[offset : offset + length]
        for start in range(0, len(stretch), _COPY_STEP_BYTES):
            part = stretch[start : start + _COPY_STEP_BYTES]
            if address:
                copy_memory(address + start, source + offset + start, len(part))
            hashes.take(part)
        offset += length
    return hashes


def gather_into_place(to: int, sources: Sequence[int], lengths: Sequence[int], hashes: ChunkHashes, chunk: int) -> None:
    """Copies ranges to lie one after another. It hashes the copy, so the digests fit it even if a source changes."""
    # Each copy and each hash gives up the GIL, which a busy thread is slow to hand back. So no step splits a chunk.
    into, step = memory_at(to, sum(lengths)), max(chunk, _COPY_STEP_BYTES)
    for source, (first, end) in zip(sources, pairwise(accumulate(lengths, initial=0)), strict=True):
        for start, stop in pairwise((first, *range(round_up(first + 1, step), end, step), end)):
            copy_memory(to + start, source + start - first, stop - start)
            hashes.take(into[start:stop])
