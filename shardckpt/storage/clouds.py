"""What `buckets.py` needs of a cloud. S3, GCS and Azure each answer in a module of their own.

It has a `Connection`, which is a `Client`, and `translate`, which turns an error of its library into an OSError and any
other into None. That shows only an error's code or class, since its text may quote a request.
"""

import errno
from typing import NamedTuple, Protocol

from shardckpt.storage.interface import Entry
from shardckpt.storage.remote import Upload

FOLDER = Entry(True, 0, 0.0, None)
_BY_STATUS = {
    400: errno.EINVAL,
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    405: errno.EINVAL,
    411: errno.EINVAL,
    412: errno.EEXIST,
    413: errno.EFBIG,
    416: errno.ERANGE,
    501: errno.ENOSYS,
    507: errno.ENOSPC,
}


def errno_of(status: int | None) -> int:
    """Any other status, such as 408, 429 or 503, is worth another try."""
    return _BY_STATUS.get(status or 0, errno.EBUSY)


class Forbidden(PermissionError):
    """The credentials are known, and their policy does not allow the request."""


class Key(NamedTuple):
    bucket: str
    name: str


class Query(NamedTuple):
    """One page of the keys that begin with `prefix`."""

    prefix: Key
    limit: int
    is_flat: bool = False  # also the keys in folders below, in place of those folders
    after: str = ""  # a hint that earlier keys are not wanted
    token: str | None = None


class Page(NamedTuple):
    files: dict[str, Entry]  # by whole key, in the server's order
    folders: list[str]  # each with its last slash
    token: str | None  # for the next page


class Client(Protocol):
    """One connection, with the credentials that it found when it was made."""

    def page(self, query: Query) -> Page: ...

    def head(self, key: Key) -> Entry: ...

    def get(self, key: Key, start: int, stop: int) -> bytes: ...

    def create(self, key: Key, data: bytes | memoryview) -> None:
        """The object appears whole or not at all, and only if the key was free."""

    def copy(self, source: Key, key: Key) -> None: ...

    def delete(self, key: Key) -> None: ...

    def delete_folder(self, key: Key) -> None:
        """Removes what is left of an empty folder, on a server that keeps real ones."""

    def upload(self, key: Key) -> Upload: ...
