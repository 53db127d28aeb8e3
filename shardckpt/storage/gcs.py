"""Google Cloud Storage's JSON API, on gcsfs's session, credentials and endpoint.

gcsfs's own calls copy the data, lose the status of some errors, and retry for half a minute each.
"""

import asyncio
import base64
import errno
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import datetime
from typing import Any
from urllib.parse import quote

import aiohttp
import google_crc32c
from fsspec.asyn import sync
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError
from google.auth.exceptions import GoogleAuthError, TransportError

from shardckpt.storage.clouds import Forbidden, Key, Page, Query, errno_of
from shardckpt.storage.interface import Entry
from shardckpt.storage.remote import Upload

_PIECE_BYTES = 1 << 20
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=120)
_LISTED_FIELDS = "items(name,size,updated,generation),prefixes,nextPageToken"


class _Reply(Exception):
    """A status other than success."""

    def __init__(self, status: int, body: bytes, is_about_an_object: bool) -> None:
        self.status, self.is_about_an_object, self.reason = status, is_about_an_object, ""
        self.is_spoiled = status == 400 and b"CRC32C" in body and b"match" in body
        with suppress(ValueError, LookupError, TypeError):
            self.reason = str(json.loads(body)["error"]["errors"][0]["reason"])[:60]

    def as_os_error(self) -> OSError:
        said = f"GCS said {self.status} {self.reason}".strip()
        if self.status == 404 and not self.is_about_an_object:
            return OSError(errno.ENXIO, said)
        if self.is_spoiled:
            return OSError(errno.EIO, f"{said}: the upload does not match its checksum")
        if self.reason.lower().endswith("ratelimitexceeded"):
            return OSError(errno.EBUSY, said)
        return (Forbidden if self.status == 403 else OSError)(errno_of(self.status), said)


def translate(error: Exception) -> OSError | None:
    if isinstance(error, _Reply):
        return error.as_os_error()
    if isinstance(error, HttpError):
        return OSError(errno_of(error.code), f"GCS said {error.code}")
    if isinstance(error, FileNotFoundError):
        return OSError(errno.ENOENT, "GCS said 404")
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):
        return Forbidden(errno.EACCES, "GCS said 403")
    if isinstance(error, OSError | TransportError | aiohttp.ClientError | asyncio.TimeoutError):
        return OSError(errno.ECONNRESET, type(error).__name__)
    # gcsfs wraps the failure to renew a raw token in a class that its older versions lack.
    if isinstance(error, GoogleAuthError) or isinstance(error.__cause__, GoogleAuthError):
        return OSError(errno.EACCES, type(error).__name__)
    return None


class Connection:
    def __init__(self, options: dict[str, Any]) -> None:
        try:
            self._fs = GCSFileSystem(**{**options, "use_listings_cache": False, "skip_instance_cache": True})
        except ValueError as error:  # a token that it cannot use
            raise GoogleAuthError from error

    def _send(
        self,
        method: str,
        path: str,
        data: bytes | memoryview | None = None,
        headers: dict[str, str] | None = None,
        **query: object,
    ) -> bytes:
        fs = self._fs

        async def send() -> bytes:
            session = await fs._set_session()
            body = None if data is None else _in_pieces(memoryview(data))
            options = {"params": fs._get_params(query), "data": body, "timeout": _TIMEOUT}
            async with session.request(method, fs._location + path, headers=signed, **options) as reply:
                content = await reply.read()
            if reply.status >= 300:
                raise _Reply(reply.status, content, is_about_an_object=not path.endswith("/o"))
            return content

        signed = fs._get_headers(headers)  # here, since renewing a token would hold up the loop
        return sync(fs.loop, send)

    def page(self, query: Query) -> Page:
        content = self._send(
            "GET",
            f"/storage/v1/b/{query.prefix.bucket}/o",
            prefix=query.prefix.name,
            delimiter=None if query.is_flat else "/",
            startOffset=query.after or None,
            maxResults=query.limit,
            pageToken=query.token,
            fields=_LISTED_FIELDS,
        )
        reply = json.loads(content)
        files = {item["name"]: _entry(item) for item in reply.get("items", ())}
        return Page(files, reply.get("prefixes", []), reply.get("nextPageToken"))

    def head(self, key: Key) -> Entry:
        return _entry(json.loads(self._send("GET", f"/storage/v1{_at(key)}")))

    def get(self, key: Key, start: int, stop: int) -> bytes:
        headers = {"Range": f"bytes={start}-{stop - 1}"}
        return self._send("GET", f"/download/storage/v1{_at(key)}", headers=headers, alt="media")

    def create(self, key: Key, data: bytes | memoryview) -> None:
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(len(data))}
        headers["X-Goog-Hash"] = f"crc32c={_crc32c(memoryview(data))}"
        path = f"/upload/storage/v1/b/{key.bucket}/o"
        self._send("POST", path, data, headers, uploadType="media", name=key.name, ifGenerationMatch=0)

    def copy(self, source: Key, key: Key) -> None:
        path, token = f"/storage/v1{_at(source)}/rewriteTo{_at(key)}", None
        headers = {"Content-Type": "application/json"}
        while not (reply := json.loads(self._send("POST", path, headers=headers, rewriteToken=token)))["done"]:
            token = reply["rewriteToken"]

    def delete(self, key: Key) -> None:
        self._send("DELETE", f"/storage/v1{_at(key)}")

    def delete_folder(self, key: Key) -> None:
        """gcsfuse leaves such an object for each folder that it makes."""
        self.delete(key._replace(name=key.name + "/"))

    def upload(self, key: Key) -> Upload:
        return self._fs.open("/".join(key), "wb", autocommit=False)


async def _in_pieces(view: memoryview) -> AsyncIterator[memoryview]:
    """Given all of it at once, the loop would copy all that the socket does not take."""
    for start in range(0, len(view), _PIECE_BYTES):
        yield view[start : start + _PIECE_BYTES]


def _crc32c(view: memoryview) -> str:
    checksum = google_crc32c.Checksum()
    for start in range(0, len(view), _PIECE_BYTES):  # it takes only bytes, which are a copy
        checksum.update(bytes(view[start : start + _PIECE_BYTES]))
    return base64.b64encode(checksum.digest()).decode()


def _at(key: Key) -> str:
    return f"/b/{key.bucket}/o/{quote(key.name, safe='')}"


def _entry(item: dict[str, Any]) -> Entry:
    modified = datetime.fromisoformat(item["updated"].replace("Z", "+00:00")).timestamp()
    return Entry(False, int(item["size"]), modified, item["generation"])
