"""Picks the storage for a URL, and connects to it once in each process."""

import os
from functools import cache
from urllib.parse import urlsplit

from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.storage.fsspec_store import FsspecStorage
from shardckpt.storage.interface import Storage


def remote_storage(url: str) -> Storage:
    if "@" in url.partition("://")[2].rpartition(":")[2] and url.count(":") > 1 or "?" in url:
        raise UsageError("A URL cannot carry credentials or options. Set them in the environment or a config file.")
    return _connect(urlsplit(url.partition("://")[0] + "://").scheme, os.getpid())


@cache
def _connect(scheme: str, pid: int) -> Storage:
    """One for each process, since a connection does not survive a fork."""
    try:
        if scheme in ("s3", "s3a"):
            from shardckpt.storage.s3 import S3Storage

            return S3Storage()
        import fsspec

        return FsspecStorage(fsspec.filesystem(scheme, use_listings_cache=False))
    except (ImportError, ValueError) as error:
        package = "s3fs" if scheme.startswith("s3") else "its fsspec package"
        raise UnsupportedError(f"Cannot open {scheme}:// URLs ({error}). Install {package}.") from error
