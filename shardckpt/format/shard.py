"""Safetensors headers, written so that equal content gives equal bytes."""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardckpt.format.boxes import Shape
from shardckpt.format.dtypes import DTYPES

ALIGNMENT = 4096
METADATA_KEY = "__metadata__"


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


class HeaderStyle(NamedTuple):
    """How a header is spelled. A shard's name depends on every byte of it, so SHARD_STYLE never changes."""

    codes: Mapping[str, str]  # by dtype; any other dtype is stored as flat bytes
    alignment: int
    separators: tuple[str, str]  # inside the metadata and the shapes


SHARD_STYLE = HeaderStyle(
    {name: dtype.safetensors for name, dtype in DTYPES.items() if dtype.safetensors}, ALIGNMENT, (", ", ": ")
)


def header_bytes(
    entries: Iterable[tuple[str, str, Shape, int]], metadata: dict[str, str], style: HeaderStyle = SHARD_STYLE
) -> bytes:
    """The header, with its length before it, for (key, dtype, shape, length) entries that lie one after another."""
    parts = [f'"{METADATA_KEY}":{json.dumps(metadata, separators=style.separators)}']
    used = {METADATA_KEY}
    described: dict[tuple[str, Shape], str] = {}
    start = 0
    for key, dtype, shape, length in entries:
        if key in used:  # 1 and "1" are different keys of a tree
            key = _unused(key, used)
        used.add(key)
        kind = described.get((dtype, shape))
        if kind is None:
            code = style.codes.get(dtype)
            sizes = json.dumps(shape if code else [length], separators=style.separators)
            kind = described[dtype, shape] = f'"dtype":"{code or "U8"}","shape":{sizes}'
        parts.append(f'{json.dumps(key)}:{{{kind},"data_offsets":[{start},{start + length}]}}')
        start += length
    text = ("{" + ",".join(parts) + "}").encode()
    size = round_up(8 + len(text), style.alignment) - 8
    return size.to_bytes(8, "little") + text.ljust(size)


def _unused(key: str, used: set[str]) -> str:
    while key in used:
        key = f"{key}#{len(used)}"
    return key
