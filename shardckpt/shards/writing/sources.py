"""What goes into the shard writer, and what comes out. A source gives the bytes of one shard on demand."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from shardckpt.format.index import ShardRecord
from shardckpt.host.buffers import Buffer
from shardckpt.shards.reading.reader import read_whole
from shardckpt.storage.location import Location


class EncodedShard(NamedTuple):
    """A shard's bytes, with their digests."""

    record: ShardRecord
    data: memoryview


class StoredShard(NamedTuple):
    """A shard that is durable in `folder`."""

    record: ShardRecord
    folder: Location
    reused: bool = False


class ShardSource(ABC):
    def __init__(self, number: int, size: int, itemsize: int = 1) -> None:
        self.number = number  # its position among this rank's shards
        self.size = size
        self.itemsize = itemsize  # of its narrowest element, which decides how it is compressed

    def known_record(self) -> ShardRecord | None:
        """The record, where it is cheaper to get than the bytes are and the shard is likely to be stored already."""
        return None

    @abstractmethod
    def encode(self, scratch: Callable[[], Buffer]) -> EncodedShard:
        """`scratch` lends a slot to a source whose bytes are not in host memory yet."""

    def on_stored(self, stored: StoredShard) -> None:  # noqa: B027
        """Tells the source, from a worker thread, that its shard is durable."""


class FileShard(ShardSource):
    """A shard that is stored in another folder."""

    def __init__(self, number: int, stored: StoredShard) -> None:
        super().__init__(number, stored.record.size)
        self._stored = stored

    def known_record(self) -> ShardRecord:
        return self._stored.record

    def is_there(self) -> bool:
        return (self._stored.folder / self._stored.record.name).stat() is not None

    def encode(self, scratch: Callable[[], Buffer]) -> EncodedShard:
        record, folder, _ = self._stored
        return EncodedShard(record, read_whole(folder, record, scratch().view))
