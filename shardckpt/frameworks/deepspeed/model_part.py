"""The terms in which an engine says which part of a parallel model this rank has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from shardckpt.state.tensors.marks import Split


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
