"""Stores that fsspec reaches by URL. They have no folders, and a file that is written is durable."""

import errno
import os
import posixpath
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from shardckpt.storage.interface import Entry

_NUMBERS = {FileNotFoundError: errno.ENOENT, FileExistsError: errno.EEXIST, PermissionError: errno.EACCES}


class RemoteFile:
    def __init__(self, fetch: Callable[[int, int], bytes]) -> None:
        self._fetch = fetch

    def read_into(self, view: memoryview, position: int) -> int:
        data = self._fetch(position, position + len(view)) if view else b""
        view[: len(data)] = data
        return len(data)

    def is_cached(self, position: int, length: int) -> bool:
        return False

    def bypass_cache(self) -> None:
        pass


class FsspecStorage:
    def __init__(self, filesystem: Any) -> None:
        self.fs = filesystem

    @contextmanager
    def translated(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            number = error.errno or _NUMBERS.get(type(error), errno.EIO)
            raise OSError(number, os.strerror(number), path) from error

    def list(self, folder: str) -> dict[str, Entry]:
        with self.translated(folder):
            infos = self.fs.ls(folder, detail=True)
            if len(infos) == 1 and not self.stat(folder).is_folder:
                raise OSError(errno.ENOTDIR, "")
        return {posixpath.basename(info["name"].rstrip("/")): self._entry(info) for info in infos}

    def names(self, folder: str) -> Collection[str]:
        return self.list(folder).keys()

    def is_link(self, path: str) -> bool:
        return False

    def stat(self, path: str) -> Entry:
        with self.translated(path):
            return self._entry(self.fs.info(path))

    def _entry(self, info: dict[str, Any]) -> Entry:
        stamp = next((info[key] for key in ("mtime", "last_modified", "created") if info.get(key)), 0.0)
        modified = stamp.timestamp() if hasattr(stamp, "timestamp") else stamp if isinstance(stamp, float) else 0.0
        return Entry(info["type"] == "directory", info["size"] or 0, modified, modified)

    def open(self, path: str) -> Any:
        def fetch(start: int, stop: int) -> bytes:
            with self.translated(path):
                return self.fs.cat_file(path, start=start, end=stop)

        return nullcontext(RemoteFile(fetch))

    def make_folder(self, folder: str) -> None:
        with self.translated(folder):
            self.fs.makedirs(folder, exist_ok=True)

    def write(self, path: str, data: bytes | memoryview) -> None:
        with self.translated(path):
            self.fs.pipe_file(path, bytes(data), mode="create")

    @contextmanager
    def stream(self, path: str) -> Iterator[Callable[[bytes | memoryview], None]]:
        with self.translated(path):
            file = self.fs.open(path, "wb", autocommit=False)
        try:
            yield self._translating(file.write, path)
            self._translating(file.close, path)()
            self._translating(file.commit, path)()
        except BaseException:
            with suppress(Exception):
                file.discard()
            raise

    def _translating(self, call: Callable[..., object], path: str) -> Callable[..., None]:
        def translated(*arguments: object) -> None:
            with self.translated(path):
                call(*arguments)

        return translated

    def rename(self, source: str, path: str) -> None:
        raise OSError(errno.ENOTSUP, "An object store cannot rename", source)

    def link(self, source: str, path: str) -> None:
        with self.translated(path):
            self.fs.cp_file(source, path)

    def sync(self, path: str) -> None:
        pass

    def remove(self, path: str) -> None:
        with self.translated(path):
            self.fs.rm_file(path)

    def remove_folder(self, folder: str) -> None:
        with self.translated(folder):
            if self.list(folder):
                raise OSError(errno.ENOTEMPTY, "")
            self.fs.rmdir(folder)

    def space(self, folder: str) -> None:
        return None
