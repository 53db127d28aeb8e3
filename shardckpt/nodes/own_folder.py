"""What one machine does in its own folder when a rank asks. Paths are those below the run's folder.

A request may come twice, since a reply can be garbled, so doing it again changes nothing.
"""

import errno
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from shardckpt.format import names
from shardckpt.format.index import ShardRecord, index_name
from shardckpt.format.parts import Part
from shardckpt.host.workspace import Workspace
from shardckpt.nodes.census import HIDDEN
from shardckpt.nodes.machines import Machines
from shardckpt.ranks.link import Garbled
from shardckpt.run.folders import entries_of
from shardckpt.shards.writing.folder_store import FolderStore
from shardckpt.shards.writing.sources import EncodedShard
from shardckpt.storage.interface import Entry, File, Space
from shardckpt.storage.location import Location


class Request(NamedTuple):
    method: str  # of OwnFolder
    path: str
    arguments: Sequence[Any] = ()
    is_for_all: bool = False  # so for the machines below this one too


class StoreOptions(NamedTuple):
    earlier: Sequence[str]
    read_back: bool
    distrust: bool


class OwnFolder:
    def __init__(self, root: Location, machines: Machines, workspace: Workspace) -> None:
        self._root, self._machines, self._workspace = root, machines, workspace
        self._renamed = machines.all[machines.own].renamed
        self._on_the_disk = {shown: name for name, shown in self._renamed.items() if shown != HIDDEN}
        self._stores: dict[object, FolderStore] = {}
        self._lock = threading.Lock()

    def at(self, path: str) -> Location:
        first, slash, rest = path.partition("/")
        if first in self._renamed:
            raise FileNotFoundError(errno.ENOENT, "This name is another checkpoint's here", (self._root / first).path)
        return self._root / f"{self._on_the_disk.get(first, first)}{slash}{rest}" if path else self._root

    def do(self, request: Request, bulk: memoryview, borrowed: ExitStack) -> tuple[Any, memoryview | None]:
        method, path, arguments, _ = request
        if method == "read":
            return None, self._read(borrowed, path, *arguments)
        return getattr(self, method)(path, *arguments, *([bulk] if bulk else [])), None

    def entries(self, path: str) -> dict[str, Entry]:
        if path:
            return entries_of(self.at(path))
        shown = ((self._renamed.get(name, name), entry) for name, entry in entries_of(self._root).items())
        return {name: entry for name, entry in shown if name != HIDDEN and not names.parse_probe(name)}

    def stat(self, path: str) -> Entry | None:
        return self.at(path).stat()

    def space(self, path: str) -> Space | None:
        return self._root.space()

    def make_folder(self, path: str) -> None:
        self.at(path).make_folder()

    def touch(self, path: str) -> None:
        self.at(path).touch()

    def write(self, path: str, data: bytes) -> None:
        file = self.at(path)
        try:
            file.write(data)
        except FileExistsError:
            if file.read(len(data) + 1) != data:
                raise

    def sync(self, path: str) -> None:
        self.at(path).sync()

    def remove(self, path: str, files: Sequence[str]) -> None:
        folder = self.at(path)
        for name in folder.names().intersection(files) if len(files) > 1 else files:
            (folder / name).remove()

    def remove_folder(self, path: str) -> None:
        self.at(path).remove_folder_if_empty()

    def _read(self, borrowed: ExitStack, path: str, position: int, length: int) -> memoryview:
        view = borrowed.enter_context(self._workspace.slots.window()).view[:length]

        def read(file: File) -> int:
            if not file.is_cached(position, length):
                file.bypass_cache()
            return file.read_into(view, position)

        return view[: self.at(path).reading(read)]

    def reuse(self, path: str, options: StoreOptions, fields: dict[str, Any]) -> bool:
        return self.store_in(path, options).reuse(ShardRecord.parse(fields))

    def put(self, path: str, options: StoreOptions, fields: dict[str, Any], data: memoryview) -> None:
        if not (record := ShardRecord.parse(fields)).matches(data):
            raise Garbled
        (self.at(path) / record.name).remove()
        self.store_in(path, options).put(EncodedShard(record, data))

    def store_in(self, path: str, options: StoreOptions) -> FolderStore:
        """One for all ranks that send here, so that the save reads back no more of what it links than any other."""
        earlier, read_back, distrust = options
        with self._lock:
            if (path, options) not in self._stores:
                if distrust:
                    self._workspace.trusted.revoke_all()
                folders = [self.at(each) for each in earlier if each not in self._renamed]
                self._stores[path, options] = FolderStore(self.at(path), folders, self._workspace, read_back)
            return self._stores[path, options]

    def indexes(self, path: str, wanted: Mapping[str, int]) -> dict[str, bytes]:
        """Those that are there and intact."""
        folder = self.at(path)
        found = {name: (folder / name).read(wanted[name] + 1) for name in folder.names().intersection(wanted)}
        return {name: data for name, data in found.items() if index_name(data) == name}

    def complete(self, path: str, indexes: Mapping[str, bytes], shards: Sequence[Mapping[str, int]]) -> bool:
        """Makes the folder this machine's part. `shards` has each machine's, with their sizes."""
        folder, own, count = self.at(path), shards[self._machines.own], len(shards)
        entries = entries_of(folder)
        for name, size in own.items():
            if name not in entries or entries[name].size != size:
                raise OSError(errno.EIO, "A shard that was written has gone", (folder / name).path)

        intact = self.indexes(path, {name: len(data) for name, data in indexes.items()})
        for name in entries.keys() - own.keys() - intact.keys():
            if names.is_content(name) or names.parse_part(name):  # an earlier attempt's
                (folder / name).remove()
        for name in indexes.keys() - intact.keys():
            (folder / name).write(indexes[name])
        if count > 1:
            note = Part(tuple(own), tuple(machine.host for machine in self._machines.all))
            (folder / names.part(self._machines.own + 1, count)).write(note.to_bytes())
        return True
