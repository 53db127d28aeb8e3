"""The terms in which an engine says which part of a parallel model this rank has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from shardckpt.format.boxes import Box, Shape, intersect


class Split(NamedTuple):
    """Where a rank's slice lies in the whole tensor."""

    shape: Shape  # of the whole tensor
    blocks: tuple[tuple[Box, Box], ...]  # each box of the slice, with the box of the whole tensor that it is

    @classmethod
    def even(cls, axis: int, local: Shape, place: "Place", sections: int = 1) -> "Split":
        """The axis has equal sections, and the slice is its equal share of each, one after another."""

        def box(start: int, size: int) -> Box:
            offset = tuple(start if at == axis else 0 for at in range(len(local)))
            return Box(offset, (*local[:axis], size, *local[axis + 1 :]))

        size = local[axis] // sections
        blocks = ((box(at * size, size), box((at * place.total + place.number) * size, size)) for at in range(sections))
        return cls(box(0, local[axis] * place.total).size, tuple(blocks))

    def boxes_of(self, local: Box) -> Iterator[tuple[Box, Box]]:
        """The parts of a box of the slice, each with its box in the whole tensor."""
        for inner, outer in self.blocks:
            if overlap := intersect(inner, local):
                spans = zip(overlap.offset, inner.offset, outer.offset, strict=True)
                yield overlap, Box(tuple(at - old + new for at, old, new in spans), overlap.size)


class Place(NamedTuple):
    """One of several that share a model."""

    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}of{self.total}"


class Spread(NamedTuple):
    """How a tensor relates to those of the same name in the model's other parts."""

    split: Split | None = None
    is_slice: bool = False  # it is a slice, whether or not `split` says of what
    is_repeated: bool = False  # another part is meant to hold the same values


@dataclass(eq=False)
class ModelPart:
    """What one rank has of a model under tensor, pipeline or expert parallelism."""

    module: nn.Module
    place: Place  # among the parts that stages and slices make
    slice: Place  # among the tensor-parallel ranks of its stage
    expert_places: Mapping[str, Place]  # by the name of the expert-parallel group
    numbers: Mapping[int, int]  # by id, the numbers in the whole model of submodules that each rank counts from 0
    other_prefixes: Mapping[str, Sequence[str]]  # under which the framework's own files hold a submodule
    spread_of: Callable[[str, torch.Tensor], Spread]

    @property
    def is_whole(self) -> bool:
        return all(place.total == 1 for place in (self.place, *self.expert_places.values()))
