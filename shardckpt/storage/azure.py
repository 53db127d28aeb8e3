"""Azure Blob Storage, on the client that adlfs makes from its settings."""

import asyncio
import errno
import os
from typing import Any

import aiohttp
from adlfs import AzureBlobFileSystem
from azure.core import MatchConditions
from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError
from azure.storage.blob import BlobProperties
from fsspec.asyn import sync

from shardckpt.errors import UsageError
from shardckpt.storage.cancellation import pause
from shardckpt.storage.clouds import FOLDER, Forbidden, Key, Page, Query, errno_of
from shardckpt.storage.interface import Entry

BLOCK_BYTES = 8 << 20
_COPY_POLLS = 600
_ONCE = {"retry_total": 0}  # retries are left to the caller, who logs them and can call them off
_CHECKED = {"validate_content": True}  # sends an MD5, without which the service has nothing to compare
_BY_CODE = {
    "ContainerNotFound": errno.ENXIO,
    "BlobAlreadyExists": errno.EEXIST,
    "DirectoryIsNotEmpty": errno.ENOTEMPTY,
    "BlobImmutableDueToPolicy": errno.EACCES,
    **dict.fromkeys(("Md5Mismatch", "Crc64Mismatch", "InvalidBlockList"), errno.EIO),
}
_FORBIDDEN = ("AuthorizationPermissionMismatch", "BlobImmutableDueToPolicy")


def translate(error: Exception) -> OSError | None:
    if isinstance(error, HttpResponseError) and (error.status_code or 0) >= 300:
        given = getattr(error, "error_code", None)
        code = str(getattr(given, "value", given) or error.status_code)
        number = _BY_CODE.get(code) or errno_of(error.status_code)
        return (Forbidden if code in _FORBIDDEN else OSError)(number, f"Azure said {code}")
    if isinstance(error, ClientAuthenticationError):
        return OSError(errno.EACCES, type(error).__name__)
    if isinstance(error, OSError | AzureError | aiohttp.ClientError | asyncio.TimeoutError):
        return OSError(errno.ECONNRESET, type(error).__name__)
    return None


class Connection:
    def __init__(self, options: dict[str, Any], host: str = "") -> None:
        """`host` is the account, where the URL names one."""
        account_name, _, domain = host.partition(".")
        named = {"account_name": account_name} if account_name else {}
        if domain:
            named["account_host"] = host.replace(".dfs.", ".blob.")
        try:
            self._fs = AzureBlobFileSystem(**{**options, **named, "skip_instance_cache": True})
        except ValueError:
            raise UsageError(
                "Azure's settings are missing or malformed. Set AZURE_STORAGE_CONNECTION_STRING, or "
                "AZURE_STORAGE_ACCOUNT_NAME and your credentials."
            ) from None
        self._service = self._fs.service_client
        if self._fs.connection_string and account_name not in ("", self._service.account_name):
            raise UsageError(f"The URL names the account {account_name}, and Azure's connection string another.")

    def _blob(self, key: Key) -> Any:
        return self._service.get_blob_client(*key)

    def page(self, query: Query) -> Page:
        container = self._service.get_container_client(query.prefix.bucket)

        async def fetch() -> Page:
            walk = container.list_blobs if query.is_flat else container.walk_blobs
            pages = walk(name_starts_with=query.prefix.name, results_per_page=query.limit, **_ONCE).by_page(query.token)
            items = [item async for item in await anext(pages)]
            files = {item.name: _entry(item) for item in items if isinstance(item, BlobProperties)}
            folders = [item.name for item in items if not isinstance(item, BlobProperties)]
            return Page(files, folders, pages.continuation_token)

        return sync(self._fs.loop, fetch)

    def _properties(self, key: Key) -> BlobProperties:
        return sync(self._fs.loop, self._blob(key).get_blob_properties, **_ONCE)

    def head(self, key: Key) -> Entry:
        blob = self._properties(key)
        return FOLDER if (blob.metadata or {}).get("hdi_isfolder") == "true" else _entry(blob)

    def get(self, key: Key, start: int, stop: int) -> bytes:
        async def fetch() -> bytes:
            return await (await self._blob(key).download_blob(start, stop - start, **_ONCE)).readall()

        return sync(self._fs.loop, fetch)

    def create(self, key: Key, data: bytes | memoryview) -> None:
        if len(data) <= BLOCK_BYTES:
            sync(self._fs.loop, self._blob(key).upload_blob, bytes(data), overwrite=False, **_CHECKED, **_ONCE)
            return
        blocks = _Blocks(self._fs.loop, self._blob(key), _ONCE)
        blocks.write(data)
        blocks.close()
        blocks.commit(match_condition=MatchConditions.IfMissing)

    def copy(self, source: Key, key: Key) -> None:
        """The service may finish a copy after it has answered."""
        started = sync(self._fs.loop, self._blob(key).start_copy_from_url, self._blob(source).url, **_ONCE)
        status = started["copy_status"]
        for _ in range(_COPY_POLLS):
            if status != "pending":
                break
            pause(0.1)
            status = self._properties(key).copy.status
        if status != "success":
            self.delete(key)  # which also ends the copy
            raise AzureError("The copy did not finish")

    def delete(self, key: Key) -> None:
        sync(self._fs.loop, self._blob(key).delete_blob, **_ONCE)

    def delete_folder(self, key: Key) -> None:
        """An account with a hierarchical namespace has real folders, and blobfuse leaves a blob for each."""
        if self.head(key).is_folder:
            self.delete(key)

    def upload(self, key: Key) -> "_Blocks":
        """adlfs's own files commit when they are closed or collected, however little was written."""
        return _Blocks(self._fs.loop, self._blob(key), {})


class _Blocks:
    """A blob that is sent in blocks, so that little of it is copied at a time."""

    def __init__(self, loop: asyncio.AbstractEventLoop, blob: Any, options: dict[str, int]) -> None:
        self._loop, self._blob, self._options = loop, blob, options
        self._ids: list[str] = []
        self._rest = bytearray()

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            room = BLOCK_BYTES - len(self._rest)
            part, view = view[:room], view[room:]
            if len(part) == BLOCK_BYTES:
                self._stage(bytes(part))
            else:
                self._rest += part
                if len(self._rest) == BLOCK_BYTES:
                    self.close()

    def _stage(self, block: bytes) -> None:
        self._ids.append(os.urandom(16).hex())
        sync(self._loop, self._blob.stage_block, self._ids[-1], block, **_CHECKED, **self._options)

    def close(self) -> None:
        if self._rest:
            self._stage(bytes(self._rest))
            self._rest.clear()

    def commit(self, **conditions: object) -> None:
        sync(self._loop, self._blob.commit_block_list, self._ids, **conditions, **self._options)

    def discard(self) -> None:
        """The service drops blocks that are never committed."""


def _entry(blob: BlobProperties) -> Entry:
    return Entry(False, blob.size, blob.last_modified.timestamp(), blob.etag.strip('"'))
