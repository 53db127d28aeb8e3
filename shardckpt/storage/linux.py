"""Calls that not every system has. Elsewhere each one gives the answer that leads to the buffered path."""

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from shardckpt.format.shard import ALIGNMENT

IS_LINUX = sys.platform == "linux"
_LOCAL_FILESYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "ramfs", "overlay")

if sys.platform != "win32":
    import fcntl
    import resource

if IS_LINUX:
    _libc = ctypes.PyDLL(None)  # keeps the GIL: these calls take microseconds
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    _libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_ubyte))
    _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def is_aligned(view: memoryview) -> bool:
    return not view.readonly and address_of(view) % ALIGNMENT == 0


def set_direct(descriptor: int, on: bool) -> bool:
    """Switches O_DIRECT, and returns whether it is now on."""
    if not IS_LINUX:
        return False
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT if on else flags)
    except OSError:
        if not on:
            raise
        return False
    return on


def is_cached(descriptor: int, position: int, length: int) -> bool:
    """Asks about the last page of a range, which read-ahead reaches last. The mapping is never touched."""
    if not IS_LINUX:
        return True
    page = (position + length - 1) // mmap.PAGESIZE * mmap.PAGESIZE
    if os.geteuid() not in (0, os.fstat(descriptor).st_uid):  # of another user's file, mincore says "cached" always
        return _reads_without_waiting(descriptor, page)
    address = _libc.mmap(None, mmap.PAGESIZE, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, page)
    if address == -1:
        return False
    resident = ctypes.c_ubyte()
    _libc.mincore(address, mmap.PAGESIZE, resident)
    _libc.munmap(address, mmap.PAGESIZE)
    return bool(resident.value & 1)


def _reads_without_waiting(descriptor: int, position: int) -> bool:
    """A miss starts a read in the background, which is why this is not the usual way to ask."""
    with suppress(OSError, NotImplementedError):
        return os.preadv(descriptor, [bytearray(1)], position, os.RWF_NOWAIT) > 0
    return False


def drop_cached(descriptor: int) -> None:
    if IS_LINUX:
        with suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def reserve(descriptor: int, size: int) -> None:
    """So that writing through a mapping cannot run out of room, which would kill the process."""
    if IS_LINUX:
        os.posix_fallocate(descriptor, 0, size)
    else:
        os.ftruncate(descriptor, size)


def flush_to_device(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _mount_of(folder: str) -> tuple[str, str | None]:
    """Where its filesystem is mounted, and of which kind that is."""
    kinds = {}
    with suppress(OSError), open("/proc/self/mounts", errors="replace") as table:
        kinds = {fields[1]: fields[2] for fields in map(str.split, table)}
    path = Path(folder).resolve()
    # A btrfs subvolume passes for a mount point, so the table comes first.
    mount = next(str(at) for at in (path, *path.parents) if (str(at) in kinds if "/" in kinds else os.path.ismount(at)))
    return mount, kinds.get(mount)


def describe_filesystem(folder: str) -> str:
    return _described(folder, os.stat(folder).st_dev)


@lru_cache(maxsize=16)
def _described(folder: str, _device: int) -> str:
    mount, kind = _mount_of(folder)
    return f"{kind or 'the filesystem'} at {mount}"


def is_on_a_local_disk(path: str) -> bool:
    return _mount_of(path)[1] in _LOCAL_FILESYSTEMS


def spare_descriptors(wanted: int) -> int:
    """How many files a call may keep open. It raises the process's own limit for that, as far as it is allowed to."""
    if sys.platform == "win32":
        return 0
    limit, highest = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < limit < 2 * wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * wanted, highest), highest))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2


def pid_namespace() -> str:
    """Tells apart machines, boots and containers that share a host name."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read() + os.readlink("/proc/self/ns/pid")
    return ""
