"""The one pipeline of save, save_async, convert and copy: encode each shard, then link or write it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from threading import Semaphore
from typing import NamedTuple, Protocol

from shardckpt.format.index import ShardRecord
from shardckpt.format.shard import round_up
from shardckpt.host.buffers import Buffer
from shardckpt.host.workers import Progress, ProgressCallback, run_parallel
from shardckpt.host.workspace import Workspace
from shardckpt.shards.writing.compression import compressed
from shardckpt.shards.writing.folder_store import FolderStore
from shardckpt.shards.writing.sources import EncodedShard, ShardSource, StoredShard
from shardckpt.storage.location import Location


class ShardStore(Protocol):
    """A place that gets a copy of each shard."""

    def reuse(self, record: ShardRecord) -> bool:
        """Whether it has the shard now, without its bytes."""

    def put(self, shard: EncodedShard) -> None: ...


class Destination(NamedTuple):
    folder: Location
    earlier: Sequence[Location]  # folders whose shards may be linked
    compressed_before: Mapping[str, ShardRecord]  # their compressed shards, by the uncompressed name
    others: Sequence[ShardStore] = ()  # a shard counts as stored once these have it too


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
        self._unseen: dict[Location, set[str]] = {}
        self._stored: dict[int, StoredShard] = {}
        self._sizes = {source.number: source.size for source in sources}  # as stored, once that is known
        self._lacking: dict[int, list[int]] = {}  # in the last pass, the positions of the stores without each shard
        # A journal lets concurrent fsyncs return together. One filled slot waits, to keep the disk busy as they refill.
        self._disk = Semaphore(max(1, threads - 1))

    def write(self, to: Destination, progress: ProgressCallback | None = None, only_reuse: bool = False) -> None:
        turn = None if to.folder.is_remote else self._disk
        own = FolderStore(to.folder, to.earlier, self._workspace, self._read_back, turn)
        own.unseen = self._unseen.setdefault(to.folder, set())
        self._lacking = {}
        tracker = Progress(progress, sum(source.size for source in self._sources))

        def work(source: ShardSource) -> None:
            if not self._is_in(to.folder, source.number):
                with ExitStack() as borrowed:
                    scratch = cache(lambda: borrowed.enter_context(self._workspace.slots.slot(round_up(source.size))))
                    if stored := self._store(source, to, [own, *to.others], scratch, only_reuse):
                        self._stored[source.number], self._sizes[source.number] = stored, stored.record.size
                        source.on_stored(stored)
            tracker.advance(source.size)

        run_parallel(self._sources, work, self._threads, shielded=bool(self._workspace.gpus))

    def unseen_in(self, folder: Location) -> dict[str, int]:
        """The sizes of those that did not show in full once they were written."""
        records = (each.record for each in self.stored_in(folder))
        return {record.name: record.size for record in records if record.name in self._unseen[folder]}

    def stored_in(self, folder: Location) -> list[StoredShard]:
        """The shards that are there, by their number."""
        return [self._stored[number] for number in sorted(self._stored) if self._is_in(folder, number)]

    def bytes_missing_in(self, folder: Location, position: int) -> int:
        """From the folder itself, which has position 0, or from one of the other stores."""
        missing = (number for number in self._sizes if not self._is_in(folder, number))
        return sum(self._sizes[number] for number in missing if position in self._lacking.get(number, [position]))

    def _is_in(self, folder: Location, number: int) -> bool:
        return number in self._stored and self._stored[number].folder == folder

    def _store(
        self,
        source: ShardSource,
        to: Destination,
        stores: list[ShardStore],
        scratch: Callable[[], Buffer],
        only_reuse: bool,
    ) -> StoredShard | None:
        lacking: dict[str, list[int]] = {}  # by the name that the shard may be stored under

        def reused(record: ShardRecord | None) -> StoredShard | None:
            if record and self._compress and not record.compressed:
                record = to.compressed_before.get(record.name)
            if record and record.name not in lacking:
                lacking[record.name] = [at for at, store in enumerate(stores) if not store.reuse(record)]
            return StoredShard(record, to.folder, reused=True) if record and not lacking[record.name] else None

        if to.earlier and (stored := reused(source.known_record())):
            return stored
        shard = source.encode(scratch)
        if stored := reused(shard.record):
            return stored
        if self._compress and not shard.record.compressed:
            shard = compressed(shard, source.itemsize, scratch().view)
            self._sizes[source.number] = shard.record.size
            if stored := reused(shard.record):
                return stored
        if only_reuse:
            self._lacking[source.number] = lacking[shard.record.name]
            return None
        for position in lacking[shard.record.name]:
            stores[position].put(shard)
        return StoredShard(shard.record, to.folder)
