"""Limits that writers keep and readers enforce, all far above real use."""

from shardckpt.errors import UnsupportedError

METADATA_STORED_BYTES = 64 << 20
METADATA_RAW_BYTES = 256 << 20
NESTING = 64
TENSORS = 1_000_000
DIMENSIONS = 32
ELEMENTS = 1 << 48
SHARD_BYTES = 1 << 30
HEADER_BYTES = 8 << 20
CHUNK_BYTES = range(4 << 10, (8 << 20) + 1, 4 << 10)
FILES_BESIDE = 100_000
METRICS = 256
METRIC_NAME_CHARACTERS = 256
STEPS = range(1 << 63)


def enforce(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise UnsupportedError(f"{what} is {found:,}, and the limit is {limit:,}.")
