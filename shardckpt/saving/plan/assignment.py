"""The first rank numbers the shared tensors, checks that the ranks' boxes cover each, and picks who writes which."""

import os
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardckpt.errors import RankError
from shardckpt.format.boxes import Box, Shape, tiles, whole
from shardckpt.format.copies import REPLICAS, SHARED, WEIGHTS, Copies, encode_copies, encode_path
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.envelope import pack
from shardckpt.format.manifest import UNEQUAL_NAMES, packed_contents
from shardckpt.format.trees import replaced
from shardckpt.format.values import PER_RANK, Path, encode
from shardckpt.ranks.messages import Message
from shardckpt.saving.plan.comparison import Comparison
from shardckpt.saving.plan.merging import Row, Variant
from shardckpt.saving.plan.outline import Kind, packed
from shardckpt.shards.writing.packing import SMALL_BYTES
from shardckpt.text import shown

_Layout = tuple[Shape, list[tuple[int, Shape, Shape]]]  # a tensor's shape, and the writer, offset and size of each box
UNNUMBERED = -1


class OwnPlace(Message):
    """A subtree that some ranks store for themselves."""

    path: Any  # encoded
    own_path: Any  # the same, in the rank's own tree
    sources: int  # a position in Assignment.sources


class Tasks(Message):
    """For the ranks of one variant."""

    numbers: Sequence[int]  # for each of their tensors, that of the shared tensor whose boxes they may have to write
    own: Sequence[OwnPlace]


class Assignment(Message):
    """Which rank writes which box of which tensor."""

    token: bytes  # random, so that ranks can later show that they hold parts of the same plan
    layouts: Sequence[_Layout]
    layout_of: Sequence[int]  # by tensor number
    sources: Sequence[Sequence[int]]
    tasks: Sequence[Tasks]
    tasks_of: Sequence[int]  # by rank
    unequal: tuple[str, ...]  # a few of the weights whose copies differ


class Tables(NamedTuple):
    """A manifest's contents without the plain values, which stays the same from save to save."""

    copies: dict[Path, Copies]
    tree: list[bytes]  # packed, and cut where each value goes
    values: list[tuple[int, int]]  # for each cut: the rank that sends the value, and its position in what that sends
    fields: dict[str, bytes]  # the others, packed

    def contents(self, values_by_rank: Sequence[Sequence[bytes]]) -> bytes:
        parts = [b""] * (2 * len(self.tree) - 1)
        parts[::2] = self.tree
        parts[1::2] = [values_by_rank[rank][position] for rank, position in self.values]
        return packed_contents({"tree": b"".join(parts), **self.fields})


def assign(comparison: Comparison, copies: dict[Path, Copies]) -> tuple[Assignment, Tables]:
    merged, numbering = comparison.merged, _Numbering(comparison, copies)
    unshared = {path: PER_RANK for path, each in copies.items() if SHARED not in each.sources}
    tree = pack(encode(replaced(merged.tree, unshared), numbering.number_of))
    layouts, layout_of = _lay_out(comparison, numbering)
    kinds = zip(numbering.kinds, layout_of, strict=True)
    fields = {
        "roles": packed(merged.roles),
        "layouts": pack(layouts),
        "tensors": pack([(kind.dtype, layout, kind.device, kind.is_split) for kind, layout in kinds]),
        "copies": pack(encode_copies(copies)),
    }
    tables = Tables(copies, tree.split(numbering.gap), _senders(comparison, numbering.values), fields)
    sources: dict[tuple[int, ...], int] = {}
    tasks = {variant: _tasks(comparison, variant, numbering, copies, sources) for variant in merged.variants}
    positions = {variant: at for at, variant in enumerate(tasks)}
    tasks_of = [positions[variant] for variant in merged.variant_of]
    token, unequal = os.urandom(16), unequal_weights(copies)
    return Assignment(token, layouts, layout_of, list(sources), list(tasks.values()), tasks_of, unequal), tables


def unequal_weights(copies: dict[Path, Copies]) -> tuple[str, ...]:
    """A few names, for display."""
    names = sorted(shown(path) for path, each in copies.items() if each.differ and _is_unexpected(path, each.kind))
    return tuple(names[:UNEQUAL_NAMES])


def _is_unexpected(path: Path, kind: str) -> bool:
    """Optimizer state that goes by position is another parameter's on each pipeline stage."""
    is_by_position = any(key == "state" and type(position) is int for key, position in pairwise(path))
    return kind == REPLICAS or (kind == WEIGHTS and not is_by_position)


class _Numbering:
    """Numbers the shared tensors in the order in which the codec meets them. Tied ones share a number."""

    def __init__(self, comparison: Comparison, copies: dict[Path, Copies]) -> None:
        self._comparison, self._copies = comparison, copies
        self._marker = os.urandom(16)
        self.gap = pack(("tensor", self._marker))  # what the packed tree has in the place of each value
        self.values: list[Row] = []
        self.rows: list[Row] = []  # by number, the row whose holders write it
        self.kinds: list[Kind] = []
        self._numbers: dict[tuple[Variant, int], int] = {}
        self._has_ties = any(type(variant.ties) is not range for variant in comparison.merged.variants)

    def number_of(self, row: Row, _: Path) -> Any:
        if row.kind is None:
            self.values.append(row)
            return self._marker
        if not self._has_ties:
            return self._new_number(row, row.kind)
        first = self._comparison.merged.variant_of[self._comparison.holding_of[row.number].first]
        keys = {variant: (variant, variant.ties[at]) for variant, at in row.positions.items()}
        number = self._numbers.get(keys[first])
        # The boxes of a split tensor come from several ranks, all of which must have the tie.
        if number is None or (row.kind.is_split and any(self._numbers.get(key) != number for key in keys.values())):
            number = self._new_number(row, row.kind)
        for key in (keys[first],) if self.unequal_copies_of(row) else keys.values():
            self._numbers.setdefault(key, number)
        return number

    def _new_number(self, row: Row, kind: Kind) -> int:
        self.rows.append(row)
        self.kinds.append(kind)
        return len(self.rows) - 1

    def unequal_copies_of(self, row: Row) -> Copies | None:
        copies = self._copies.get(self._comparison.merged.units[row.unit].path) if self._copies else None
        return copies if copies and copies.differ else None

    def writers(self) -> NDArray[np.uint32]:
        """`Comparison.held` by number, without the ranks that have other values."""
        held = self._comparison.held[[row.number for row in self.rows]]
        for number, row in enumerate(self.rows):
            if copies := self.unequal_copies_of(row):
                held[number, np.array(copies.sources) != SHARED] = 0
        return held


def _senders(comparison: Comparison, values: list[Row]) -> list[tuple[int, int]]:
    sent = [{at: place for place, at in enumerate(duties.shared_values)} for duties in comparison.duties]
    senders = []
    for row in values:
        rank = comparison.holding_of[row.number].first
        senders.append((rank, sent[comparison.duties_of[rank]][row.positions[comparison.merged.variant_of[rank]]]))
    return senders


def _tasks(
    comparison: Comparison,
    variant: Variant,
    numbering: _Numbering,
    copies: dict[Path, Copies],
    sources: dict[tuple[int, ...], int],
) -> Tasks:
    number_of = {row.number: number for number, row in enumerate(numbering.rows)}
    own = []
    for unit in comparison.merged.units if copies else ():
        if variant in unit.nodes and (found := copies.get(unit.path)) and found.differ:
            own_path = encode_path(unit.own_paths.get(variant, unit.path))
            own.append(OwnPlace(encode_path(unit.path), own_path, sources.setdefault(found.sources, len(sources))))
    return Tasks([number_of.get(row, UNNUMBERED) for row in variant.tensor_rows], own)


def _lay_out(comparison: Comparison, numbering: _Numbering) -> tuple[list[_Layout], list[int]]:
    """Gives each box to one of its holders: a large one to the least loaded, a small one to the lowest.

    Small boxes stay together so that a loading rank needs few indexes.
    """
    kinds, held = numbering.kinds, numbering.writers()
    holders_by_pattern: dict[Any, dict[Box, list[int]]] = {}
    layouts: dict[Any, int] = {}
    loads: dict[Any, list[int]] = {}
    layout_of = [0] * len(kinds)
    sizes = [prod(kind.shape) * ITEMSIZE[kind.dtype] for kind in kinds]
    for number in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        kind = kinds[number]
        pattern = (kind.shape, held[number].tobytes())
        if pattern not in holders_by_pattern:
            holders_by_pattern[pattern] = _holders_by_box(comparison, numbering.rows[number], held[number])
        turn = 0
        if sizes[number] >= SMALL_BYTES:
            replicas = tuple(next(iter(holders_by_pattern[pattern].values())))
            load = loads.setdefault((kind.pace, replicas), [0] * len(replicas))
            turn = load.index(min(load))
            load[turn] += sizes[number]
        layout_of[number] = layouts.setdefault((pattern, turn), len(layouts))
    described = [
        (pattern[0], [(ranks[turn % len(ranks)], *box) for box, ranks in holders_by_pattern[pattern].items()])
        for pattern, turn in layouts
    ]
    return described, layout_of


def _holders_by_box(comparison: Comparison, row: Row, held: NDArray[np.uint32]) -> dict[Box, list[int]]:
    assert row.kind
    shape = row.kind.shape
    holders: dict[Box, list[int]] = {}
    for rank, share in enumerate(held.tolist()):
        for box in comparison.shares[rank][share - 1].boxes if share else ():
            holders.setdefault(box, []).append(rank)
    if not tiles(list(holders), whole(shape)):
        name = shown(comparison.merged.units[row.unit].path)
        raise RankError(
            f"The ranks' parts of {name} do not cover its shape {shape} exactly once: they hold "
            f"{sum(box.volume for box in holders):,} of {prod(shape):,} elements. Every rank that holds "
            "a part must call save (so not with alone=True), and declared offsets must not overlap."
        )
    return holders
