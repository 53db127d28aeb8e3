"""Where a checkpoint's files are read from."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from shardckpt.storage.location import Location


class ShardLocator(Protocol):
    def locate(self, name: str) -> Location:
        """Where to read the shard or index of that name."""

    def copies(self, name: str) -> Sequence[Location]:
        """The same, with every other place that has it. A reader goes on to the next where one is damaged."""


class InFolder(NamedTuple):
    """All files lie in one folder."""

    folder: Location

    def locate(self, name: str) -> Location:
        return self.folder / name

    def copies(self, name: str) -> Sequence[Location]:
        return self.locate(name).copies()
