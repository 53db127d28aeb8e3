"""What the storages behind URLs have in common."""

import errno
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Protocol

from shardckpt.storage.interface import Entry


class Upload(Protocol):
    """A file that shows only once it is committed. fsspec's files are such, with `autocommit=False`."""

    def write(self, data: bytes | memoryview) -> object: ...

    def close(self) -> None: ...

    def commit(self) -> None: ...

    def discard(self) -> None: ...


class RemoteStorage:
    """Paths are whole URLs. A file that is written is as durable as the server makes it."""

    def list(self, folder: str) -> dict[str, Entry]:
        raise NotImplementedError

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        """A range that is not empty, or as much of it as the file has."""
        raise NotImplementedError

    def translated(self, path: str) -> AbstractContextManager[None]:
        """Turns the library's errors into OSErrors that quote no secret."""
        raise NotImplementedError

    def upload(self, path: str) -> AbstractContextManager[Upload]:
        raise NotImplementedError

    def names(self, folder: str) -> Collection[str]:
        return self.list(folder).keys()

    def is_link(self, path: str) -> bool:
        return False

    def open(self, path: str) -> AbstractContextManager["RemoteFile"]:
        return nullcontext(RemoteFile(self, path))

    @contextmanager
    def stream(self, path: str) -> Iterator[Callable[[bytes | memoryview], None]]:
        def append(data: bytes | memoryview) -> None:
            with self.translated(path):
                file.write(data)

        with self.upload(path) as file:
            try:
                yield append
                with self.translated(path):
                    file.close()
                    file.commit()
            except BaseException:
                with suppress(Exception):
                    file.discard()
                raise

    def rename(self, source: str, path: str) -> None:
        raise OSError(errno.ENOTSUP, "Files behind a URL are not renamed", source)

    def sync(self, path: str) -> None:
        pass

    def space(self, folder: str) -> None:
        return None


class RemoteFile:
    def __init__(self, storage: RemoteStorage, path: str) -> None:
        self._storage, self._path = storage, path

    def read_into(self, view: memoryview, position: int) -> int:
        data = self._storage.fetch(self._path, position, position + len(view)) if view else b""
        view[: len(data)] = data
        return len(data)

    def is_cached(self, position: int, length: int) -> bool:
        return False

    def bypass_cache(self) -> None:
        pass
