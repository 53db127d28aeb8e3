"""What a checkpoint offers to DCP: its entries, and their names, dtypes and shapes in DCP's terms."""

from typing import Any

import torch
from torch.distributed.checkpoint import BytesStorageMetadata, ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import StorageMeta, TensorProperties

from shardckpt.format import names
from shardckpt.format.boxes import whole
from shardckpt.format.envelope import parsing
from shardckpt.format.values import Tagged, TensorLeaf
from shardckpt.loading.selection import whole_tree, with_one_replica
from shardckpt.state.dcp_entries import Entry, OpaqueTensor, entries_of
from shardckpt.state.leaves import untag
from shardckpt.stream.stored import OpenCheckpoint

Outline = dict[str, Any]  # by name, a tensor's dtype, shape and boxes, or None for a value


def stored_entries(checkpoint: OpenCheckpoint, rank: int, ranks: int) -> tuple[dict[str, Entry], list[str]]:
    """With this rank's own values, if as many ranks saved it. It also returns what to warn of."""
    is_alike = checkpoint.ranks == ranks
    tree, remarks = (whole_tree(checkpoint, rank), []) if is_alike else with_one_replica(checkpoint, None)
    with parsing(checkpoint.folder / names.MANIFEST):
        return entries_of(tree, checkpoint.roles), remarks


def outline_of(entries: dict[str, Entry]) -> Outline:
    """A tensor shows as one box, however it was saved. So DCP's plan holds for any checkpoint with this outline."""
    outline: Outline = dict.fromkeys(entries)
    for name, (_, content) in entries.items():
        if isinstance(content, TensorLeaf):
            outline[name] = content.dtype, content.shape, [whole(content.shape)]
        elif isinstance(content, OpaqueTensor):
            outline[name] = content.dtype, content.shape, sorted(content.boxes)
    return outline


def metadata_of(checkpoint: OpenCheckpoint, entries: dict[str, Entry]) -> Metadata:
    described: dict[str, TensorStorageMetadata | BytesStorageMetadata] = {}
    for name, tensor in outline_of(entries).items():
        if tensor is None:
            described[name] = BytesStorageMetadata()
            continue
        dtype, shape, boxes = tensor
        chunks = [ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
        properties = TensorProperties(untag(Tagged("dtype", dtype), (name,)))
        described[name] = TensorStorageMetadata(properties, torch.Size(shape), chunks)
    paths = {name: entry.path for name, entry in entries.items()}
    return Metadata(described, planner_data=paths, storage_meta=StorageMeta(checkpoint.folder.public))
