"""Counts the elements in which two tensors of one shape differ, and finds the largest gap between them.

Each thread reads a few megabytes of both sides and compares them while they are in the CPU's cache. What has equal
digests on both sides is not read.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from shardckpt.format.boxes import Box, cut, whole
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.index import Piece
from shardckpt.format.shard import round_up
from shardckpt.format.values import TensorLeaf
from shardckpt.host.buffers import SlotPool, Window
from shardckpt.host.tensors import SAME_SIZE_INTEGERS, Request, tensor_in
from shardckpt.host.workers import Progress, ProgressCallback, run_parallel
from shardckpt.shards.lazy import fill
from shardckpt.shards.reading.stored import StoredTensor

_BATCH_BYTES = 16 << 20  # of each side
_STEP_ELEMENTS = 1 << 20
Pair = tuple[TensorLeaf, TensorLeaf]


class Gap(NamedTuple):
    changed: int = 0
    largest: float = 0.0

    def joined(self, other: "Gap") -> "Gap":
        """NaN counts as the largest."""
        is_larger = math.isnan(other.largest) or other.largest > self.largest
        return Gap(self.changed + other.changed, other.largest if is_larger else self.largest)


class _Slab(NamedTuple):
    pair: int
    box: Box
    offset: int  # in each side's window


def gaps_of(pairs: Sequence[Pair], slots: SlotPool, threads: int, progress: ProgressCallback | None) -> list[Gap]:
    unsettled = [number for number, pair in enumerate(pairs) if not _have_equal_digests(*pair)]
    tracker = Progress(progress, sum(pairs[number][0].nbytes for number in unsettled))
    found: list[tuple[int, Gap]] = []

    def read(batch: list[_Slab], side: int, window: Window) -> list[torch.Tensor]:
        memory = window.view
        tensors = [pairs[slab.pair][side] for slab in batch]
        requests = [
            Request(tensor, box, tensor_in(memory, offset, tensor.dtype, box.size))
            for tensor, (_, box, offset) in zip(tensors, batch, strict=True)
        ]
        fill(requests, threads=1)
        return [request.out.view(-1) for request in requests]

    def compare(batch: list[_Slab]) -> None:
        with slots.window() as left, slots.window() as right:
            for slab, u, v in zip(batch, read(batch, 0, left), read(batch, 1, right), strict=True):
                found.append((slab.pair, _gap(u, v)))
                tracker.advance(u.nbytes)

    run_parallel(list(_batches(pairs, unsettled)), compare, threads)
    gaps = [Gap()] * len(pairs)
    for number, gap in found:
        gaps[number] = gaps[number].joined(gap)
    return gaps


def _have_equal_digests(x: TensorLeaf, y: TensorLeaf) -> bool:
    if not (isinstance(x, StoredTensor) and isinstance(y, StoredTensor)) or x.dtype != y.dtype:
        return False
    ours, theirs = ([(part, _contents(piece)) for piece, part in each.pieces(whole(x.shape))] for each in (x, y))
    return ours == theirs


def _contents(piece: Piece) -> tuple[object, ...]:
    """Equal for two pieces only where their bytes are."""
    shard, size = piece.shard, piece.shard.chunk_size
    chunks = range(piece.start // size, -(-(piece.start + piece.length) // size))
    planes = shard.compressed and shard.compressed.sizes[chunks.start : chunks.stop]
    return piece.box, piece.start % size, size, planes, shard.digests_of(chunks)


def _batches(pairs: Sequence[Pair], numbers: Iterable[int]) -> Iterator[list[_Slab]]:
    batch: list[_Slab] = []
    offset = 0
    for number in numbers:
        itemsize = max(ITEMSIZE[tensor.dtype] for tensor in pairs[number])
        for box in cut(whole(pairs[number][0].shape), _BATCH_BYTES // itemsize):
            if offset + box.volume * itemsize > _BATCH_BYTES:
                yield batch
                batch, offset = [], 0
            batch.append(_Slab(number, box, offset))
            offset += round_up(box.volume * itemsize, 64)
    yield batch


def _gap(u: torch.Tensor, v: torch.Tensor) -> Gap:
    gap = Gap()
    for start in range(0, len(u), _STEP_ELEMENTS):
        parts = (u, v) if len(u) <= _STEP_ELEMENTS else (each[start : start + _STEP_ELEMENTS] for each in (u, v))
        gap = gap.joined(_gap_in_the_cache(*parts))
    return gap


def _gap_in_the_cache(u: torch.Tensor, v: torch.Tensor) -> Gap:
    """Elements of one dtype differ where their bits do."""
    differs = _bits(u) != _bits(v) if u.dtype == v.dtype else (_widened(u) != _widened(v)).numpy()
    if not (changed := int(np.count_nonzero(differs))):
        return Gap()
    largest = _largest_float_gap(u, v)
    if not math.isfinite(largest):  # which equal infinities give too
        largest = float((_widened(u) - _widened(v)).abs().where(torch.from_numpy(differs), 0).max())
    return Gap(changed, largest)


def _largest_float_gap(u: torch.Tensor, v: torch.Tensor) -> float:
    """Found in float32, and then worked out in float64. NaN for dtypes that float32 cannot hold."""
    if not {u.dtype, v.dtype} <= {torch.float16, torch.bfloat16, torch.float32}:
        return math.nan
    a, b = u.float().numpy(), v.float().numpy()
    with np.errstate(all="ignore"):
        gaps = a - b
    places = gaps.argmax(), gaps.argmin()
    return max(abs(float(a[at]) - float(b[at])) for at in places) if np.isfinite(gaps[[*places]]).all() else math.nan


def _bits(flat: torch.Tensor) -> Any:
    integers = SAME_SIZE_INTEGERS.get(flat.element_size())
    return flat.view(integers).numpy() if integers else flat.view(torch.uint8).numpy().view("V16")


def _widened(flat: torch.Tensor) -> torch.Tensor:
    if "float4" in str(flat.dtype):  # torch cannot convert packed pairs
        flat = flat.view(torch.uint8)
    return flat.to(torch.complex128 if flat.is_complex() else torch.float64)
