"""Where a checkpoint's files are read from."""

from typing import NamedTuple, Protocol

from shardckpt.storage.location import Location


class ShardLocator(Protocol):
    def locate(self, name: str) -> Location:
        """Where to read the shard or index of that name."""


class InFolder(NamedTuple):
    """All files lie in one folder."""

    folder: Location

    def locate(self, name: str) -> Location:
        return self.folder / name
