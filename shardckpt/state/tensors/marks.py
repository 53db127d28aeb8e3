"""What a program or an engine declares of a tensor, as an attribute on it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch

from shardckpt.errors import UsageError
from shardckpt.format.boxes import Box, Shape, intersect

T = TypeVar("T", bound=torch.Tensor)

DECLARATION = "_shardckpt_placement"
_PER_RANK = "per-rank"


class Split(NamedTuple):
    """Where a rank's slice lies in the whole tensor."""

    shape: Shape  # of the whole tensor
    blocks: tuple[tuple[Box, Box], ...]  # each box of the slice, with the box of the whole tensor that it is

    @classmethod
    def even(cls, axis: int, local: Shape, place: tuple[int, int], sections: int = 1) -> "Split":
        """The axis has equal sections, and the slice is its equal share of each, one after another."""
        number, total = place

        def box(start: int, size: int) -> Box:
            offset = tuple(start if at == axis else 0 for at in range(len(local)))
            return Box(offset, (*local[:axis], size, *local[axis + 1 :]))

        size = local[axis] // sections
        blocks = ((box(at * size, size), box((at * total + number) * size, size)) for at in range(sections))
        return cls(box(0, local[axis] * total).size, tuple(blocks))

    def boxes_of(self, local: Box) -> Iterator[tuple[Box, Box]]:
        """The parts of a box of the slice, each with its box in the whole tensor."""
        for inner, outer in self.blocks:
            if overlap := intersect(inner, local):
                spans = zip(overlap.offset, inner.offset, outer.offset, strict=True)
                yield overlap, Box(tuple(at - old + new for at, old, new in spans), overlap.size)


def sharded(tensor: T, *, shape: Sequence[int], offset: Sequence[int]) -> T:
    """Declares that this rank's `tensor` lies at `offset` in a tensor of `shape`. Returns `tensor`."""
    spans = zip(offset, tensor.shape, shape, strict=False)
    if not len(shape) == len(offset) == tensor.dim() or not all(0 <= at <= full - size for at, size, full in spans):
        raise UsageError(f"A tensor of shape {tuple(tensor.shape)} at {tuple(offset)} does not lie in {tuple(shape)}.")
    setattr(tensor, DECLARATION, (tuple(map(int, shape)), tuple(map(int, offset))))
    return tensor


def per_rank(tensor: T) -> T:
    """Declares that each rank has its own `tensor`, unrelated to the others'. Returns `tensor`."""
    setattr(tensor, DECLARATION, _PER_RANK)
    return tensor


def is_marked_per_rank(value: object) -> bool:
    return getattr(value, DECLARATION, None) == _PER_RANK


def is_marked_sharded(value: object) -> bool:
    return isinstance(getattr(value, DECLARATION, None), tuple)


def split_of(tensor: torch.Tensor) -> Split | None:
    """What an engine has declared for the time of a capture or a load's plan."""
    declared = getattr(tensor, DECLARATION, None)
    return declared if type(declared) is Split else None


def copy_marks(to: torch.Tensor, source: torch.Tensor) -> None:
    if declared := getattr(source, DECLARATION, None):
        setattr(to, DECLARATION, declared)
