"""DTensor, which FSDP2 and tensor parallelism are built on."""

import sys
from collections.abc import Hashable
from itertools import accumulate, product
from math import prod
from typing import Any

import numpy as np
import torch

from shardckpt.errors import UnsupportedError
from shardckpt.format.boxes import Box, Shape, whole
from shardckpt.format.values import Path
from shardckpt.state.frameworks import torchao
from shardckpt.state.frameworks.neutral import Parts, Placement
from shardckpt.state.frameworks.pytorch import is_instance
from shardckpt.state.wrappers import PLAIN_TYPES
from shardckpt.text import shown

_Runs = list[tuple[int, int]]


def splits(tensor: object) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def local_tensor(tensor: Any) -> torch.Tensor:
    return tensor._local_tensor


def local_elements(tensor: Any) -> torch.Tensor:
    """The local tensor, without a wrapper that is known to leave its values as they are."""
    return torchao.elements_of(local_tensor(tensor))


def wraps_a_subclass(tensor: object) -> bool:
    return splits(tensor) and type(local_tensor(tensor)) not in PLAIN_TYPES


def home_device(tensor: Any) -> str:
    return tensor.device_mesh.device_type


def placement(tensor: Any, path: Path) -> Placement:
    local = local_elements(tensor)
    return Placement(tuple(tensor.shape), _parts(tensor, local.detach(), path), local)


def split_of(tensor: Any) -> tuple[object, ...]:
    """Says how the tensor is split. Equal on every rank, and in every job that splits it alike."""
    return tuple(tensor.shape), tuple(tensor.device_mesh.shape), tuple(map(str, tensor.placements))


def boxes_of(tensor: Any) -> tuple[Box, ...]:
    """Where this rank's elements lie in the whole tensor."""
    if tensor.device_mesh.get_coordinate() is None:
        return ()
    corners = product(*_runs_of(tensor))
    return tuple(Box(tuple(start for start, _ in runs), tuple(size for _, size in runs)) for runs in corners)


def ranks_of_one_replica(tensor: Any) -> tuple[int, ...]:
    """This rank, and those that have the other parts of its copy."""
    mesh = tensor.device_mesh
    axes = zip(tensor.placements, mesh.get_coordinate(), strict=True)
    return tuple(mesh.mesh[tuple(at if how.is_replicate() else slice(None) for how, at in axes)].flatten().tolist())


def seat_of(tensor: Any) -> tuple[object, ...]:
    """Equal where this rank has the same part, and makes up a copy with the same other ranks."""
    ranks = np.array(ranks_of_one_replica(tensor), "<u4").tobytes()
    return tuple(tensor.device_mesh.shape), ranks, tuple(map(tuple, boxes_of(tensor)))


def mesh_and_placements(tensor: Any) -> Hashable:
    """Equal for tensors whose parts have the same holders."""
    return id(tensor.device_mesh), tensor.placements


def count_of_parts(tensor: Any) -> int:
    axes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return prod(count for how, count in axes if not how.is_replicate())


def is_on_all_ranks(tensor: Any) -> bool:
    return tensor.device_mesh.size() == torch.distributed.get_world_size()


def may_have_copies(tensor: Any) -> bool:
    """Whether another rank may have the same part of it."""
    return count_of_parts(tensor) < torch.distributed.get_world_size()


def wrapped_like(local: torch.Tensor, like: Any) -> torch.Tensor:
    wrapped = type(like).from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
    return _on_the_device_of(like, wrapped)


def empty_beside(like: Any, shape: Shape, dtype: torch.dtype, is_split: bool) -> torch.Tensor:
    """A DTensor of another shape on the same mesh. If it is split at all, then along the axes that it shares."""
    library = sys.modules["torch.distributed.tensor"]
    shared = {axis for axis, size in enumerate(shape) if is_split and like.shape[axis : axis + 1] == (size,)}
    placements = [each if getattr(each, "dim", None) in shared else library.Replicate() for each in like.placements]
    empty = library.empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements)
    return _on_the_device_of(like, empty)


def _on_the_device_of(like: Any, new: Any) -> torch.Tensor:
    """torch makes a DTensor on its mesh's device, while FSDP2's CPU offload keeps parameters and state on the CPU."""
    return new.to(local_tensor(like).device)


def _split_factor(placement: Any) -> int | None:
    """1 for Shard, the factor for a strided shard, and None for any other placement."""
    name = type(placement).__name__
    return 1 if name == "Shard" else int(placement.split_factor) if name == "_StridedShard" else None


def _runs_of(tensor: Any) -> list[_Runs]:
    """The indices that this rank has, on each axis."""
    mesh = tensor.device_mesh
    runs: list[_Runs] = [[(0, size)] for size in tensor.shape]
    for placement, position, count in zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if factor := _split_factor(placement):
            stripes = [_chunk(runs[placement.dim], factor, stripe) for stripe in range(factor)]
            runs[placement.dim] = [run for stripe in stripes for run in _chunk(stripe, count, position)]
    return runs


def _parts(tensor: Any, local: torch.Tensor, path: Path) -> Parts:
    if tensor.device_mesh.get_coordinate() is None:
        return []
    for placement in tensor.placements:
        if not placement.is_replicate() and _split_factor(placement) is None:
            raise UnsupportedError(
                f"{shown(path)} has the placement {placement}. Redistribute it to Shard or Replicate."
            )
    runs = _runs_of(tensor)
    expected = whole(tuple(sum(size for _, size in axis) for axis in runs))
    if tuple(local.shape) != expected.size and (expected.volume or local.numel()):
        raise UnsupportedError(f"{shown(path)} has a local shape {tuple(local.shape)} that its placements do not give.")
    axes = [list(zip(axis, accumulate((size for _, size in axis), initial=0), strict=False)) for axis in runs]
    parts = []
    for corner in product(*axes):
        box = Box(tuple(start for (start, _), _ in corner), tuple(size for (_, size), _ in corner))
        if box.volume:
            parts.append((box, local[tuple(slice(at, at + size) for (_, size), at in corner)]))
    return parts


def _chunk(runs: _Runs, count: int, position: int) -> _Runs:
    """torch.chunk, on an axis given as (start, size) runs of the logical tensor's indices."""
    size = -(-sum(length for _, length in runs) // count)
    first, kept = position * size, []
    for start, length in runs:
        low, high = max(first, 0), min(first + size, length)
        if low < high:
            kept.append((start + low, high - low))
        first -= length
    return kept
