"""Any other filesystem that fsspec reaches by URL, such as SFTP or HDFS."""

import errno
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from shardckpt.storage.interface import Entry
from shardckpt.storage.remote import RemoteStorage, Upload

_NUMBERS = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
    NotADirectoryError: errno.ENOTDIR,
    NotImplementedError: errno.ENOTSUP,
}
_SOUND_REPLIES = (*_NUMBERS.values(), errno.ENOTEMPTY)  # they show that the connection works


class FsspecStorage(RemoteStorage):
    """Each call has a connection to itself, since those of SFTP and FTP cannot be shared by threads."""

    def __init__(self, filesystem: Any, options: dict[str, Any]) -> None:
        self._filesystem, self._options = filesystem, options
        self._idle: list[Any] = []

    @contextmanager
    def translated(self, path: str, otherwise: int = errno.EIO) -> Iterator[None]:
        """Only an error's number and class are shown, since its text may quote a password."""
        try:
            yield
        except Exception as error:
            known = next((number for kind, number in _NUMBERS.items() if isinstance(error, kind)), None)
            if known is None and isinstance(error, OSError):
                known = error.errno if error.errno in errno.errorcode else errno.EIO
            text = type(error).__name__ if known in (None, errno.EIO) else os.strerror(known)
            raise OSError(known or otherwise, text, path) from None

    @contextmanager
    def _connection(self, path: str) -> Iterator[Any]:
        try:
            fs = self._idle.pop()
        except IndexError:
            # A login that is refused must not be tried again and again.
            with self.translated(path, otherwise=errno.EACCES):
                fs = self._filesystem(skip_instance_cache=True, **self._options)
        fs.invalidate_cache()
        try:
            yield fs
        except OSError as error:
            if error.errno in _SOUND_REPLIES:
                self._idle.append(fs)
            else:
                self._idle.clear()  # they may all be broken, and would use up the retries
            raise
        self._idle.append(fs)

    @contextmanager
    def _at(self, url: str) -> Iterator[tuple[Any, str]]:
        with self._connection(url) as fs, self.translated(url):
            yield fs, self._path(url)

    def _path(self, url: str) -> str:
        return self._filesystem._strip_protocol(url) or "/"

    def list(self, folder: str) -> dict[str, Entry]:
        try:
            with self._at(folder) as (fs, path):
                infos = fs.ls(path, detail=True)
        except OSError:
            self._require_folder(folder)  # servers differ in how they refuse to list a file
            raise
        if len(infos) == 1:
            self._require_folder(folder)
        return {posixpath.basename(info["name"].rstrip("/")): _entry(info) for info in infos}

    def _require_folder(self, folder: str) -> None:
        if not self.stat(folder).is_folder:
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), folder)

    def stat(self, path: str) -> Entry:
        with self._at(path) as (fs, inner):
            return _entry(fs.info(inner))

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        with self._at(path) as (fs, inner):
            return fs.cat_file(inner, start=start, end=stop)

    def make_folder(self, folder: str) -> None:
        with self._at(folder) as (fs, path):
            fs.makedirs(path, exist_ok=True)

    def write(self, path: str, data: bytes | memoryview) -> None:
        with self._at(path) as (fs, inner):
            fs.pipe_file(inner, bytes(data), mode="create")

    @contextmanager
    def upload(self, path: str) -> Iterator[Upload]:
        self.make_folder(posixpath.dirname(path))
        with self._connection(path) as fs:
            with self.translated(path):
                inner = self._path(path)
                file = _Staged(fs, inner) if "mv" in vars(type(fs)) else fs.open(inner, "wb", autocommit=False)
            yield file

    def link(self, source: str, path: str) -> None:
        with self._at(path) as (fs, inner):
            fs.cp_file(self._path(source), inner)

    def remove(self, path: str) -> None:
        with self._at(path) as (fs, inner):
            fs.rm_file(inner)

    def remove_folder(self, folder: str) -> None:
        if self.list(folder):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), folder)
        with self._at(folder) as (fs, path):
            fs.rmdir(path)


class _Staged:
    """For a filesystem with a rename of its own. fsspec would stage in the server's /tmp, or not at all."""

    def __init__(self, fs: Any, path: str) -> None:
        self._fs, self._path = fs, path
        self._staging = posixpath.join(posixpath.dirname(path), f".shardckpt-{os.urandom(6).hex()}.tmp")
        self._file = fs.open(self._staging, "wb")

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(bytes(data))

    def close(self) -> None:
        self._file.close()

    def commit(self) -> None:
        self._fs.mv(self._staging, self._path)

    def discard(self) -> None:
        self.close()
        self._fs.rm_file(self._staging)


def _entry(info: dict[str, Any]) -> Entry:
    stamp = next((info[key] for key in ("mtime", "last_modified", "created") if info.get(key)), 0.0)
    if isinstance(stamp, datetime):
        stamp = stamp.timestamp()
    modified = float(stamp) if isinstance(stamp, int | float) else 0.0
    return Entry(info["type"] == "directory", info["size"] or 0, modified, modified)
