"""One rank's state at the moment of a save: its plain values encoded, and its tensors numbered."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import zstandard

from shardckpt.format import limits
from shardckpt.format.boxes import Box, Shape
from shardckpt.format.envelope import pack, require_room
from shardckpt.format.manifest import Role
from shardckpt.format.values import Path, Tree, encode
from shardckpt.ranks.messages import Message
from shardckpt.stream.tensors import Held

T = TypeVar("T")


class RankState(NamedTuple):
    """What one rank has to save. Its tensors are Held."""

    tree: Tree
    roles: dict[Path, Role]
    partial: str | None
    own_values: dict[Path, Tree]
    generators: Tree


class Numbering(Generic[T]):
    """Numbers tensors in the order in which the codec meets them. Tied ones share a number."""

    def __init__(self) -> None:
        self.tensors: list[T] = []
        self.paths: list[Path] = []  # where each was met first
        self._numbers: dict[int, int] = {}

    def __call__(self, tensor: T, path: Path) -> int:
        number = self._numbers.setdefault(id(tensor), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(tensor)
            self.paths.append(path)
        return number


class Kind(NamedTuple):
    """What the ranks need to know of a tensor to plan it."""

    dtype: str
    shape: Shape
    device: str
    sharing: int
    pace: int


class Structure(NamedTuple):
    """All that a plan depends on, of one rank's tensors. Each field with `_of` has one entry per tensor."""

    path_of: list[Path]
    kinds: list[tuple[Any, ...]]  # the fields of Kind
    kind_of: list[int]
    holdings: list[tuple[Box, ...]]  # the boxes that this rank holds of a tensor; the first entry is none
    holding_of: list[int]

    @classmethod
    def of(cls, numbering: Numbering[Held]) -> "Structure":
        kinds: dict[tuple[Any, ...], int] = {}
        holdings: dict[tuple[Box, ...], int] = {(): 0}
        tensors = numbering.tensors
        kind_of = [kinds.setdefault((t.dtype, t.shape, t.device, t.sharing, t.pace), len(kinds)) for t in tensors]
        holding_of = [holdings.setdefault(tuple([box for box, _ in t.parts]), len(holdings)) for t in tensors]
        return cls(numbering.paths, list(kinds), kind_of, list(holdings), holding_of)


class Holdings(Message):
    """One rank's report for a new plan."""

    outline: bytes
    boxes: Sequence[tuple[Box, ...]]
    boxes_of: bytes  # for each tensor, a position in `boxes`, as a uint32


class Description:
    """Making it refuses what cannot be saved, and fixes every plain value as it is now. No tensor is copied."""

    def __init__(self, state: RankState, rank: int) -> None:
        self.partial = state.partial
        own: Numbering[Held] = Numbering()
        self.own_fields = {
            "rank": rank,  # also keeps apart the indexes of ranks that store nothing
            "own_values": encode(state.own_values, lambda tensor, path: -1 - own(tensor, (*path[0], *path[1:]))),
            "own_tensors": [(tensor.dtype, tensor.shape, tensor.device) for tensor in own.tensors],
            "generators": encode(state.generators, own),
        }
        require_room(pack(self.own_fields))
        shared: Numbering[Held] = Numbering()
        tree = pack(encode(state.tree, shared))
        roles = pack(encode({path: tuple(role) for path, role in state.roles.items()}, shared))
        limits.enforce("The number of tensors", len(shared.tensors), limits.TENSORS)
        self.tensors = shared.tensors + own.tensors
        self.shared, self.own = Structure.of(shared), Structure.of(own)
        # Ranks that run the same program give the same outline, which the first rank then parses only once.
        self.outline = zstandard.compress(pack((tree, roles, self.shared.kinds, self.shared.kind_of)), 1)

    @property
    def holdings(self) -> Holdings:
        return Holdings(self.outline, self.shared.holdings, np.array(self.shared.holding_of, np.uint32).tobytes())
