"""Merges the ranks' trees into the one tree of the manifest. Pipeline stages each have a part of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import zstandard

from shardckpt.errors import RankError
from shardckpt.format.envelope import pack, unpack
from shardckpt.format.manifest import OPTIMIZER
from shardckpt.format.values import (
    Path,
    Tagged,
    TensorLeaf,
    Tree,
    children,
    decode,
    encode,
    lookup,
    rebuilt,
    replaced,
    tensors_in,
)
from shardckpt.saving.description import Kind, Numbering
from shardckpt.state.axis_orders import AXIS_ORDERS
from shardckpt.state.state_places import PLACES
from shardckpt.text import shown


class Merged(NamedTuple):
    tree: bytes  # packed, as in the manifest
    roles: bytes
    kinds: list[Kind]  # by tensor number
    numbers: list[tuple[int, ...]]  # for each rank, the numbers that its tensors have here

    def path_of(self, number: int) -> Path:
        tree = decode(unpack(self.tree), lambda at: _Slot(at, self.kinds[at]))
        return next(path for path, slot in tensors_in(tree) if slot.number == number)


class _Slot(TensorLeaf):
    """Stands for one rank's tensor while the trees are merged."""

    def __init__(self, number: int, kind: Kind) -> None:
        self.number, self.kind = number, kind
        self.merged_into: _Slot | None = None

    def final(self) -> "_Slot":
        return self if self.merged_into is None else self.merged_into.final()


def merge(outlines: Sequence[bytes]) -> Merged:
    """Takes each rank's `Description.outline`."""
    distinct = list(dict.fromkeys(outlines))
    merged = _merge_distinct([unpack(zstandard.decompress(outline)) for outline in distinct])
    numbers = dict(zip(distinct, merged.numbers, strict=True))
    return merged._replace(numbers=[numbers[outline] for outline in outlines])


def _merge_distinct(outlines: list[Any]) -> Merged:
    kinds = [list(map([Kind(*kind) for kind in table].__getitem__, kind_of)) for _, _, table, kind_of in outlines]
    if len(outlines) == 1:
        return Merged(outlines[0][0], outlines[0][1], kinds[0], [tuple(range(len(kinds[0])))])
    slots = [[_Slot(number, kind) for number, kind in enumerate(table)] for table in kinds]
    tree: Tree = {}
    roles: dict[Path, Any] = {}
    for (packed_tree, packed_roles, _, _), own in zip(outlines, slots, strict=True):
        other, other_roles = (decode(unpack(packed), own.__getitem__) for packed in (packed_tree, packed_roles))
        # Groups are matched by their parameters, since pipeline stages each have a first group.
        groups = {
            at: {tuple(group["params"]): group for group in lookup(other, at)} for at in _group_paths(other_roles)
        }
        tree = _union(tree, replaced(other, groups), ())
        roles = other_roles | {at: _with_details_of(role, other_roles.get(at)) for at, role in roles.items()}
    tree = replaced(tree, {at: list(lookup(tree, at).values()) for at in _group_paths(roles)})
    numbering: Numbering[_Slot] = Numbering()
    packed = pack(encode(tree, lambda slot, path: numbering.number_of(slot.final(), path)))
    numbers = [tuple(numbering.number_of(slot.final(), ()) for slot in own) for own in slots]
    if any(len(set(own)) < len(own) for own in numbers):
        raise RankError("The ranks disagree about which tensors are tied. Tie them on every rank that has both.")
    return Merged(packed, pack(encode(roles, numbering.number_of)), [slot.kind for slot in numbering.tensors], numbers)


def _with_details_of(role: Any, other: Any) -> Any:
    """Each rank knows these only of its own submodules and optimizer state."""
    (kind, details), theirs = role, other[1] if other else {}
    partial = theirs.keys() & {"versions", AXIS_ORDERS, PLACES}
    both = {name: {**details.get(name, {}), **theirs[name]} for name in sorted(partial)}
    return kind, {**details, **both}


def _group_paths(roles: dict[Path, Any]) -> list[Path]:
    return [(*path, "param_groups") for path, (kind, _) in roles.items() if kind == OPTIMIZER]


def _union(a: Tree, b: Tree, path: Path) -> Tree:
    if isinstance(a, _Slot) and isinstance(b, _Slot):
        if a.kind[:2] != b.kind[:2]:
            raise RankError(
                f"{shown(path)} is {a.kind.dtype} {a.kind.shape} on one rank "
                f"and {b.kind.dtype} {b.kind.shape} on another."
            )
        if b.final() is not a.final():
            b.final().merged_into = a.final()
        return a
    if isinstance(a, dict) and isinstance(b, dict):
        both = {**a, **{key: _union(a[key], item, (*path, key)) if key in a else item for key, item in b.items()}}
        return rebuilt(a, list(both.items()))
    if type(a) is type(b) and isinstance(a, list | tuple) and len(a) == len(b):
        return rebuilt(a, [(at, _union(item, b[at], (*path, at))) for at, item in children(a)])
    if isinstance(a, Tagged) and isinstance(b, Tagged) and a.kind == b.kind:
        return Tagged(a.kind, _union(a.value, b.value, path))
    if type(a) is not type(b) or pack(encode(a, Numbering().number_of)) != pack(encode(b, Numbering().number_of)):
        raise RankError(f"{shown(path)} differs between ranks, and cannot be stored once. Keep the ranks in step.")
    return a
