"""A folder that each machine of a job has for itself, as callers name it and as the layers above see it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral

from shardckpt.errors import UsageError
from shardckpt.storage.interface import Storage

Holders = Mapping[str, tuple[int, Sequence[int]]]  # each file's size, and the machines that have it


@dataclass(frozen=True)
class NodeLocal:
    """A run on each machine's own disk or RAM. Every shard is kept on `copies` machines."""

    path: str | os.PathLike[str]
    _: KW_ONLY
    copies: int = 2

    def __post_init__(self) -> None:
        if isinstance(self.path, str) and "://" in self.path:
            raise UsageError("NodeLocal takes a folder on the machine itself, and no URL.")
        if not isinstance(self.copies, Integral) or isinstance(self.copies, bool) or self.copies < 1:
            raise UsageError(f"copies is a whole number of 1 or more, not {self.copies!r:.80}.")


class SpreadStorage(ABC):
    """The machines' folders as if they were poured together. These are the calls that no other storage needs."""

    @abstractmethod
    def copies_of(self, path: str) -> list[tuple[Storage, str]]:
        """Each machine's copy of a file, the nearest first."""

    @abstractmethod
    def holders_in(self, folder: str) -> Holders: ...

    @abstractmethod
    def learn(self, folder: str, holders: Holders) -> None:
        """Takes the first rank's listing, so that not every rank has to ask every machine."""

    @abstractmethod
    def remove_several(self, folder: str, files: Collection[str]) -> None: ...

    @property
    @abstractmethod
    def is_worth_sharing(self) -> bool:
        """Whether ranks that need the same bytes would otherwise fetch them into one machine several times."""
