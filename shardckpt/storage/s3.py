"""S3 through s3fs: conditional puts straight from the ring, server-side copies and paged listings."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import aiohttp
import s3fs
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError
from fsspec.asyn import sync

from shardckpt.storage.fsspec_store import FsspecStorage, RemoteFile
from shardckpt.storage.interface import Entry

PAGE_KEYS = 1000
_BY_CODE = {"NoSuchBucket": errno.ENXIO, "RequestTimeout": errno.ETIMEDOUT, "QuotaExceeded": errno.EDQUOT}
_BY_STATUS = {
    400: errno.EINVAL,
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    412: errno.EEXIST,
    416: errno.ERANGE,
    501: errno.ENOSYS,
    507: errno.ENOSPC,
}
_FOLDER = Entry(True, 0, 0.0, None)


class _Body(io.RawIOBase):
    """Lets the client read a slot piece by piece, where it would want a copy of all of it as bytes."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._view, self._at = memoryview(data), 0

    def read(self, size: int | None = -1) -> bytes:
        data = self._view[self._at :][: None if size is None or size < 0 else size].tobytes()
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, len(self._view))[whence]
        return self._at

    def readable(self) -> bool:
        return True

    seekable = readable


class S3Storage(FsspecStorage):
    def __init__(self) -> None:
        # Retries are left to the caller. The client's own would meet the object that a lost reply had created.
        settings = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32, "read_timeout": 120}
        super().__init__(s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True, config_kwargs=settings))
        self._conditional = True

    @contextmanager
    def translated(self, path: str) -> Iterator[None]:
        """Only an error's code or class is shown, since its text may quote a request."""
        try:
            yield
        except (OSError, ClientError, BotoCoreError, aiohttp.ClientError, TimeoutError) as error:
            cause = error.__cause__ if isinstance(error.__cause__, ClientError) else error
            if isinstance(cause, ClientError):
                code = cause.response.get("Error", {}).get("Code", "")
                status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
                raise OSError(
                    _BY_CODE.get(code) or _BY_STATUS.get(status, errno.EBUSY), f"S3 said {code}", path
                ) from None
            kinds = {NoCredentialsError: errno.EACCES, ParamValidationError: errno.EINVAL}
            number = next((number for kind, number in kinds.items() if isinstance(error, kind)), errno.ECONNRESET)
            raise OSError(number, type(error).__name__, path) from None

    def _call(self, method: str, path: str, key_field: str = "Key", **fields: Any) -> Any:
        bucket, _, key = path.partition("://")[2].partition("/")

        async def call() -> Any:
            client = await self.fs.set_session()
            reply = await getattr(client, method)(Bucket=bucket, **{key_field: key}, **fields)
            if method != "get_object":
                return reply
            async with reply["Body"]:
                return await reply["Body"].read()

        with self.translated(path):
            return sync(self.fs.loop, call)

    def list(self, folder: str) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        page: dict[str, str] = {}
        while True:
            reply = self._call("list_objects_v2", folder + "/", "Prefix", Delimiter="/", MaxKeys=PAGE_KEYS, **page)
            entries.update((item["Prefix"].split("/")[-2], _FOLDER) for item in reply.get("CommonPrefixes", ()))
            entries.update((item["Key"].split("/")[-1], _object(item, "Size")) for item in reply.get("Contents", ()))
            if not reply.get("IsTruncated"):
                break
            page = {"ContinuationToken": reply["NextContinuationToken"]}
        entries.pop("", None)
        if not entries and (entry := self._head(folder)):
            raise OSError(errno.ENOTDIR if entry.size else errno.ENOENT, "It is no folder", folder)
        return entries

    def _head(self, path: str) -> Entry | None:
        try:
            return _object(self._call("head_object", path), "ContentLength") if path.count("/") > 2 else None
        except FileNotFoundError:
            return None

    def stat(self, path: str) -> Entry:
        # Some servers answer for a folder as for an empty file.
        if (entry := self._head(path)) and entry.size:
            return entry
        reply = self._call("list_objects_v2", path + "/", "Prefix", Delimiter="/", MaxKeys=1)
        if reply.get("Contents") or reply.get("CommonPrefixes"):
            return _FOLDER
        if entry is None:
            raise FileNotFoundError(errno.ENOENT, "No such key", path)
        return entry

    def open(self, path: str) -> Any:
        def fetch(start: int, stop: int) -> bytes:
            try:
                return self._call("get_object", path, Range=f"bytes={start}-{stop - 1}")
            except OSError as error:
                if error.errno != errno.ERANGE:
                    raise
                return b""

        return nullcontext(RemoteFile(fetch))

    def make_folder(self, folder: str) -> None:
        pass

    def write(self, path: str, data: bytes | memoryview) -> None:
        if self._conditional:
            try:
                self._call("put_object", path, Body=_Body(data), ContentLength=len(data), IfNoneMatch="*")
                return
            except OSError as error:
                if error.errno != errno.ENOSYS:
                    raise
                self._conditional = False
        if self._head(path):
            raise FileExistsError(errno.EEXIST, "The key exists", path)
        self._call("put_object", path, Body=_Body(data), ContentLength=len(data))

    def link(self, source: str, path: str) -> None:
        self._call("copy_object", path, CopySource=source.partition("://")[2])

    def remove(self, path: str) -> None:
        self._call("delete_object", path)

    def remove_folder(self, folder: str) -> None:
        """Only servers that keep real folders have anything to remove."""
        if self.list(folder):
            raise OSError(errno.ENOTEMPTY, "The folder is not empty", folder)
        self.remove(folder + "/")


def _object(item: dict[str, Any], size_field: str) -> Entry:
    modified = float(int(item["LastModified"].timestamp()))
    return Entry(False, item[size_field], modified, (item.get("ETag"), modified))
