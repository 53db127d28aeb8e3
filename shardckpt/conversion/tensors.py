"""Tensors that are read from foreign files, or computed from others, one box at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardckpt.conversion.regions import Region
from shardckpt.format.boxes import Box, checked_shape, cut, flat_boxes, intersect, row_major, tiles, whole
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.values import TensorLeaf
from shardckpt.host.tensors import DTYPE_NAMES, allocate, as_bits, bytes_of, torch_dtype
from shardckpt.shards.joint import Joint
from shardckpt.shards.lazy import Computed, read_box

SCRATCH_BYTES = 8 << 20
_MOST_EXPANSION = 1 << 30


class FileTensor(Computed):
    """A strided view of a region. Offset and strides count elements."""

    def __init__(self, region: Region, dtype: str, shape: Any, offset: int = 0, strides: Any = None) -> None:
        super().__init__(dtype, checked_shape(shape))
        self.region, self.offset = region, checked_shape([offset])[0]
        self.strides = row_major(self.shape) if strides is None else tuple(checked_shape([s])[0] for s in strides)
        self.conjugate = self.negate = False
        self.end = sum(self._span(whole(self.shape))) * ITEMSIZE[dtype] if self.nbytes else 0
        if self.end > region.length or self.nbytes > region.length + _MOST_EXPANSION:
            raise ValueError("a tensor is larger than its storage")

    def _span(self, box: Box) -> tuple[int, int]:
        first = self.offset + sum(at * stride for at, stride in zip(box.offset, self.strides, strict=True))
        return first, 1 + sum((size - 1) * stride for size, stride in zip(box.size, self.strides, strict=True))

    def read_into(self, box: Box, out: torch.Tensor) -> None:
        itemsize = ITEMSIZE[self.dtype]
        first, count = self._span(box)
        in_order = all(
            size == 1 or a == b for size, a, b in zip(box.size, self.strides, row_major(box.size), strict=True)
        )
        is_unchanged = DTYPE_NAMES[out.dtype] == self.dtype and not (self.conjugate or self.negate)
        if in_order and is_unchanged and out.is_contiguous():
            self.region.read_into(bytes_of(out), first * itemsize)
        elif count * itemsize <= SCRATCH_BYTES:
            flat = allocate(self.dtype, (count,))
            self.region.read_into(bytes_of(flat), first * itemsize)
            view = flat.as_strided(box.size, self.strides)
            view = view.conj() if self.conjugate else view
            torch.Tensor.copy_(*as_bits(out, view.neg() if self.negate else view))
        else:
            widest = max(range(len(box.size)), key=lambda axis: (box.size[axis] - 1) * self.strides[axis])
            for half in _halves(box, widest):
                self.read_into(half, out[half.slices_in(box)])


def _halves(box: Box, axis: int) -> Iterator[Box]:
    middle = box.size[axis] // 2
    for start, size in ((box.offset[axis], middle), (box.offset[axis] + middle, box.size[axis] - middle)):
        yield Box((*box.offset[:axis], start, *box.offset[axis + 1 :]), (*box.size[:axis], size, *box.size[axis + 1 :]))


class InMemory(Computed):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))
        self._tensor = tensor

    def read_into(self, box: Box, out: torch.Tensor) -> None:
        out.copy_(self._tensor[box.slices_in(whole(self.shape))])


class Assembled(Computed):
    """A tensor whose boxes are the tensors of several files."""

    def __init__(self, dtype: str, shape: Any, parts: Sequence[tuple[Box, FileTensor]]) -> None:
        super().__init__(dtype, checked_shape(shape))
        self.parts = [(box, part) for box, part in parts if box.volume]
        fitting = all((box.size, dtype) == (part.shape, part.dtype) for box, part in self.parts)
        if not fitting or not tiles([box for box, _ in self.parts], whole(self.shape)):
            raise ValueError("the parts of a tensor do not cover it exactly")

    @classmethod
    def from_flat(cls, shape: Any, flats: Sequence[tuple[FileTensor, int, int]]) -> "Assembled":
        """From (flat tensor, start, count) stretches that follow each other in row-major order."""
        parts, done, outer = [], 0, whole(checked_shape(shape))
        for flat, start, count in flats:
            count = min(count, outer.volume - done)
            if count > 0 and (len(flat.shape) != 1 or start + count > flat.shape[0]):
                raise ValueError("a partition is smaller than its parameters")
            for box in flat_boxes(outer, done, done + count):
                strides = [stride * flat.strides[0] for stride in row_major(box.size)]
                offset = flat.offset + start * flat.strides[0]
                parts.append((box, FileTensor(flat.region, flat.dtype, box.size, offset, strides)))
                start += box.volume
            done += max(count, 0)
        return cls(flats[0][0].dtype, shape, parts)

    def transposed(self) -> "Assembled":
        parts = []
        for box, part in self.parts:
            view = FileTensor(part.region, part.dtype, part.shape[::-1], part.offset, part.strides[::-1])
            parts.append((Box(box.offset[::-1], box.size[::-1]), view))
        return Assembled(self.dtype, self.shape[::-1], parts)

    def read_into(self, box: Box, out: torch.Tensor) -> None:
        for place, part in self.parts:
            if overlap := intersect(place, box):
                inner = Box(tuple(span.start for span in overlap.slices_in(place)), overlap.size)
                part.read_into(inner, out[overlap.slices_in(box)])


class Derived(Computed):
    """Computed from `inputs` in small slabs. As it stands, it is its one input cast to another dtype."""

    def __init__(self, dtype: str, *inputs: TensorLeaf) -> None:
        super().__init__(dtype, inputs[0].shape)
        self.inputs = inputs
        self.is_parallel = all(each.is_parallel for each in inputs if isinstance(each, Computed))

    def read_into(self, box: Box, out: torch.Tensor) -> None:
        own_dtype = torch_dtype(self.dtype)
        for slab in cut(box, SCRATCH_BYTES // 2):
            values = self.compute(slab)
            out[slab.slices_in(box)] = values if out.dtype == own_dtype else values.to(own_dtype)

    def compute(self, box: Box) -> torch.Tensor:
        """In any dtype."""
        return read_box(self.inputs[0], box)


def cast(tensor: TensorLeaf, dtype: str) -> TensorLeaf:
    return tensor if tensor.dtype == dtype else Derived(dtype, tensor)


def file_tensors(tensor: TensorLeaf) -> Iterator[FileTensor]:
    """Those that reading this tensor reads."""
    if isinstance(tensor, FileTensor):
        yield tensor
    elif isinstance(tensor, Assembled):
        yield from (part for _, part in tensor.parts)
    elif isinstance(tensor, Derived):
        for each in tensor.inputs:
            yield from file_tensors(each)
    elif isinstance(tensor, Joint):
        for each in tensor.group.values():
            yield from file_tensors(each)
