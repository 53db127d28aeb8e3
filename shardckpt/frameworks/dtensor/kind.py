"""Which boxes a DTensor holds, and who else holds them."""

import sys
from functools import lru_cache, partial
from itertools import accumulate, product
from math import prod
from typing import Any, NamedTuple
from weakref import finalize

import torch

from shardckpt.errors import UnsupportedError
from shardckpt.format.boxes import Box, Shape, whole
from shardckpt.format.values import Path
from shardckpt.frameworks.torchao import float8
from shardckpt.host.tensors import Holders
from shardckpt.state.pytorch import is_instance
from shardckpt.state.tensors.kinds import Parts, Placement, Step, WrapperKind
from shardckpt.text import shown

_Runs = list[tuple[int, int]]


class _Cut(NamedTuple):
    """How one axis of a mesh splits a tensor."""

    axis: int
    stripes: int  # more than 1 for a strided shard
    position: int
    ranks: int


class DTensorKind(WrapperKind):
    def __init__(self) -> None:
        # By a mesh's id and placements, since a mesh is slow to ask.
        self._lowest_ranks: dict[tuple[int, Any], tuple[int, int]] = {}

    def matches(self, tensor: object) -> bool:
        return is_instance(tensor, "torch.distributed.tensor", "DTensor")

    def shape(self, tensor: Any) -> Shape:
        return tuple(tensor.shape)

    def local_tensor(self, tensor: Any) -> torch.Tensor:
        return tensor._local_tensor

    def local_elements(self, tensor: Any) -> torch.Tensor:
        return float8.elements_of(tensor._local_tensor)

    def placement(self, tensor: Any, path: Path) -> Placement:
        local = self.local_elements(tensor)
        return Placement(tuple(tensor.shape), _parts(tensor, local.detach(), path), local)

    def holders(self, tensor: Any, usual: Holders) -> Holders:
        """The ranks of one mesh that have the same part are replicas."""
        mesh = tensor.device_mesh
        if mesh.get_coordinate() is None:
            return usual
        key = (id(mesh), tensor.placements)
        if key not in self._lowest_ranks:
            self._lowest_ranks[key] = int(mesh.mesh.min()), min(ranks_of_one_replica(tensor))
            finalize(mesh, self._lowest_ranks.pop, key, None)
        replica_group, copy = self._lowest_ranks[key]
        return usual._replace(replica_group=replica_group, copy=copy)

    def after_filling(self, tensor: Any) -> list[Step]:
        local = tensor._local_tensor
        return [partial(float8.forget_scale, local)] if float8.has_scale(local) else []

    def boxes(self, tensor: Any) -> tuple[Box, ...]:
        if tensor.device_mesh.get_coordinate() is None:
            return ()
        corners = product(*_runs(*_split_of(tensor)))
        return tuple(Box(tuple(start for start, _ in runs), tuple(size for _, size in runs)) for runs in corners)

    def split(self, tensor: Any) -> tuple[object, ...]:
        return tuple(tensor.shape), tuple(tensor.device_mesh.shape), tuple(map(str, tensor.placements))

    def may_have_copies(self, tensor: Any) -> bool:
        axes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
        return prod(count for how, count in axes if not how.is_replicate()) < torch.distributed.get_world_size()

    def device(self, tensor: Any) -> torch.device:
        return torch.device(tensor.device_mesh.device_type)

    def wrapped_like(self, local: torch.Tensor, like: Any) -> torch.Tensor:
        wrapped = type(like).from_local(
            local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )
        return _on_the_device_of(like, wrapped)

    def empty_beside(self, like: Any, shape: Shape, dtype: torch.dtype, is_split: bool) -> torch.Tensor:
        library = sys.modules["torch.distributed.tensor"]
        shared = {axis for axis, size in enumerate(shape) if is_split and like.shape[axis : axis + 1] == (size,)}
        placements = [each if getattr(each, "dim", None) in shared else library.Replicate() for each in like.placements]
        empty = library.empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements)
        return _on_the_device_of(like, empty)


def ranks_of_one_replica(tensor: Any) -> tuple[int, ...]:
    """This rank, and those that have the other parts of its copy."""
    mesh = tensor.device_mesh
    axes = zip(tensor.placements, mesh.get_coordinate(), strict=True)
    return tuple(mesh.mesh[tuple(at if how.is_replicate() else slice(None) for how, at in axes)].flatten().tolist())


def _on_the_device_of(like: Any, new: Any) -> torch.Tensor:
    """torch makes a DTensor on its mesh's device, while FSDP2's CPU offload keeps parameters and state on the CPU."""
    return new.to(like._local_tensor.device)


def _split_factor(placement: Any) -> int | None:
    """1 for Shard, the factor for a strided shard, and None for any other placement."""
    name = type(placement).__name__
    if name == "Shard":
        return 1
    return int(placement.split_factor) if name == "_StridedShard" else None


def _split_of(tensor: Any) -> tuple[Shape, tuple[_Cut, ...]]:
    mesh = tensor.device_mesh
    axes = zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True)
    cuts = [_Cut(how.dim, factor, position, count) for how, position, count in axes if (factor := _split_factor(how))]
    return tuple(tensor.shape), tuple(cuts)


def _runs(shape: Shape, cuts: tuple[_Cut, ...]) -> tuple[_Runs, ...]:
    """The indices that this rank has, on each axis."""
    runs: list[_Runs] = [[(0, size)] for size in shape]
    for axis, factor, position, count in cuts:
        stripes = [_chunk(runs[axis], factor, stripe) for stripe in range(factor)]
        runs[axis] = [run for stripe in stripes for run in _chunk(stripe, count, position)]
    return tuple(runs)


@lru_cache(maxsize=1024)  # a model has few distinct shapes
def _local_boxes(shape: Shape, cuts: tuple[_Cut, ...]) -> tuple[Box, tuple[tuple[Box, tuple[slice, ...]], ...]]:
    """The extent of the local tensor, and each box with its place in it."""
    runs = _runs(shape, cuts)
    axes = [list(zip(axis, accumulate((size for _, size in axis), initial=0), strict=False)) for axis in runs]
    boxes = []
    for corner in product(*axes):
        box = Box(tuple(start for (start, _), _ in corner), tuple(size for (_, size), _ in corner))
        if box.volume:
            boxes.append((box, tuple(slice(at, at + size) for (_, size), at in corner)))
    return whole(tuple(sum(size for _, size in axis) for axis in runs)), tuple(boxes)


def _parts(tensor: Any, local: torch.Tensor, path: Path) -> Parts:
    if tensor.device_mesh.get_coordinate() is None:
        return []
    for placement in tensor.placements:
        if not placement.is_replicate() and _split_factor(placement) is None:
            raise UnsupportedError(
                f"{shown(path)} has the placement {placement}. Redistribute it to Shard or Replicate."
            )
    expected, boxes = _local_boxes(*_split_of(tensor))
    if local.shape != expected.size and (expected.volume or local.numel()):
        raise UnsupportedError(f"{shown(path)} has a local shape {tuple(local.shape)} that its placements do not give.")
    return [(box, local if len(boxes) == 1 else local[place]) for box, place in boxes]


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
