"""The one pipeline of save, save_async, convert and copy: encode each shard, then link or write it."""

import errno
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import cache
from threading import Semaphore
from typing import NamedTuple

from shardckpt.errors import DamagedError
from shardckpt.format.index import ShardRecord
from shardckpt.format.shard import round_up
from shardckpt.host.buffers import Buffer, SlotPool
from shardckpt.host.trust import Rechecks
from shardckpt.host.workers import Progress, ProgressCallback, run_parallel
from shardckpt.host.workspace import Workspace
from shardckpt.shards.locator import InFolder
from shardckpt.shards.reading.ranges import everything
from shardckpt.shards.reading.reader import ShardReader, is_on_device
from shardckpt.shards.writing.compression import compressed
from shardckpt.shards.writing.sources import ShardSource, StoredShard
from shardckpt.storage.interface import Entry
from shardckpt.storage.location import Location
from shardckpt.text import log

_READ_BACK_ATTEMPTS = 3


class Destination(NamedTuple):
    folder: Location
    earlier: Sequence[Location]  # folders whose shards may be linked
    compressed_before: Mapping[str, ShardRecord]  # their compressed shards, by the uncompressed name


class ShardWriter:
    """Stores one rank's shards. It remembers how far it got, so that a second pass does only the rest.

    Each thread holds one slot, so their number bounds the memory too.
    """

    def __init__(
        self, sources: Sequence[ShardSource], workspace: Workspace, compress: bool, read_back: bool, threads: int
    ) -> None:
        if read_back:
            threads -= threads // 4  # each then holds a quarter of another slot
        self._threads = threads
        self._sources, self._workspace = sources, workspace
        self._compress, self._read_back = compress, read_back
        self._rechecks = Rechecks({})
        self._linked_unread: dict[str, int] = {}  # when each was last checked
        self._unseen: set[int] = set()
        self._stored: dict[int, StoredShard] = {}
        self._sizes = {source.number: source.size for source in sources}  # as stored, once that is known
        # A journal lets concurrent fsyncs return together. One filled slot waits, to keep the disk busy as they refill.
        self._disk = Semaphore(max(1, threads - 1))

    def write(self, to: Destination, progress: ProgressCallback | None = None, only_reuse: bool = False) -> None:
        self._rechecks = Rechecks(self._workspace.trusted.linked_in(to.earlier))
        tracker = Progress(progress, sum(source.size for source in self._sources))

        def work(source: ShardSource) -> None:
            if not self._is_in(to.folder, source.number):
                with ExitStack() as borrowed:
                    scratch = cache(lambda: borrowed.enter_context(self._workspace.slots.slot(round_up(source.size))))
                    if stored := self._store(source, to, scratch, only_reuse):
                        self._note(source, stored)
            tracker.advance(source.size)

        run_parallel(self._sources, work, self._threads, shielded=bool(self._workspace.gpus))

    def unseen_in(self, folder: Location) -> dict[str, int]:
        """The sizes of those that did not show in full once they were written."""
        stored = (self._stored[number] for number in self._unseen)
        return {each.record.name: each.record.size for each in stored if each.folder == folder}

    def stored_in(self, folder: Location) -> list[StoredShard]:
        """The shards that are there, by their number."""
        return [self._stored[number] for number in sorted(self._stored) if self._is_in(folder, number)]

    def bytes_missing_in(self, folder: Location) -> int:
        return sum(size for number, size in self._sizes.items() if not self._is_in(folder, number))

    def _is_in(self, folder: Location, number: int) -> bool:
        return number in self._stored and self._stored[number].folder == folder

    def _store(
        self, source: ShardSource, to: Destination, scratch: Callable[[], Buffer], only_reuse: bool
    ) -> StoredShard | None:
        if to.earlier and (record := source.known_record()) and (stored := self._reuse(record, to)):
            return stored
        shard = source.encode(scratch)
        if stored := self._reuse(shard.record, to):
            return stored
        if self._compress and not shard.record.compressed:
            shard = compressed(shard, source.itemsize, scratch().view)
            self._sizes[source.number] = shard.record.size
            if stored := self._reuse(shard.record, to):
                return stored
        if only_reuse:
            return None
        file = to.folder / shard.record.name
        try:
            with nullcontext() if file.is_remote else self._disk:
                write_checked(file, shard.data, self._read_back, self._workspace.slots)
        except OSError:
            with suppress(OSError):  # gives back the space
                file.storage.remove(file.path)
            raise
        return StoredShard(shard.record, to.folder)

    def _reuse(self, record: ShardRecord, to: Destination) -> StoredShard | None:
        """Finds the shard in the folder itself, left by an interrupted save, or links it from an earlier one."""
        if self._compress and not record.compressed:
            if record.name not in to.compressed_before:
                return None
            record = to.compressed_before[record.name]
        file = to.folder / record.name
        for folder in (to.folder, *to.earlier):
            entry = file.stat() if folder == to.folder else _seen(folder / record.name)
            if entry is None:
                continue
            if entry.size == record.size and (folder == to.folder or file.link_from(folder / record.name)):
                if self._may_stay(record, to.folder, folder, entry):
                    return StoredShard(record, to.folder, reused=True)
            # Never written over: it may be a hard link into another checkpoint.
            file.remove()
        return None

    def _may_stay(self, record: ShardRecord, folder: Location, origin: Location, entry: Entry) -> bool:
        """For the file that is in `folder` now, and had `entry` in `origin`."""
        trust = self._workspace.trusted.trust_in(origin, record.name, entry)
        if trust and not (self._read_back or self._rechecks.is_due(record.name, trust)):
            self._linked_unread[record.name] = trust.checked
            return True

        is_intact = self._is_intact(record, folder)
        if is_intact and not trust:
            (folder / record.name).sync()
        elif trust and not is_intact:
            log.warning("%s has changed on the disk, so it is written anew. Verify that run.", origin / record.name)
        return is_intact

    def _is_intact(self, record: ShardRecord, folder: Location) -> bool:
        try:
            reader = ShardReader(InFolder(folder), self._workspace, from_device=True)
            reader.read({record: everything(record)}, threads=1)
        except DamagedError:
            return False
        return True

    def _note(self, source: ShardSource, stored: StoredShard) -> None:
        record, folder, is_reused = stored
        entry = (folder / record.name).stat()
        if entry is None or entry.size != record.size:
            self._unseen.add(source.number)
        else:
            self._workspace.trusted.grant(folder, record.name, entry, is_reused, self._linked_unread.get(record.name))
        self._stored[source.number], self._sizes[source.number] = stored, record.size
        source.on_stored(stored)


def _seen(file: Location) -> Entry | None:
    """An earlier folder only spares work, and not every rank may be able to look into it."""
    with suppress(OSError):
        return file.storage.stat(file.path)
    return None


def write_checked(file: Location, data: bytes | memoryview, read_back: bool, slots: SlotPool) -> None:
    for _ in range(_READ_BACK_ATTEMPTS):
        file.write(data)
        if not read_back or is_on_device(file, data, slots):
            return
        log.warning("%s read back wrong; writing it again.", file)
        file.remove()
    raise OSError(errno.EIO, "What was written keeps reading back wrong", file.path)
