"""One rank's state at the moment of a save: its plain values encoded, and its tensors numbered."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import zstandard

from shardckpt.errors import UnsupportedError
from shardckpt.format import limits
from shardckpt.format.boxes import Box, Shape
from shardckpt.format.envelope import pack, require_room
from shardckpt.format.manifest import Role
from shardckpt.format.values import Path, Tree, encode
from shardckpt.host.tensors import Form, Held
from shardckpt.ranks.messages import Message
from shardckpt.text import shown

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

    def number_of(self, tensor: T, path: Path) -> int:
        count = len(self.tensors)
        number = self._numbers.setdefault(id(tensor), count)
        if number == count:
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
    """All that a plan depends on, of one rank's tensors."""

    forms: list[Form]  # each distinct one
    form_of: list[int]  # by tensor
    path_of: list[Path]

    @classmethod
    def of(cls, numbering: Numbering[Held]) -> "Structure":
        each = [tensor.form for tensor in numbering.tensors]
        # Most tensors share their form with others, and its id is quicker to look up than its value.
        forms: dict[Form, int] = {}
        by_id = dict(zip(map(id, each), each, strict=True))
        positions = {key: forms.setdefault(form, len(forms)) for key, form in by_id.items()}
        form_of = list(map(positions.__getitem__, map(id, each)))
        return cls(list(forms), form_of, numbering.paths)

    def kinds(self) -> tuple[list[Kind], list[int]]:
        """The distinct kinds, and each tensor's among them. Unlike forms, these are alike on all ranks."""
        kinds: dict[Kind, int] = {}
        by_form = [
            kinds.setdefault(Kind(form.dtype, form.shape, form.device.type, form.sharing, form.pace), len(kinds))
            for form in self.forms
        ]
        return list(kinds), list(map(by_form.__getitem__, self.form_of))


class Holdings(Message):
    """One rank's report for a new plan."""

    outline: bytes
    boxes: Sequence[tuple[Box, ...]]  # the first entry is empty, for the tensors that this rank lacks
    boxes_of: bytes  # for each tensor, a position in `boxes`, as a uint32


class Description:
    """Making it refuses what cannot be saved, and fixes every plain value as it is now. No tensor is copied."""

    def __init__(self, state: RankState, rank: int) -> None:
        self.partial = state.partial
        own: Numbering[Held] = Numbering()
        self.own_fields = {
            "rank": rank,  # also keeps apart the indexes of ranks that store nothing
            "own_values": encode(
                state.own_values, lambda tensor, path: -1 - own.number_of(tensor, (*path[0], *path[1:]))
            ),
            "own_tensors": [(tensor.dtype, tensor.shape, tensor.form.device.type) for tensor in own.tensors],
            "generators": encode(state.generators, own.number_of),
        }
        require_room(pack(self.own_fields))
        for tensor, path in zip(own.tensors, own.paths, strict=True):
            if not tensor.is_whole:
                raise UnsupportedError(
                    f"{shown(path)} is split over ranks, and lies in an object whose other values differ between "
                    "them. Put it in the target beside that object."
                )
        shared: Numbering[Held] = Numbering()
        tree = pack(encode(state.tree, shared.number_of))
        roles = pack(encode({path: tuple(role) for path, role in state.roles.items()}, shared.number_of))
        limits.enforce("The number of tensors", len(shared.tensors), limits.TENSORS)
        self.tensors = shared.tensors + own.tensors
        self.shared, self.own = Structure.of(shared), Structure.of(own)
        # Ranks that run the same program give the same outline, which the first rank then parses only once.
        self.outline = zstandard.compress(pack((tree, roles, *self.shared.kinds())), 1)

    @property
    def holdings(self) -> Holdings:
        boxes: dict[tuple[Box, ...], int] = {(): 0}
        by_form = np.array([boxes.setdefault(form.boxes, len(boxes)) for form in self.shared.forms], np.uint32)
        return Holdings(self.outline, list(boxes), by_form[self.shared.form_of].tobytes())
