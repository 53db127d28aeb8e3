"""Which boxes of its logical tensor a live tensor holds."""

from collections.abc import Sequence
from itertools import accumulate, product
from typing import Any, TypeVar

import torch

from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.format import limits
from shardckpt.format.boxes import Box, Shape, flat_boxes, whole
from shardckpt.format.values import Path
from shardckpt.state import deepspeed_private, torch_private
from shardckpt.stream.tensors import DTYPE_NAMES, Held, Pace, Sharing
from shardckpt.text import shown

T = TypeVar("T", bound=torch.Tensor)
Parts = list[tuple[Box, Any]]
_Runs = list[tuple[int, int]]
_DECLARATION = "_shardckpt_placement"
_PER_RANK = "per-rank"


def sharded(tensor: T, *, shape: Sequence[int], offset: Sequence[int]) -> T:
    """Declares that this rank's `tensor` lies at `offset` in a tensor of `shape`. Returns `tensor`."""
    spans = zip(offset, tensor.shape, shape, strict=False)
    if not len(shape) == len(offset) == tensor.dim() or not all(0 <= at <= full - size for at, size, full in spans):
        raise UsageError(f"A tensor of shape {tuple(tensor.shape)} at {tuple(offset)} does not lie in {tuple(shape)}.")
    setattr(tensor, _DECLARATION, (tuple(map(int, shape)), tuple(map(int, offset))))
    return tensor


def per_rank(tensor: T) -> T:
    """Declares that each rank has its own `tensor`, unrelated to the others'. Returns `tensor`."""
    setattr(tensor, _DECLARATION, _PER_RANK)
    return tensor


def is_dtensor(tensor: object) -> bool:
    return type(tensor) is not torch.Tensor and torch_private.is_instance(tensor, "torch.distributed.tensor", "DTensor")


def is_split(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (
        is_dtensor(value) or isinstance(getattr(value, _DECLARATION, None), tuple)
    )


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether `hold` can describe this tensor."""
    if type(tensor) is not torch.Tensor:
        if is_dtensor(tensor):
            return is_dense(torch_private.local_tensor(tensor))
        if not isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "__tensor_flatten__"):
            return False
    return tensor.layout is torch.strided and tensor.dtype in DTYPE_NAMES and not tensor.is_nested


def hold(tensor: torch.Tensor, path: Path, sharing: Sharing = Sharing.REPLICATED, like: Any = None) -> Held:
    """Views, never copies. Optimizer state follows the declaration of the parameter that it is `like`."""
    shape: Shape = tuple(tensor.shape)
    pace, local = Pace.ANY_TIME, tensor
    declared = getattr(like if like is not None and like.shape == tensor.shape else tensor, _DECLARATION, None)
    if isinstance(tensor, torch.nn.Parameter):
        pace = Pace.OPTIMIZER_STEP if tensor.requires_grad else Pace.FROZEN
    if is_dtensor(tensor):
        local = torch_private.local_tensor(tensor)
        parts, sharing = _dtensor_parts(tensor, local.detach(), path), Sharing.SHARDED
    elif partition := deepspeed_private.stage3_partition(tensor):
        shape, local = partition.shape, partition.flat
        parts, sharing = flat_parts(shape, partition.start, partition.stop, local), Sharing.SHARDED
    else:
        box = whole(shape)
        if declared == _PER_RANK or getattr(like, _DECLARATION, None) == _PER_RANK:
            sharing = Sharing.PER_RANK
        elif declared:
            shape, box, sharing = declared[0], Box(declared[1], shape), Sharing.SHARDED
        parts = [(box, tensor.detach() if tensor.requires_grad else tensor)] if 0 not in box.size else []
    if len(shape) > limits.DIMENSIONS:
        limits.enforce(f"The number of dimensions of {shown(path)}", len(shape), limits.DIMENSIONS)
    held = Held(DTYPE_NAMES[local.dtype], shape, parts, sharing, pace, "cpu" if local.is_cpu else local.device.type)
    if local is not tensor and is_dtensor(tensor):
        held.wrapper = tensor
    return held


def flat_parts(shape: Shape, start: int, stop: int, flat: torch.Tensor) -> Parts:
    """The boxes of elements start..stop of a tensor, which lie at the beginning of `flat`."""
    parts, at = [], 0
    for box in flat_boxes(whole(shape), start, stop):
        parts.append((box, flat.detach()[at : at + box.volume].view(box.size)))
        at += box.volume
    return parts


def _dtensor_parts(tensor: Any, local: torch.Tensor, path: Path) -> Parts:
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return []
    runs: list[_Runs] = [[(0, size)] for size in tensor.shape]
    for placement, position, count in zip(tensor.placements, coordinate, tensor.device_mesh.shape, strict=True):
        if placement.is_replicate():
            continue
        factor = torch_private.split_factor(placement)
        if factor is None:
            raise UnsupportedError(
                f"{shown(path)} has the placement {placement}. Redistribute it to Shard or Replicate."
            )
        stripes = [_chunk(runs[placement.dim], factor, stripe) for stripe in range(factor)]
        runs[placement.dim] = [run for stripe in stripes for run in _chunk(stripe, count, position)]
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
