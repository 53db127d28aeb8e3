"""Describes entries in the classes of torch.distributed.checkpoint, which takes long to import."""

from typing import Any

import torch
from torch.distributed.checkpoint import BytesStorageMetadata, ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import StorageMeta, TensorProperties

from shardckpt.format.values import Path, Tagged
from shardckpt.state.values.leaves import untag

Outline = dict[str, Any]  # by name, a tensor's dtype, shape and boxes, or None for a value


def metadata_of(outline: Outline, paths: dict[str, Path], checkpoint_id: Any = None) -> Metadata:
    described: dict[str, TensorStorageMetadata | BytesStorageMetadata] = {}
    for name, tensor in outline.items():
        if tensor is None:
            described[name] = BytesStorageMetadata()
            continue
        dtype, shape, boxes = tensor
        chunks = [ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
        properties = TensorProperties(untag(Tagged("dtype", dtype), paths[name]))
        described[name] = TensorStorageMetadata(properties, torch.Size(shape), chunks)
    return Metadata(described, planner_data=paths, storage_meta=StorageMeta(checkpoint_id))
