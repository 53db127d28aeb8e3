"""A path on a storage. Errors that tend to pass are retried here, for every caller."""

import errno
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from shardckpt.errors import UsageError
from shardckpt.storage import linux
from shardckpt.storage.buckets import BucketStorage
from shardckpt.storage.cancellation import pause
from shardckpt.storage.interface import Entry, Exhausted, File, Passing, Space, Storage
from shardckpt.storage.local import LocalStorage
from shardckpt.storage.node_local import Holders, NodeLocal, SpreadStorage
from shardckpt.storage.urls import UrlWithOptions, remote_storage
from shardckpt.text import log, printable

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None
T = TypeVar("T")

BACKOFF_SECONDS: tuple[float, ...] = (0.05, 0.2, 0.5, 1, 2, 4, 8, 15)
_PASSING = frozenset(
    (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.EINTR)
    + (errno.ECONNRESET, errno.ECONNREFUSED, errno.ECONNABORTED, errno.ENOTCONN)
)
_LOCAL: Storage = LocalStorage()


def locate(path: "PathLike | Location | NodeLocal") -> "Location":
    if isinstance(path, Location):
        return path
    if isinstance(path, NodeLocal):
        raise UsageError("A NodeLocal cannot go here. Give it to copy() on all ranks, and then use that copy.")
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)) or "\0" in text:
        given = "a malformed URL" if "://" in repr(path) else f"{path!r:.80}"
        raise UsageError(f"Expected a path or URL, and got {given}.")
    if "://" in text.removeprefix("file://"):
        return Location(*remote_storage(text, path.options if isinstance(path, UrlWithOptions) else {}))
    try:
        # Absolute, so that a background save is not moved by a later chdir.
        return Location(_LOCAL, os.path.abspath(_local_path(text)))
    except OSError:
        raise UsageError(f"{text} is relative to the working folder, which no longer exists.") from None


def locate_physically(path: "PathLike | Location | NodeLocal") -> "Location | None":
    """Where the system would go for a path with `..`, which `locate` resolves without looking at links."""
    if isinstance(path, Location | NodeLocal) or locate(path).is_remote or ".." not in Path(os.fsdecode(path)).parts:
        return None
    return Location(_LOCAL, os.path.realpath(_local_path(os.fsdecode(path))))


def is_passing(error: OSError) -> bool:
    return isinstance(error, Passing) or (error.errno in _PASSING and not isinstance(error, Exhausted))


def _local_path(text: str) -> str:
    return os.path.expanduser(text.removeprefix("file://"))


@dataclass(frozen=True)
class Location:
    storage: Storage
    path: str

    def __truediv__(self, name: str) -> "Location":
        return Location(self.storage, posixpath.join(self.path, name))

    def __str__(self) -> str:
        return printable(self.path)

    @property
    def is_remote(self) -> bool:
        return "://" in self.path

    @property
    def is_mounted(self) -> bool:
        """Where files have modes, and a listing has no sizes."""
        return isinstance(self.storage, LocalStorage)

    @property
    def is_in_a_bucket(self) -> bool:
        """Where a file appears whole or not at all, and a listing costs a request."""
        return isinstance(self.storage, BucketStorage)

    @property
    def is_spread(self) -> bool:
        """Whether it lies on each machine's own disk."""
        return isinstance(self.storage, SpreadStorage)

    @property
    def is_worth_sharing(self) -> bool:
        """Whether ranks that need the same bytes from here should read them once, and pass them on."""
        return self.storage.is_worth_sharing if isinstance(self.storage, SpreadStorage) else not self.is_on_a_local_disk

    def copies(self) -> Sequence["Location"]:
        """The places to read this file from, the best first."""
        found = self.storage.copies_of(self.path) if isinstance(self.storage, SpreadStorage) else []
        return [Location(*each) for each in found] or [self]

    def holders(self) -> Holders:
        return self.storage.holders_in(self.path) if isinstance(self.storage, SpreadStorage) else {}

    def learn_holders(self, holders: Holders) -> None:
        if isinstance(self.storage, SpreadStorage):
            self.storage.learn(self.path, holders)

    @property
    def is_on_a_local_disk(self) -> bool:
        """Where no other machine can delete a file that this one has open."""
        return not self.is_remote and os.path.isabs(self.path) and linux.is_on_a_local_disk(self.path)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> "Location":
        return Location(self.storage, os.path.dirname(self.path))

    @property
    def public(self) -> Path | str:
        """What results show: a Path, or a URL."""
        return self.path if self.is_remote else Path(self.path)

    def list(self) -> dict[str, Entry]:
        """The folder's entries; none where it does not exist."""
        try:
            return self._retrying(lambda: self.storage.list(self.path))
        except FileNotFoundError:
            return {}

    def list_several(self, folders: Iterable[str]) -> dict[str, dict[str, Entry]]:
        """The entries of as many of these folders in it as can be had in fewer requests than one each."""
        if not isinstance(self.storage, BucketStorage):
            return {}
        left = set(folders)
        found: dict[str, dict[str, Entry]] = {}
        while len(left) > 1:
            page = self._retrying(partial(self.storage.list_several, self.path, left))
            if not page:
                break
            found |= page
            left -= page.keys()
        return found

    def names(self) -> set[str]:
        try:
            return set(self._retrying(lambda: self.storage.names(self.path)))
        except FileNotFoundError:
            return set()

    @property
    def is_link(self) -> bool:
        return self.storage.is_link(self.path)

    @property
    def physical(self) -> "Location":
        """The same place, with every link on the way followed."""
        return Location(_LOCAL, os.path.realpath(self.path)) if self.storage is _LOCAL or self.is_spread else self

    def stat(self) -> Entry | None:
        try:
            return self._retrying(lambda: self.storage.stat(self.path))
        except FileNotFoundError:
            return None

    def stat_afresh(self) -> Entry | None:
        """Like `stat`, past what an NFS client remembers for up to a minute.

        Opening a folder makes the client forget which names were missing in it, and opening a file forgets its size.
        """
        if not (self.is_remote or self.is_spread) and self.parent != self:
            with suppress(OSError):
                if self.parent.stat() or self.parent.stat_afresh():
                    self.storage.names(self.parent.path)
                    with self.storage.open(self.path):
                        pass
        return self.stat()

    def reading(self, use: Callable[[File], T]) -> T:
        """Calls `use` with the open file; after a passing error, again with the file opened anew."""

        def attempt() -> T:
            with self.storage.open(self.path) as file:
                return use(file)

        return self._retrying(attempt)

    def read(self, length: int, position: int = 0) -> bytes:
        view = memoryview(bytearray(length))
        return bytes(view[: self.reading(lambda file: file.read_into(view, position))])

    def make_folder(self) -> None:
        self._retrying(lambda: self.storage.make_folder(self.path))

    def make_folders(self) -> None:
        """Creates this folder and any missing parents, durably."""
        self._make_with_parents()
        # Also those that existed: whoever made them may have died before syncing.
        folder = self
        while folder.parent != folder:
            folder = folder.parent
            try:
                folder.sync()
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                    raise

    def _make_with_parents(self) -> None:
        try:
            self.make_folder()
        except FileNotFoundError:
            if self.parent == self:
                raise
            self.parent._make_with_parents()
            with suppress(FileExistsError):
                self.make_folder()
        except OSError:
            if not (self.stat() or self.stat_afresh()):
                raise

    def write(self, data: bytes | memoryview) -> None:
        """Creates the file. After a failed write or fsync nothing of it can be trusted, so a retry starts over."""
        attempts = 0

        def attempt() -> None:
            nonlocal attempts
            attempts += 1
            if attempts > 1 and not self.is_in_a_bucket:  # where a file is whole, and may be another job's
                with suppress(FileNotFoundError):
                    self.storage.remove(self.path)
            self.storage.write(self.path, data)

        self._retrying(attempt)

    def touch(self) -> None:
        """Makes sure that an empty file has this name. Unlike `write`, it never takes the name away for a retry."""
        with suppress(FileExistsError):
            self._retrying(lambda: self.storage.write(self.path, b""))

    def link_from(self, source: "Location") -> bool:
        """Returns whether the storage could do it."""
        if source.storage is not self.storage:
            return False
        try:
            self.storage.link(source.path, self.path)
        except OSError:
            return False
        return True

    def sync(self) -> None:
        self._retrying(lambda: self.storage.sync(self.path))

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self._retrying(lambda: self.storage.remove(self.path))

    def remove_folder_if_empty(self) -> None:
        try:
            self._retrying(lambda: self.storage.remove_folder(self.path))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                raise

    def space(self) -> Space | None:
        """The room on this folder's filesystem, where that can be known."""
        try:
            return self.storage.space(self.path)
        except FileNotFoundError:
            return None if self.parent == self else self.parent.space()
        except OSError:
            return None

    def _retrying(self, operation: Callable[[], T]) -> T:
        delays = iter(BACKOFF_SECONDS)
        while True:
            try:
                return operation()
            except OSError as error:
                error.filename = error.filename or self.path
                delay = next(delays, None)
                if delay is None or not is_passing(error):
                    raise
                log.warning("%s: %s; trying again in %g s.", self, error.strerror, delay)
            pause(delay)
