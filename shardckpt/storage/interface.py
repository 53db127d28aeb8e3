"""What a storage must provide. Failures are OSError with a POSIX errno."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol


class Passing(OSError):
    """A failure that is worth another try, though its errno alone would not say so."""


class Exhausted(OSError):
    """A failure that is not, since another machine has tried again already."""


class Entry(NamedTuple):
    is_folder: bool
    size: int
    modified: float
    version: object  # changes when the file is written again


class Space(NamedTuple):
    free: int
    filesystem: str


class File(Protocol):
    def read_into(self, view: memoryview, position: int) -> int:
        """Fills `view`, and returns less than its length only at the end of the file."""

    def is_cached(self, position: int, length: int) -> bool:
        """Whether this range is in memory, so that small reads at any alignment are cheap."""

    def bypass_cache(self) -> None:
        """From now on, reads come from the device. Their memory, position and length are multiples of 4 KiB."""


class Storage(Protocol):
    def list(self, folder: str) -> dict[str, Entry]: ...

    def names(self, folder: str) -> Collection[str]:
        """The names alone, where that is cheaper than `list`. A link that leads nowhere is among them."""

    def is_link(self, path: str) -> bool: ...

    def stat(self, path: str) -> Entry: ...

    def open(self, path: str) -> AbstractContextManager[File]: ...

    def make_folder(self, folder: str) -> None:
        """Raises FileExistsError where it exists, if the storage has folders at all."""

    def write(self, path: str, data: bytes | memoryview) -> None:
        """Creates a file, or raises FileExistsError. The data is durable on return; the name needs `sync`."""

    def stream(self, path: str) -> AbstractContextManager[Callable[[bytes | memoryview], None]]:
        """Like `write`, for a file that does not fit in memory."""

    def rename(self, source: str, path: str) -> None:
        """Replaces `path` in one step. Checkpoints never need it."""

    def link(self, source: str, path: str) -> None:
        """Gives `path` the content of `source` without moving the bytes through this process."""

    def sync(self, path: str) -> None:
        """Makes a file's data or a folder's names durable."""

    def remove(self, path: str) -> None: ...

    def remove_folder(self, folder: str) -> None:
        """Removes a folder only if it is empty."""

    def space(self, folder: str) -> Space | None: ...
