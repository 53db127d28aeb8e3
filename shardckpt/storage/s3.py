"""S3 on s3fs's connection: conditional puts straight from a slot, server-side copies and paged listings."""

import asyncio
import errno
import io
from typing import Any

import aiohttp
import s3fs
from botocore import exceptions
from fsspec.asyn import sync
from fsspec.config import apply_config

from shardckpt.storage.clouds import Forbidden, Key, Page, Query, errno_of
from shardckpt.storage.interface import Entry
from shardckpt.storage.remote import Upload

# Retries are left to the caller, who logs them and can call them off.
_SETTINGS = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32, "read_timeout": 120}
# These come with status 400 or 403, though the same request may well succeed.
_SPOILED_ON_THE_WAY = ("BadDigest", "IncompleteBody", "RequestTimeTooSkewed", "XAmzContentSHA256Mismatch")
_TOO_EARLY = ("BandwidthLimitExceeded", "PriorRequestNotComplete", "RequestLimitExceeded", "SlowDown")
_BAD_TOKEN = ("ExpiredToken", "ExpiredTokenException", "InvalidToken", "TokenRefreshRequired")
_BY_CODE = {
    "NoSuchBucket": errno.ENXIO,
    "QuotaExceeded": errno.EDQUOT,
    **dict.fromkeys(("RequestTimeout", "RequestTimeoutException"), errno.ETIMEDOUT),
    **dict.fromkeys(_SPOILED_ON_THE_WAY, errno.EIO),
    **dict.fromkeys((*_TOO_EARLY, "TooManyRequestsException"), errno.EBUSY),
    # The reply to a HEAD has no body, so an expired token shows as a bare 400.
    **dict.fromkeys((*_BAD_TOKEN, "400"), errno.EACCES),
}
_NO_CREDENTIALS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.ProfileNotFound,
    exceptions.ConfigParseError,
)


def translate(error: Exception) -> OSError | None:
    cause = error.__cause__ if isinstance(error.__cause__, exceptions.ClientError) else error
    if isinstance(cause, exceptions.ClientError):
        code = str(cause.response.get("Error", {}).get("Code", ""))

        number = errno.EBUSY if "Throttl" in code else _BY_CODE.get(code) or errno_of(_status(cause))
        return (Forbidden if code == "AccessDenied" else OSError)(number, f"S3 said {code}")
    for kinds, number in (
        (_NO_CREDENTIALS, errno.EACCES),
        (exceptions.ParamValidationError, errno.EINVAL),
        (FileExistsError, errno.EEXIST),
        ((OSError, exceptions.BotoCoreError, aiohttp.ClientError, asyncio.TimeoutError), errno.ECONNRESET),
    ):
        if isinstance(error, kinds):
            return OSError(number, type(error).__name__)
    return None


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


def _put_the_checksum_in_a_header(context: dict[str, Any], **_: object) -> None:
    """Over HTTPS botocore would send it after an `aws-chunked` body, which many servers other than AWS refuse."""
    if isinstance(algorithm := context.get("checksum", {}).get("request_algorithm"), dict):
        algorithm["in"] = "header"


class Connection:
    def __init__(self, options: dict[str, Any]) -> None:
        # An argument replaces what fsspec's config has under its name, so the user's settings are merged here.
        options = apply_config(s3fs.S3FileSystem, options)
        settings = {**_SETTINGS, **(options.get("config_kwargs") or {})}
        own = {"use_listings_cache": False, "skip_instance_cache": True, "config_kwargs": settings}
        self._fs = s3fs.S3FileSystem(**{**options, **own})
        self._client = self._fs.connect()
        self._client.meta.events.register("before-call.s3", _put_the_checksum_in_a_header)
        self._has_conditional_puts = True

    def _send(self, method: str, **fields: Any) -> Any:
        """With what s3fs adds to its own requests, such as a key to encrypt with."""
        added = {**self._fs.s3_additional_kwargs, **self._fs.req_kw}
        added |= {f"CopySource{name}": value for name, value in added.items() if name.startswith("SSECustomer")}
        operation = self._client.meta.service_model.operation_model(self._client.meta.method_to_api_mapping[method])
        fields = {name: value for name, value in added.items() if name in operation.input_shape.members} | fields

        async def send() -> Any:
            reply = await getattr(self._client, method)(**fields)
            if method != "get_object":
                return reply
            async with reply["Body"]:
                return await reply["Body"].read()

        return sync(self._fs.loop, send)

    def page(self, query: Query) -> Page:
        optional = {"Delimiter": not query.is_flat and "/", "StartAfter": query.after, "ContinuationToken": query.token}
        fields = {name: value for name, value in optional.items() if value}
        bucket, prefix = query.prefix
        reply = self._send("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=query.limit, **fields)
        return Page(
            {item["Key"]: _entry(item, "Size") for item in reply.get("Contents", ())},
            [item["Prefix"] for item in reply.get("CommonPrefixes", ())],
            reply["NextContinuationToken"] if reply.get("IsTruncated") else None,
        )

    def head(self, key: Key) -> Entry:
        return _entry(self._send("head_object", **_at(key)), "ContentLength")

    def get(self, key: Key, start: int, stop: int) -> bytes:
        return self._send("get_object", **_at(key), Range=f"bytes={start}-{stop - 1}")

    def create(self, key: Key, data: bytes | memoryview) -> None:
        if self._has_conditional_puts:
            try:
                self._send("put_object", **_at(key), Body=_Body(data), ContentLength=len(data), IfNoneMatch="*")
                return
            except exceptions.ClientError as error:
                if _status(error) != 501:
                    raise
        try:
            self.head(key)
        except exceptions.ClientError as error:
            if _status(error) != 404:
                raise
        else:
            raise FileExistsError
        self._send("put_object", **_at(key), Body=_Body(data), ContentLength=len(data))
        self._has_conditional_puts = False  # only now is it known that the condition was what the server lacks

    def copy(self, source: Key, key: Key) -> None:
        self._send("copy_object", **_at(key), CopySource=_at(source))

    def delete(self, key: Key) -> None:
        self._send("delete_object", **_at(key))

    def delete_folder(self, key: Key) -> None:
        self.delete(key._replace(name=key.name + "/"))

    def upload(self, key: Key) -> Upload:
        return self._fs.open("/".join(key), "wb", autocommit=False)


def _at(key: Key) -> dict[str, str]:
    return {"Bucket": key.bucket, "Key": key.name}


def _status(error: exceptions.ClientError) -> int | None:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")


def _entry(item: dict[str, Any], size_field: str) -> Entry:
    modified = float(int(item["LastModified"].timestamp()))
    return Entry(False, item[size_field], modified, (item.get("ETag"), modified))
