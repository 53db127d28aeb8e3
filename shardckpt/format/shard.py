"""The safetensors header of a shard, written so that equal content gives equal bytes."""

import json
from collections.abc import Iterable

from shardckpt.format.boxes import Shape
from shardckpt.format.dtypes import DTYPES

ALIGNMENT = 4096
METADATA_KEY = "__metadata__"


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def header_bytes(entries: Iterable[tuple[str, str, Shape, int]], metadata: dict[str, str]) -> bytes:
    """The header for (key, dtype, shape, length) entries that lie one after another, padded to ALIGNMENT."""
    parts = [f'"{METADATA_KEY}":{json.dumps(metadata)}']
    used = {METADATA_KEY}
    described: dict[tuple[str, Shape], str] = {}
    start = 0
    for key, dtype, shape, length in entries:
        if key in used:  # 1 and "1" are different keys of a tree
            key = _unused(key, used)
        used.add(key)
        kind = described.get((dtype, shape))
        if kind is None:
            code = DTYPES[dtype].safetensors
            kind = described[dtype, shape] = f'"dtype":"{code or "U8"}","shape":{list(shape) if code else [length]}'
        parts.append(f'{json.dumps(key)}:{{{kind},"data_offsets":[{start},{start + length}]}}')
        start += length
    text = ("{" + ",".join(parts) + "}").encode()
    size = round_up(8 + len(text)) - 8
    return size.to_bytes(8, "little") + text.ljust(size)


def _unused(key: str, used: set[str]) -> str:
    while key in used:
        key = f"{key}#{len(used)}"
    return key
