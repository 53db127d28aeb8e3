"""The one form in which a checkpoint says that its ranks did not all have the same. See "Copies" in the spec."""

import struct
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

from shardckpt.format.boxes import Box, parse_boxes
from shardckpt.format.envelope import natural, typed
from shardckpt.format.values import Path, decode, encode

FEATURE = "copies"

# What the copies are, which decides what a reader on another layout gets.
REPLICAS = "replicas"  # a framework has declared them the same, so the first holder's stands for all
BUFFERS = "buffers"  # likewise, and they are expected to differ
WEIGHTS = "weights"  # parameters or their optimizer state, which may be different stages' or slices'
VALUES = "values"  # anything else, such as a position in the data
MARKED = "marked"  # with shardckpt.per_rank()
KINDS = (REPLICAS, BUFFERS, WEIGHTS, VALUES, MARKED)
INTERCHANGEABLE = (REPLICAS, BUFFERS)

NOT_HELD = -2
SHARED = -1  # the value in the manifest's tree


class Part(NamedTuple):
    """What one rank held of a split tensor."""

    copy: int  # ranks with the same number make up one whole tensor
    boxes: tuple[Box, ...]


class Copies(NamedTuple):
    kind: str
    sources: tuple[int, ...]  # for each rank: NOT_HELD, SHARED, or the rank whose index has its value
    parts: tuple[Part, ...] | None = None  # for each rank, where it is one split tensor

    @property
    def holders(self) -> list[int]:
        return [rank for rank, source in enumerate(self.sources) if source != NOT_HELD]

    @property
    def differ(self) -> bool:
        """False where it only says which ranks had the key."""
        return max(self.sources) > SHARED


def encode_copies(copies: Mapping[Path, Copies]) -> dict[str, Any]:
    """Many paths have the same sources and parts, so those are in tables."""
    sources: dict[tuple[int, ...], int] = {}
    parts: dict[tuple[Part, ...] | None, int] = {None: 0}
    entries = [
        (
            encode_path(path),
            each.kind,
            sources.setdefault(each.sources, len(sources)),
            parts.setdefault(each.parts, len(parts)),
        )
        for path, each in copies.items()
    ]
    packed_sources = [struct.pack(f"<{len(each)}i", *each) for each in sources]
    return {"entries": entries, "sources": packed_sources, "parts": list(parts)}


def parse_copies(data: Any, ranks: int) -> dict[Path, Copies]:
    """Malformed data raises what `envelope.parsing` reports as damage."""
    sources_at: Callable[[int], Any] = cache(lambda at: _parse_sources(data["sources"][natural(at)], ranks))
    parts_at: Callable[[int], Any] = cache(lambda at: _parse_parts(data["parts"][natural(at)], ranks))
    copies = {}
    for path, kind, sources, parts in data["entries"]:
        if kind not in KINDS:
            raise ValueError("copies are of an unknown kind")
        copies[decode_path(path)] = Copies(kind, sources_at(sources), parts_at(parts))
    return copies


def encode_path(path: Path) -> Any:
    return encode(path, lambda *_: 0)


def decode_path(data: Any) -> Path:
    return typed(decode(data, ().__getitem__), tuple)


def _parse_sources(data: Any, ranks: int) -> tuple[int, ...]:
    if len(typed(data, bytes)) != 4 * ranks:
        raise ValueError("copies do not have a source for each rank")
    sources = struct.unpack(f"<{ranks}i", data)
    if min(sources) < NOT_HELD or not NOT_HELD < max(sources) < ranks:
        raise ValueError("copies have no holder, or a source that is no rank")
    return sources


def _parse_parts(data: Any, ranks: int) -> tuple[Part, ...] | None:
    if data is None:
        return None
    if len(data) != ranks:
        raise ValueError("copies do not have a part for each rank")
    return tuple(Part(natural(copy), parse_boxes(boxes)) for copy, boxes in data)
