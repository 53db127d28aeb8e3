"""Turns an OSError into a StorageError that says what happened and what to do."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from shardckpt.errors import NoSpaceError, StorageError

OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT)
_NO_PERMISSION = ("permission was denied", "Check the folder's owner and mode, or the credentials.")
_CAUSES: dict[int | None, tuple[str, str]] = {
    errno.ENOSPC: ("the disk is full", "Free some space, lower keep=, or pass wait_for_space= or fallback=."),
    errno.EDQUOT: (
        "the disk quota is used up",
        "A quota applies even when the disk shows free space: delete files, have it raised, or pass fallback=.",
    ),
    errno.EFBIG: ("a file is larger than allowed", "Raise `ulimit -f`, or use a filesystem that takes 68 MiB files."),
    errno.EROFS: (
        "the filesystem is read-only",
        "Remount it for writing (disk errors also turn one read-only: see dmesg), or use another folder.",
    ),
    errno.ENOMEM: ("there is too little memory", "Free some, or raise the limit. A save needs 68 MiB a thread."),
    errno.EACCES: _NO_PERMISSION,
    errno.EPERM: _NO_PERMISSION,
    errno.ENOTDIR: ("a part of the path is a file, not a folder", "Check the path."),
    errno.ENXIO: ("the bucket or device does not exist", "Check its name, or create it."),
}


def storage_error(doing: str, number: int | None, detail: str, facts: str = "") -> StorageError:
    cause, advice = _CAUSES.get(number, ("the storage failed", "Check the disk or the network, then repeat the call."))
    code = f"{errno.errorcode[number]}: " if number and number in errno.errorcode else ""
    kind = NoSpaceError if number in OUT_OF_SPACE else StorageError
    error = kind(" ".join(filter(None, (f"Cannot {doing}: {cause} ({code}{detail}).", facts, advice))))
    error.errno = number
    return error


def detail_of(error: OSError) -> str:
    return f"{error.strerror or error}" + (f", {error.filename}" if error.filename else "")


@contextmanager
def explaining(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise storage_error(doing, error.errno, detail_of(error)) from error
