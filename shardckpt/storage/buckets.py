"""S3, GCS and Azure as a storage: folders are prefixes, and an object appears whole or not at all."""

import errno
import os
import posixpath
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TypeVar

from shardckpt.format import names
from shardckpt.storage.clouds import FOLDER, Client, Forbidden, Key, Page, Query
from shardckpt.storage.interface import Entry, Passing
from shardckpt.storage.remote import RemoteStorage, Upload

PAGE_KEYS = 1000
_COMPARED_BYTES = 8 << 20
T = TypeVar("T")


class BucketStorage(RemoteStorage):
    def __init__(self, connect: Callable[[], Client], translate: Callable[[Exception], OSError | None]) -> None:
        self._connect, self._translate = connect, translate
        self._client: Client | None = None
        self._lock = threading.Lock()
        self._reached: set[str] = set()  # the buckets that have accepted this process's credentials

    @contextmanager
    def translated(self, path: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (translation := self._translate(error)) is None:
                raise
            translation.filename = path
            raise translation from None

    def _connected(self, refused: Client | None = None) -> Client:
        """Of the threads that are refused together, only the first connects anew."""
        with self._lock:
            if self._client is None or self._client is refused:
                self._client = self._connect()
            return self._client

    def _call(self, path: str, request: Callable[[Client, Key], T], may_be_forbidden: bool = False) -> T:
        """Libraries read a file of credentials once, so a refusal is tried again on a new connection."""
        key, client = _key(path), None
        try:
            with self.translated(path):
                client = self._connected()
                result = request(client, key)
        except PermissionError as error:
            if may_be_forbidden and isinstance(error, Forbidden):
                raise
            result = self._call_anew(path, request, client)
        self._reached.add(key.bucket)
        return result

    def _call_anew(self, path: str, request: Callable[[Client, Key], T], refused: Client | None) -> T:
        try:
            with self.translated(path):
                return request(self._connected(refused), _key(path))
        except PermissionError as error:
            if isinstance(error, Forbidden) or _key(path).bucket not in self._reached:
                raise
            # They worked before, so their successors may be about to be written.
            raise Passing(error.errno, error.strerror, path) from None

    def _page(self, prefix: str, limit: int, is_flat: bool = False, after: str = "", token: str | None = None) -> Page:
        return self._call(prefix, lambda client, key: client.page(Query(key, limit, is_flat, after, token)))

    def list(self, folder: str) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        token = None
        while True:
            files, folders, token = self._page(folder + "/", PAGE_KEYS, token=token)
            for key, file in files.items():
                entries.setdefault(posixpath.basename(key), file)  # a folder of that name comes before a file
            entries.update((prefix.split("/")[-2], FOLDER) for prefix in folders)
            if not token:
                break
        entries.pop("", None)
        if not entries and (entry := self._head(folder)) and not entry.is_folder:
            raise OSError(errno.ENOTDIR if entry.size else errno.ENOENT, "It is no folder", folder)
        return entries

    def list_several(self, parent: str, wanted: Collection[str]) -> dict[str, dict[str, Entry]]:
        """The entries of those folders of `parent` that fit on one page, from the first that is wanted onwards."""
        prefix = f"{parent}/{os.path.commonprefix(list(wanted))}"
        first = _key(f"{parent}/{min(wanted)}").name
        just_before = f"{first[:-1]}{chr(ord(first[-1]) - 1)}~"  # given a folder's own name, some servers skip it
        try:
            files, _, token = self._page(prefix, PAGE_KEYS, is_flat=True, after=just_before)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS):
                raise
            return {}  # S3's directory buckets list only whole folders, and from their beginning
        found: dict[str, dict[str, Entry]] = {}
        for key, entry in files.items():
            folder, _, inner = key.removeprefix(_key(parent + "/").name).partition("/")
            name, slash, _ = inner.partition("/")
            if name:
                found.setdefault(folder, {})[name] = FOLDER if slash else entry
        if token and found:
            found.popitem()  # it may go on in the next page
        return {folder: entries for folder, entries in found.items() if folder in wanted}

    def _head(self, path: str) -> Entry | None:
        with suppress(FileNotFoundError):
            return self._call(path, lambda client, key: client.head(key)) if _key(path).name else None
        return None

    def stat(self, path: str) -> Entry:
        entry, name = self._head(path), posixpath.basename(path)
        # Some servers answer for a folder as for an empty file. No folder is named like a shard or an owner.
        if not (entry and entry.size or names.is_content(name) or names.parse_owner(name)):
            files, folders, _ = self._page(path + "/", limit=1)
            if files or folders:
                return FOLDER
        if entry is None:
            raise FileNotFoundError(errno.ENOENT, "No such key", path)
        return entry

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        try:
            return self._call(path, lambda client, key: client.get(key, start, stop))
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return b""

    def make_folder(self, folder: str) -> None:
        pass

    def write(self, path: str, data: bytes | memoryview) -> None:
        """An object with the very same bytes counts as written: after a lost reply, aiohttp sends a PUT again."""
        try:
            self._call(path, lambda client, key: client.create(key, data))
        except FileExistsError:
            for start in range(0, len(data) + 1, _COMPARED_BYTES):
                stop = start + _COMPARED_BYTES
                if self.fetch(path, start, stop) != bytes(data[start:stop]):
                    raise

    def upload(self, path: str) -> AbstractContextManager[Upload]:
        return nullcontext(self._call(path, lambda client, key: client.upload(key)))

    def link(self, source: str, path: str) -> None:
        self._call(path, lambda client, key: client.copy(_key(source), key))

    def remove(self, path: str) -> None:
        self._call(path, lambda client, key: client.delete(key), may_be_forbidden=True)

    def remove_folder(self, folder: str) -> None:
        if self.list(folder):
            raise OSError(errno.ENOTEMPTY, "The folder is not empty", folder)
        self._call(folder, lambda client, key: client.delete_folder(key), may_be_forbidden=True)


def _key(url: str) -> Key:
    """Azure's long form names the account after the container, and the connection is already to that."""
    authority, _, name = url.partition("://")[2].partition("/")
    return Key(authority.partition("@")[0], name)
