"""Puts the plain data that went into the shards back into its tree."""

from collections.abc import Callable

from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.errors import DamagedError
from shardckpt.format import bulk
from shardckpt.format.boxes import whole
from shardckpt.format.envelope import parsing
from shardckpt.format.index import ShardRecord
from shardckpt.format.trees import ABSENT, leaves_through_records, replaced
from shardckpt.format.values import Path, Tree
from shardckpt.shards.reading.ranges import Span
from shardckpt.shards.reading.reader import ShardReader
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.storage.linux import address_of
from shardckpt.text import log, shown

Wants = Callable[[Path], bool]


def with_bulk_unpacked(checkpoint: OpenCheckpoint, tree: Tree, root: Path, wants: Wants, skip_damaged: bool) -> Tree:
    """`tree` lies at `root`. What the reader does not want stays packed, and is not read."""
    changes = {}
    for path, leaf in leaves_through_records(tree):
        if not (bulk.is_packed(leaf) and wants(at := (*root, *path))):
            continue
        try:
            with parsing(f"{shown(at)} in {checkpoint.folder}"):
                changes[path] = bulk.unpacked(_bytes_of(checkpoint, leaf.value), len(at))
        except DamagedError as error:
            if not skip_damaged:
                raise
            log.warning("Left out %s: %s", shown(at), error)
            changes[path] = ABSENT
    return replaced(tree, changes)


def _bytes_of(checkpoint: OpenCheckpoint, tensor: Tree) -> bytearray:
    if not isinstance(tensor, StoredTensor) or (tensor.dtype, len(tensor.shape)) != ("uint8", 1):
        raise ValueError("it is no row of bytes")
    pieces = [piece for piece, _ in tensor.pieces(whole(tensor.shape))]
    checkpoint.require({piece.shard.name for piece in pieces})
    data = bytearray(tensor.nbytes)
    address = address_of(memoryview(data))
    wanted: dict[ShardRecord, list[Span]] = {}
    for box, shard, start, length in pieces:
        if box.offset[0] + length > len(data):
            raise ValueError("a piece lies outside it")
        wanted.setdefault(shard, []).append(Span(start, start + length, address + box.offset[0]))
    ShardReader(checkpoint.locator, checkpoint.workspace).read(wanted)
    return data
