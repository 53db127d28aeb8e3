"""Boxes: rectangular parts of a tensor. One intersection routine reshards everything."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from shardckpt.format import limits
from shardckpt.format.digests import digest

Shape = tuple[int, ...]
_PRIME = (1 << 127) - 1


class Box(NamedTuple):
    offset: Shape
    size: Shape

    @property
    def volume(self) -> int:
        return prod(self.size)

    def slices_in(self, outer: "Box") -> tuple[slice, ...]:
        """Indexes this box in an array that holds `outer`."""
        spans = zip(self.offset, self.size, outer.offset, strict=True)
        return tuple(slice(start - base, start - base + size) for start, size, base in spans)

    def flat_range_in(self, outer: "Box") -> tuple[int, int]:
        """The shortest row-major range of `outer` that holds this box."""
        first = last = 0
        for start, size, base, extent in zip(self.offset, self.size, outer.offset, outer.size, strict=True):
            first = first * extent + start - base
            last = last * extent + start - base + size - 1
        return first, last + 1

    def __str__(self) -> str:
        spans = zip(self.offset, self.size, strict=True)
        return "[" + ",".join(f"{start}:{start + size}" for start, size in spans) + "]"


@lru_cache(maxsize=4096)
def whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def row_major(shape: Shape) -> Shape:
    """The strides, in elements."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def checked_shape(numbers: Sequence[int]) -> Shape:
    """A shape or offset from a file, or ValueError."""
    limits.enforce("A tensor's number of dimensions", len(numbers), limits.DIMENSIONS)
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("a shape is not a list of whole numbers")
    limits.enforce("A tensor's number of elements", prod(filter(None, numbers)), limits.ELEMENTS)
    return tuple(numbers)


def parse_boxes(data: Iterable[tuple[Shape, Shape]]) -> tuple[Box, ...]:
    """From a file's (offset, size) pairs, or ValueError."""
    return tuple(Box(checked_shape(offset), checked_shape(size)) for offset, size in data)


def intersect(a: Box, b: Box) -> Box | None:
    offset, size = [], []
    for a_start, a_size, b_start, b_size in zip(a.offset, a.size, b.offset, b.size, strict=True):
        start, stop = max(a_start, b_start), min(a_start + a_size, b_start + b_size)
        if stop <= start:
            return None
        offset.append(start)
        size.append(stop - start)
    return Box(tuple(offset), tuple(size))


def flat_boxes(outer: Box, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that make up elements start..stop of `outer`, in row-major order."""
    strides = row_major(outer.size)
    if not strides and start < stop:
        yield outer
    while strides and start < stop:
        index = [start // stride % extent for stride, extent in zip(strides, outer.size, strict=True)]
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min((stop - start) // strides[axis], outer.size[axis] - index[axis])
        offset = tuple(base + position for base, position in zip(outer.offset, index, strict=True))
        yield Box(offset, (1,) * axis + (count,) + outer.size[axis + 1 :])
        start += count * strides[axis]


def cut(box: Box, most: int) -> Iterator[Box]:
    """Cuts a box into row-major slabs of at most `most` elements."""
    volume = box.volume
    if volume <= most:
        if volume:
            yield box
        return
    row = volume
    for extent in box.size:
        row //= extent
        if row <= most:
            break
    stride = most // row * row
    for start in range(0, volume, stride):
        yield from flat_boxes(box, start, min(start + stride, volume))


def tiles(boxes: Sequence[Box], outer: Box) -> bool:
    """Whether the boxes cover every element of `outer` exactly once, in time linear in their number.

    Give each coordinate of each axis a pseudo-random weight, and each box the product over its axes of
    weight(stop) - weight(start). Cutting a box in two keeps the sum, and any gap or overlap changes it.
    """
    if len(boxes) == 1 and boxes[0] == outer:
        return True
    if any(len(box.offset) != len(outer.size) or intersect(box, outer) != box for box in boxes):
        return False
    return sum(box.volume for box in boxes) == outer.volume and sum(map(_weight, boxes)) % _PRIME == _weight(outer)


def cover_the_same(these: Sequence[Box], those: Sequence[Box]) -> bool:
    """Whether two lists of boxes, each without overlap, hold the same elements."""
    if set(these) == set(those):
        return True
    if len({len(box.size) for box in (*these, *those)}) > 1:
        return False
    return (sum(map(_weight, these)) - sum(map(_weight, those))) % _PRIME == 0


def _weight(box: Box) -> int:
    spans = enumerate(zip(box.offset, box.size, strict=True))
    return prod(_point(axis, start + size) - _point(axis, start) for axis, (start, size) in spans) % _PRIME


@lru_cache(maxsize=1 << 14)
def _point(axis: int, coordinate: int) -> int:
    return int.from_bytes(digest(f"{axis}:{coordinate}".encode()), "little")
