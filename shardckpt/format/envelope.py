"""The wrapper of manifests and indexes: magic, digest, version, then msgpack under zstd."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgpack
import zstandard

from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.format import limits
from shardckpt.format.digests import digest

VERSION = 1
MANIFEST_MAGIC = b"SHRDCKPM"
INDEX_MAGIC = b"SHRDCKPI"
AMENDMENT_MAGIC = b"SHRDCKPA"
METRICS_MAGIC = b"SHRDCKPS"
PART_MAGIC = b"SHRDCKPP"
_DIGEST_END = 24
_VERSION_FIELD = struct.Struct("<I")

T = TypeVar("T")


def pack(value: Any) -> bytes:
    return msgpack.packb(value)


def unpack(data: bytes | bytearray) -> Any:
    return msgpack.unpackb(data, use_list=False, max_ext_len=0)


def typed(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ValueError(f"found {type(value).__name__} in place of {kind.__name__}")
    return value


def natural(value: object) -> int:
    if (number := typed(value, int)) < 0:
        raise ValueError("a count is negative")
    return number


@contextmanager
def parsing(file: object) -> Iterator[None]:
    """Reports whatever a parser trips over as damage to `file`."""
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"{file}: {error}") from None
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        struct.error,
        msgpack.UnpackException,
        zstandard.ZstdError,
    ) as error:
        raise DamagedError(f"{file} is malformed ({type(error).__name__}: {str(error)[:200]}).") from error


def seal(magic: bytes, fields: dict[str, Any]) -> bytes:
    raw = pack(fields)
    advice = "(store large values as tensors)"
    limits.enforce(f"The size of the metadata in bytes {advice}", len(raw), limits.METADATA_RAW_BYTES)
    body = _VERSION_FIELD.pack(VERSION) + zstandard.compress(raw, 1)
    limits.enforce(
        f"The compressed size of the metadata {advice}", _DIGEST_END + len(body), limits.METADATA_STORED_BYTES
    )
    return magic + digest(body) + body


def require_room(packed: bytes) -> None:
    """Refuses, before any shard is written, what would make a manifest or an index too large."""
    if len(packed) > min(limits.METADATA_STORED_BYTES, limits.METADATA_RAW_BYTES) // 2:
        seal(b"", {"": packed})


def is_intact(magic: bytes, data: bytes) -> bool:
    return data[:_DIGEST_END] == magic + digest(memoryview(data)[_DIGEST_END:])


def unseal(magic: bytes, data: bytes, file: object) -> dict[str, Any]:
    if not data:
        raise DamagedError(f"{file} is empty.")
    body = memoryview(data)[_DIGEST_END:]
    # The digest comes first, so that a flipped version bit is damage and not a newer format.
    if not is_intact(magic, data):
        raise DamagedError(f"{file} does not match its digest: it is cut short or corrupt.")
    with parsing(file):
        (version,) = _VERSION_FIELD.unpack_from(body)
        if version != VERSION:
            raise UnsupportedError(f"It has format {version}, and this shardckpt reads format {VERSION}. Upgrade it.")
        frame = body[_VERSION_FIELD.size :]
        size = natural(zstandard.frame_content_size(frame))
        limits.enforce("Its uncompressed size in bytes", size, limits.METADATA_RAW_BYTES)
        return typed(unpack(zstandard.decompress(frame)), dict)
