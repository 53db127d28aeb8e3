"""Mounted filesystems. Large transfers use O_DIRECT, and run buffered where it is refused."""

import errno
import io
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from shardckpt.format.shard import ALIGNMENT
from shardckpt.storage import linux
from shardckpt.storage.interface import Entry, Space

_DIRECT_FROM_BYTES = 256 << 10
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
# Opening a FIFO that has a shard's name must not hang.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def _seek_and_read(descriptor: int, views: tuple[memoryview], position: int) -> int:
    with io.FileIO(descriptor, closefd=False) as file:
        file.seek(position)
        return file.readinto(views[0])


_read_at = getattr(os, "preadv", _seek_and_read)  # which Windows lacks


def _open_to_read(path: str) -> int:
    try:
        return os.open(path, _OPEN_FLAGS)
    except FileNotFoundError:
        # A client that contradicts itself proves no damage, and must not cause a fall back to an older checkpoint.
        if os.path.exists(path):
            raise OSError(errno.ESTALE, "The mount shows this file but cannot open it", path) from None
        raise


class LocalFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._direct = False

    def read_into(self, view: memoryview, position: int) -> int:
        done, rest = 0, view
        while rest:
            try:
                count = _read_at(self._descriptor, (rest,), position + done)
            except OSError as error:
                # Also what the read after an unaligned end of file gives.
                if not self._direct or error.errno != errno.EINVAL:
                    raise
                self._direct = linux.set_direct(self._descriptor, False)
                continue
            done += count
            if not count or done == len(view):
                break
            rest = view[done:]
        return done

    def is_cached(self, position: int, length: int) -> bool:
        return linux.is_cached(self._descriptor, position, length)

    def bypass_cache(self) -> None:
        self._direct = linux.set_direct(self._descriptor, True)
        if not self._direct:
            linux.drop_cached(self._descriptor)


class LocalStorage:
    def list(self, folder: str) -> dict[str, Entry]:
        entries = {}
        for name in os.listdir(folder):
            with suppress(FileNotFoundError):
                entries[name] = self.stat(os.path.join(folder, name))
        return entries

    def names(self, folder: str) -> Collection[str]:
        return os.listdir(folder)

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def stat(self, path: str) -> Entry:
        status = os.stat(path)
        return Entry(stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime, status.st_mtime_ns)

    @contextmanager
    def open(self, path: str) -> Iterator[LocalFile]:
        descriptor = _open_to_read(path)
        try:
            yield LocalFile(descriptor)
        finally:
            os.close(descriptor)

    def make_folder(self, folder: str) -> None:
        os.mkdir(folder)

    def write(self, path: str, data: bytes | memoryview) -> None:
        view = memoryview(data)
        with io.FileIO(path, "x") as file:
            done = 0
            if len(view) >= _DIRECT_FROM_BYTES and linux.is_aligned(view) and linux.set_direct(file.fileno(), True):
                try:
                    done = file.write(view[: len(view) // ALIGNMENT * ALIGNMENT])
                except OSError as error:
                    if error.errno != errno.EINVAL:
                        raise
                # The unaligned tail goes through the cache, so that no padding has to be truncated away.
                linux.set_direct(file.fileno(), False)
            write_all(file, view[done:])
            if view:
                linux.flush_to_device(file.fileno())

    @contextmanager
    def stream(self, path: str) -> Iterator[Callable[[bytes | memoryview], None]]:
        with io.FileIO(path, "x") as file:

            def append(data: bytes | memoryview) -> None:
                write_all(file, memoryview(data))
                if len(data) >= _DIRECT_FROM_BYTES:
                    linux.drop_cached(file.fileno())  # starts the write-back, so that the last fsync has little to do

            yield append
            linux.flush_to_device(file.fileno())

    def rename(self, source: str, path: str) -> None:
        os.replace(source, path)

    def link(self, source: str, path: str) -> None:
        os.link(source, path)

    def sync(self, path: str) -> None:
        is_folder = os.path.isdir(path)
        if is_folder and os.name == "nt":  # Windows cannot open a folder
            return
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            linux.flush_to_device(descriptor)
        except OSError as error:
            # Some network and FUSE mounts have no folder sync, and commit names at once.
            if not is_folder or error.errno not in _CANNOT_SYNC:
                raise
        finally:
            os.close(descriptor)

    def remove(self, path: str) -> None:
        os.unlink(path)

    def remove_folder(self, folder: str) -> None:
        os.rmdir(folder)

    def space(self, folder: str) -> Space | None:
        usage = shutil.disk_usage(folder)
        # A mount that keeps no accounts reports zeros.
        return Space(usage.free, linux.describe_filesystem(folder)) if usage.total else None


def write_all(file: io.FileIO, view: memoryview) -> None:
    while view:
        count = file.write(view)
        if not count:
            raise OSError(errno.EIO, "A write made no progress", file.name)
        view = view[count:]
