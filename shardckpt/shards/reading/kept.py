"""Keeps shards at hand between two readings, so that the second works even if they are deleted meanwhile.

An open file outlives its name on a local disk, and the page cache then holds the bytes. Anywhere else only memory does.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import cast

from shardckpt.format.index import ShardRecord
from shardckpt.host import machine
from shardckpt.host.buffers import HUGE_PAGE, Buffer, copy_memory
from shardckpt.shards.locator import ShardLocator
from shardckpt.shards.reading.ranges import Span, tasks_for
from shardckpt.shards.reading.reader import FEWEST_UNCACHED_THREADS
from shardckpt.storage import linux
from shardckpt.storage.interface import File, Storage
from shardckpt.storage.location import Location

HELD_FROM_A_LOCAL_DISK = 160 << 20  # more than this is quicker to read twice


class KeptShards:
    """A locator. Read through it, call `end_first_reading`, read the same ranges or fewer, and `close` it."""

    def __init__(self, locator: ShardLocator, wanted: dict[ShardRecord, list[Span]]) -> None:
        self._locator = locator
        self._open_files = ExitStack()
        self._held: dict[str, Buffer] = {}
        self._is_filled = False
        self._opened: dict[str, _OpenShard] = {}

        sizes = {shard: _memory_for(shard, spans) for shard, spans in wanted.items()}
        files = {shard: locator.copies(shard.name)[0] for shard in wanted}
        needed = sum(sizes.values())
        room = machine.memory_budget() if files else 0
        one_of_each = {file.storage: file for file in files.values()} if needed > HELD_FROM_A_LOCAL_DISK else {}
        local_disks = {storage for storage, file in one_of_each.items() if file.is_on_a_local_disk}
        descriptors = linux.spare_descriptors(len(files))
        for shard, file in files.items():
            if sizes[shard] <= room and file.storage not in local_disks:
                room -= sizes[shard]
                self._held[shard.name] = Buffer(shard.size)
            elif not file.is_remote and len(self._opened) < descriptors:
                self._opened[shard.name] = _OpenShard(file.storage, self._open_files)

    def locate(self, name: str) -> Location:
        return self._locator.locate(name)

    def copies(self, name: str) -> Sequence[Location]:
        first, *others = copies = self._locator.copies(name)
        if memory := self._held.get(name):
            held = (_HeldShard(None if self._is_filled else file.storage, memory) for file in copies)
            return [Location(cast(Storage, storage), file.path) for storage, file in zip(held, copies, strict=True)]
        opened = self._opened.get(name)
        return [Location(cast(Storage, opened), first.path) if opened else first, *others]

    @property
    def threads(self) -> int | None:
        """For the first reading. Files that come through the page cache look cached, yet keep a thread waiting."""
        return max(machine.threads(), FEWEST_UNCACHED_THREADS) if self._opened else None

    def end_first_reading(self) -> None:
        self._is_filled = True

    def close(self) -> None:
        self._held.clear()
        self._opened.clear()
        self._open_files.close()


def _memory_for(shard: ShardRecord, spans: list[Span]) -> int:
    """Only the pages that are written to take any."""
    return min(shard.size, sum(task.length + HUGE_PAGE for task in tasks_for(shard, spans)))


class _OpenShard:
    """A storage that opens its one file once, and reads it through the page cache."""

    def __init__(self, storage: Storage, open_files: ExitStack) -> None:
        self._storage, self._open_files = storage, open_files
        self._file: File | None = None
        self._opening = threading.Lock()

    @contextmanager
    def open(self, path: str) -> Iterator[File]:
        with self._opening:
            if self._file is None:
                self._file = _ThroughTheCache(self._open_files.enter_context(self._storage.open(path)))
            file = self._file
        try:
            yield file
        except OSError:
            self._file = None  # a retry needs a new handle
            raise


class _ThroughTheCache:
    def __init__(self, file: File) -> None:
        self._file = file

    def read_into(self, view: memoryview, position: int) -> int:
        return self._file.read_into(view, position)

    def is_cached(self, position: int, length: int) -> bool:
        return True  # so that it is read in small steps and in order, which the kernel's read-ahead follows best

    def bypass_cache(self) -> None:
        pass


class _HeldShard:
    """A storage that copies what is read of its one file. Without a storage behind it, it serves that copy."""

    def __init__(self, storage: Storage | None, memory: Buffer) -> None:
        self._storage, self._memory = storage, memory

    @contextmanager
    def open(self, path: str) -> Iterator[File]:
        with self._storage.open(path) if self._storage else nullcontext() as file:
            yield _Copy(self._memory, file)


class _Copy:
    """With an `original` it is being made, and without one it is being read."""

    def __init__(self, memory: Buffer, original: File | None) -> None:
        self._memory, self._original = memory, original

    def read_into(self, view: memoryview, position: int) -> int:
        count = self._original.read_into(view, position) if self._original else len(view)
        count = max(0, min(count, len(self._memory.view) - position))
        if count:
            ours, theirs = self._memory.address + position, linux.address_of(view)
            if self._original:
                copy_memory(ours, theirs, count)
            else:
                copy_memory(theirs, ours, count)
        return count

    def is_cached(self, position: int, length: int) -> bool:
        return self._original is None or self._original.is_cached(position, length)

    def bypass_cache(self) -> None:
        if self._original:
            self._original.bypass_cache()
