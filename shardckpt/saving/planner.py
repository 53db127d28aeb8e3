"""The second round of a save: merges the ranks' trees, checks that their boxes cover each tensor, and picks writers."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
import zstandard

from shardckpt.errors import RankError
from shardckpt.format import limits
from shardckpt.format.boxes import Box, Shape, tiles, whole
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.envelope import pack, require_room, unpack
from shardckpt.format.manifest import OPTIMIZER, Role
from shardckpt.format.values import (
    Path,
    Tagged,
    TensorLeaf,
    children,
    decode,
    encode,
    lookup,
    rebuilt,
    replaced,
    tensors_in,
)
from shardckpt.stream.packing import SMALL_BYTES, Part, parts_of
from shardckpt.stream.tensors import Held, Sharing
from shardckpt.text import dotted, shown


class Numbering:
    """Numbers tensors in the order in which the codec meets them. Tied ones share a number."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.paths: list[Path] = []
        self._numbers: dict[int, int] = {}

    def __call__(self, tensor: Any, path: Path) -> int:
        number = self._numbers.setdefault(id(tensor), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(tensor)
            self.paths.append(path)
        return number


class Description:
    """One rank's side. Ranks that run the same program give the same structure, which is then parsed only once."""

    def __init__(self, tree: Any, roles: dict[Path, Role]) -> None:
        self._numbering = numbering = Numbering()
        encoded = encode(tree, numbering), encode({path: tuple(role) for path, role in roles.items()}, numbering)
        tensors: list[Held] = numbering.tensors
        limits.enforce("The number of tensors", len(tensors), limits.TENSORS)
        kinds: dict[Any, int] = {}
        holdings: dict[tuple[Box, ...], int] = {(): 0}
        kind_of = [kinds.setdefault((t.dtype, t.shape, t.device, t.sharing, t.pace), len(kinds)) for t in tensors]
        held = [holdings.setdefault(tuple([box for box, _ in t.parts]), len(holdings)) for t in tensors]
        self.report = {
            "structure": zstandard.compress(pack((*map(pack, encoded), list(kinds), kind_of)), 1),
            "holdings": list(holdings),
            "held": np.array(held, np.uint32).tobytes(),
        }

    def parts(self, plan: dict[str, Any], rank: int) -> Iterator[Part]:
        """The boxes that the plan has this rank write."""
        mine = [{(offset, size) for writer, offset, size in boxes if writer == rank} for _, boxes in plan["layouts"]]
        numbers = plan["numbers"][plan["variants"][rank]]
        for number, tensor, path in zip(numbers, self._numbering.tensors, self._numbering.paths, strict=True):
            for box, source in tensor.parts:
                if box in mine[plan["layout_of"][number]]:
                    yield from parts_of(number, dotted(path), tensor, box, source)


class _Kind(NamedTuple):
    dtype: str
    shape: Shape
    device: str
    sharing: int
    pace: int


class _Merged(NamedTuple):
    tree: bytes
    roles: bytes
    kinds: list[_Kind]  # by tensor number
    numbers: list[list[int]]  # for each structure, the numbers of its tensors


class Planner:
    """The first rank's side. After `plan`, `contents` is that field of the manifest."""

    contents = b""

    def plan(self, reports: list[dict[str, Any]]) -> dict[str, Any]:
        structures: dict[bytes, int] = {}
        variants = [structures.setdefault(report["structure"], len(structures)) for report in reports]
        merged = _merge([unpack(zstandard.decompress(structure)) for structure in structures])
        held = np.zeros((len(merged.kinds), len(reports)), np.uint32)
        columns = [np.array(numbers, np.intp) for numbers in merged.numbers]
        for rank, report in enumerate(reports):
            held[columns[variants[rank]], rank] = np.frombuffer(report["held"], np.uint32)
        layouts, layout_of = _lay_out(merged, held, [report["holdings"] for report in reports])
        tensors = [
            (kind.dtype, layout, kind.device, kind.sharing == Sharing.SHARDED)
            for kind, layout in zip(merged.kinds, layout_of, strict=True)
        ]
        fields = {"tree": merged.tree, "roles": merged.roles, "layouts": pack(layouts), "tensors": pack(tensors)}
        # A msgpack map of four entries, put together from values that are already packed.
        self.contents = b"\x84" + b"".join(pack(name) + value for name, value in fields.items())
        require_room(self.contents)
        return {"layouts": layouts, "layout_of": layout_of, "variants": variants, "numbers": merged.numbers}


def _lay_out(merged: _Merged, held: Any, holdings: list[Any]) -> tuple[list[Any], list[int]]:
    """Gives each box to one of its holders: a large one to the least loaded, a small one to the lowest.

    Small boxes stay together so that a loading rank needs few indexes.
    """
    holders_by_pattern: dict[Any, dict[Box, list[int]]] = {}
    layouts: dict[Any, int] = {}
    loads: dict[Any, list[int]] = {}
    layout_of = [0] * len(merged.kinds)
    sizes = [prod(kind.shape) * ITEMSIZE[kind.dtype] for kind in merged.kinds]
    rows, width = held.tobytes(), held.shape[1] * held.itemsize
    for number in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        kind = merged.kinds[number]
        pattern = (kind.shape, rows[number * width : (number + 1) * width])
        holders = holders_by_pattern.get(pattern)
        if holders is None:
            holders = holders_by_pattern[pattern] = {}
            for rank, holding in enumerate(held[number].tolist()):
                for box in holdings[rank][holding]:
                    holders.setdefault(Box(*box), []).append(rank)
            if not tiles(list(holders), whole(kind.shape)):
                raise _not_covered(merged, number, list(holders))
        turn = 0
        if sizes[number] >= SMALL_BYTES and kind.sharing != Sharing.LOWEST_RANK:
            replicas = tuple(next(iter(holders.values())))
            load = loads.setdefault((kind.pace, replicas), [0] * len(replicas))
            turn = load.index(min(load))
            load[turn] += sizes[number]
        layout_of[number] = layouts.setdefault((pattern, turn), len(layouts))
    described = [
        (pattern[0], [(ranks[turn % len(ranks)], *box) for box, ranks in holders_by_pattern[pattern].items()])
        for pattern, turn in layouts
    ]
    return described, layout_of


class _Slot(TensorLeaf):
    def __init__(self, number: int, kind: _Kind) -> None:
        self.number, self.kind = number, kind
        self.merged_into: _Slot | None = None

    def final(self) -> "_Slot":
        return self if self.merged_into is None else self.merged_into.final()


def _not_covered(merged: _Merged, number: int, boxes: list[Box]) -> RankError:
    tree = decode(unpack(merged.tree), lambda at: _Slot(at, merged.kinds[at]))
    path = next(path for path, slot in tensors_in(tree) if slot.number == number)
    shape = merged.kinds[number].shape
    return RankError(
        f"The ranks' parts of {shown(path)} do not cover its shape {shape} exactly once: they hold "
        f"{sum(box.volume for box in boxes):,} of {prod(shape):,} elements. Every rank that holds a part must call "
        "save (so not with alone=True), and declared offsets must not overlap."
    )


def _merge(structures: list[Any]) -> _Merged:
    kinds = [list(map([_Kind(*kind) for kind in table].__getitem__, kind_of)) for _, _, table, kind_of in structures]
    if len(structures) == 1:
        return _Merged(structures[0][0], structures[0][1], kinds[0], [list(range(len(kinds[0])))])
    slots = [[_Slot(number, kind) for number, kind in enumerate(table)] for table in kinds]
    tree: Any = {}
    roles: dict[Path, Any] = {}
    for (packed_tree, packed_roles, _, _), own in zip(structures, slots, strict=True):
        other, other_roles = (decode(unpack(packed), own.__getitem__) for packed in (packed_tree, packed_roles))
        # Groups are matched by their parameters, since pipeline stages each have a first group.
        groups = {
            at: {tuple(group["params"]): group for group in lookup(other, at)} for at in _group_paths(other_roles)
        }
        tree = _union(tree, replaced(other, groups), ())
        roles = other_roles | roles
    tree = replaced(tree, {at: list(lookup(tree, at).values()) for at in _group_paths(roles)})
    numbering = Numbering()
    packed = pack(encode(tree, lambda slot, path: numbering(slot.final(), path)))
    numbers = [[numbering(slot.final(), ()) for slot in own] for own in slots]
    if any(len(set(own)) < len(own) for own in numbers):
        raise RankError("The ranks disagree about which tensors are tied. Tie them on every rank that has both.")
    return _Merged(packed, pack(encode(roles, numbering)), [slot.kind for slot in numbering.tensors], numbers)


def _group_paths(roles: dict[Path, Any]) -> list[Path]:
    return [(*path, "param_groups") for path, (kind, _) in roles.items() if kind == OPTIMIZER]


def _union(a: Any, b: Any, path: Path) -> Any:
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
    if type(a) is not type(b) or pack(encode(a, Numbering())) != pack(encode(b, Numbering())):
        raise RankError(f"{shown(path)} differs between ranks, and cannot be stored once. Keep the ranks in step.")
    return a
