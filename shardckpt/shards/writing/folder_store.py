"""Gets shards into one folder, by linking an equal file or by writing."""

import errno
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from shardckpt.errors import DamagedError
from shardckpt.format.index import ShardRecord
from shardckpt.host.buffers import SlotPool
from shardckpt.host.trust import Rechecks
from shardckpt.host.workspace import Workspace
from shardckpt.shards.locator import InFolder
from shardckpt.shards.reading.ranges import everything
from shardckpt.shards.reading.reader import ShardReader, is_on_device
from shardckpt.shards.writing.sources import EncodedShard
from shardckpt.storage.interface import Entry
from shardckpt.storage.location import Location
from shardckpt.text import log

_READ_BACK_ATTEMPTS = 3


class FolderStore:
    """`earlier` are the folders whose shards may be linked. Each write is made inside `turn`."""

    def __init__(
        self,
        folder: Location,
        earlier: Sequence[Location],
        workspace: Workspace,
        read_back: bool,
        turn: AbstractContextManager[object] | None = None,
    ) -> None:
        self._folder, self._earlier, self._workspace, self._read_back = folder, earlier, workspace, read_back
        self._turn = turn or nullcontext()
        self._rechecks = Rechecks(workspace.trusted.linked_in(earlier))
        self.unseen: set[str] = set()  # the shards that did not show in full once they were stored

    def put(self, shard: EncodedShard) -> None:
        file = self._folder / shard.record.name
        try:
            with self._turn:
                write_checked(file, shard.data, self._read_back, self._workspace.slots)
        except OSError:
            with suppress(OSError):  # gives back the space
                file.storage.remove(file.path)
            raise
        self._trust(shard.record, was_linked=False)

    def reuse(self, record: ShardRecord) -> bool:
        """Finds the shard in the folder itself, left by an interrupted save, or links it from an earlier one."""
        file = self._folder / record.name
        for origin in (self._folder, *self._earlier):
            entry = file.stat() if origin == self._folder else _seen(origin / record.name)
            if entry is None:
                continue
            if entry.size == record.size and (origin == self._folder or file.link_from(origin / record.name)):
                if self._may_stay(record, origin, entry):
                    return True
            # Never written over: it may be a hard link into another checkpoint.
            file.remove()
        return False

    def _may_stay(self, record: ShardRecord, origin: Location, entry: Entry) -> bool:
        """For the file that is in the folder now, and had `entry` in `origin`."""
        trust = self._workspace.trusted.trust_in(origin, record.name, entry)
        if trust and not (self._read_back or self._rechecks.is_due(record.name, trust)):
            self._trust(record, was_linked=True, checked=trust.checked)
            return True
        if not self._is_intact(record):
            if trust:
                log.warning("%s has changed on the disk, so it is written anew. Verify that run.", origin / record.name)
            return False
        if not trust:
            (self._folder / record.name).sync()
        self._trust(record, was_linked=True)
        return True

    def _is_intact(self, record: ShardRecord) -> bool:
        try:
            reader = ShardReader(InFolder(self._folder), self._workspace, from_device=True)
            reader.read({record: everything(record)}, threads=1)
        except DamagedError:
            return False
        return True

    def _trust(self, record: ShardRecord, was_linked: bool, checked: int | None = None) -> None:
        entry = (self._folder / record.name).stat()
        if entry is None or entry.size != record.size:
            self.unseen.add(record.name)
        else:
            self._workspace.trusted.grant(self._folder, record.name, entry, was_linked, checked)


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
