"""The first rank finds the holders of each row, says what they are to digest, and sees whose copies differ."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardckpt.format.boxes import Box, Shape, tiles, whole
from shardckpt.format.copies import BUFFERS, MARKED, NOT_HELD, REPLICAS, SHARED, VALUES, WEIGHTS, Copies, Part
from shardckpt.format.values import Path
from shardckpt.ranks.messages import Message
from shardckpt.saving.plan.merging import Merged, Nodes, Row, Unit
from shardckpt.saving.plan.outline import Holdings, Kind, Share, Style

_NOBODY = -1
_ODD = np.uint64(0x9E3779B97F4A7C15)  # spreads small numbers over a digest's bits


class Duties(Message):
    """What one rank sends in each save, as positions among its tensors and values."""

    tensors: Sequence[int]  # to digest
    on_the_host: Sequence[int]  # those of them that another holder has on another kind of device
    values: Sequence[int]  # to digest
    shared_values: Sequence[int]  # to send as they are, since it is their first holder


class Survey(Message):
    duties: Sequence[Duties]  # each distinct one
    duties_of: Sequence[int]  # by rank


class Holding:
    """Who holds which boxes of a row. Most rows share this with many others."""

    def __init__(self, shares: dict[int, Share], shape: Shape | None, ranks: int) -> None:
        """`shape` is None for a plain value."""
        self.shares = shares
        self.rows: list[int] = []
        in_order = sorted(shares, key=lambda rank: (shares[rank].copy, rank))
        self.first = in_order[0]
        first_with: dict[tuple[Box, ...], int] = {}
        self.alike = np.full(ranks, _NOBODY)  # for each holder, the first with the same boxes
        for rank in in_order:
            has_nothing = shape is not None and not shares[rank].boxes
            self.alike[rank] = rank if has_nothing else first_with.setdefault(shares[rank].boxes, rank)
        counts = np.bincount(self.alike[in_order], minlength=ranks)
        self.compared = np.array([rank for rank in in_order if counts[self.alike[rank]] > 1], np.intp)
        self.cut_otherwise = [] if shape is None else self._cut_otherwise(first_with, shape)

    def _cut_otherwise(self, first_with: dict[tuple[Box, ...], int], shape: Shape) -> list[int]:
        """The holders whose boxes are not those of the first copy, where that is whole without them."""
        first_copy = self.shares[self.first].copy
        others = {boxes for boxes, rank in first_with.items() if self.shares[rank].copy != first_copy}
        if not others or not tiles([box for boxes in first_with.keys() - others for box in boxes], whole(shape)):
            return []
        return [rank for rank, share in self.shares.items() if share.boxes in others]

    @cached_property
    def are_replicas(self) -> bool:
        groups = {share.replica_group for share in self.shares.values()}
        return len(groups) == 1 and None not in groups


class Comparison:
    """It lasts as long as the ranks' structures stay the same."""

    def __init__(self, reports: Sequence[Holdings]) -> None:
        self.merged = merged = Merged(reports)
        self._ranks = len(reports)
        self._kind_of_values = BUFFERS if reports[0].values_are_replicas else VALUES
        self.shares = [[_as_sent(*share) for share in report.shares] for report in reports]
        # By row and rank: 0 where it lacks the row, and otherwise 1 more than the position of its share.
        self.held = np.zeros((len(merged.rows), len(reports)), np.uint32)
        for variant in merged.variants:
            tensor_rows, value_rows = np.array(variant.tensor_rows, np.intp), np.array(variant.value_rows, np.intp)
            for rank in variant.ranks:
                self.held[tensor_rows, rank] = np.frombuffer(reports[rank].share_of, np.uint32) + 1
                self.held[value_rows, rank] = 1
        self._holdings: dict[tuple[Shape | None, bytes], Holding] = {}
        self.holding_of = list(map(self._holding, merged.rows))
        self._unrelated = self._units_with_unrelated_tensors()
        self._parts: dict[tuple[Holding, ...], tuple[Part, ...]] = {}
        self.duties: list[Duties] = []
        self._digested_rows: list[NDArray[np.intp]] = []
        self.duties_of = self._share_out_duties()

    def _holding(self, row: Row) -> Holding:
        held = self.held[row.number]
        shape = row.kind.shape if row.kind else None
        key = (shape, held.tobytes())
        if key not in self._holdings:
            shares = {
                rank: self.shares[rank][at - 1] if row.kind else Share((), 0, None)
                for rank, at in enumerate(held.tolist())
                if at
            }
            self._holdings[key] = Holding(shares, shape, self._ranks)
        self._holdings[key].rows.append(row.number)
        return self._holdings[key]

    def _units_with_unrelated_tensors(self) -> set[int]:
        rows = self.merged.rows
        found: set[int] = set()
        for variant in self.merged.variants if self._ranks > 1 else ():
            pairs = zip(variant.kinds, variant.tensor_rows, strict=True)
            found.update(rows[row].unit for kind, row in pairs if kind.are_unrelated)
        return found

    def _share_out_duties(self) -> list[int]:
        rows = self.merged.rows
        is_digested = np.zeros((self._ranks, len(rows)), bool)
        for holding in self._holdings.values():
            is_digested[np.ix_(holding.compared, np.array(holding.rows))] = True
        is_digested[:, [row.number for row in rows if row.unit in self._unrelated]] = False
        first_holder = np.array([holding.first for holding in self.holding_of], np.intp)
        is_on_unlike_devices = np.array([_is_on_unlike_devices(row) for row in rows], bool)
        duties_of = [0] * self._ranks
        numbers: dict[tuple[object, ...], int] = {}
        for variant in self.merged.variants:
            tensor_rows, value_rows = np.array(variant.tensor_rows, np.intp), np.array(variant.value_rows, np.intp)
            for rank in variant.ranks:
                tensors, values = is_digested[rank, tensor_rows], is_digested[rank, value_rows]
                masks = tensors, tensors & is_on_unlike_devices[tensor_rows], values, first_holder[value_rows] == rank
                key = (variant, *(mask.tobytes() for mask in masks))
                if key not in numbers:
                    numbers[key] = len(self.duties)
                    self.duties.append(Duties(*(np.flatnonzero(mask).tolist() for mask in masks)))
                    self._digested_rows.append(np.concatenate((tensor_rows[tensors], value_rows[values])))
                duties_of[rank] = numbers[key]
        return duties_of

    def copies(self, digests: Sequence[bytes]) -> dict[Path, Copies]:
        """Where the ranks do not all have the same. It takes each rank's digests, in the order of its duties."""
        if self._ranks == 1:
            return {}
        # What nobody else has is not digested, and equals nothing.
        table = np.repeat(np.arange(self._ranks, dtype=np.uint64)[:, None], len(self.merged.rows), axis=1)
        for rank, data in enumerate(digests):
            table[rank, self._digested_rows[self.duties_of[rank]]] = np.frombuffer(data, np.uint64)
        units = self.merged.units
        unequal = {units[at].path: self._unequal(at, table) for at in sorted(self._units_that_differ(table))}
        return self._of_some | unequal

    def _units_that_differ(self, table: NDArray[np.uint64]) -> set[int]:
        found = self._unrelated | self._clashes
        for holding in self._holdings.values():
            rows = np.array(holding.rows)
            if not holding.cut_otherwise:
                theirs = table[np.ix_(holding.compared, rows)]
                firsts = table[np.ix_(holding.alike[holding.compared], rows)]
                rows = rows[(theirs != firsts).any(axis=0)]
            found.update(self.merged.rows[row].unit for row in rows.tolist())
        return found

    @cached_property
    def _clashes(self) -> set[int]:
        return {at for at, unit in enumerate(self.merged.units) if unit.is_clash}

    def _unequal(self, number: int, table: NDArray[np.uint64]) -> Copies:
        unit = self.merged.units[number]
        holders = np.array(sorted(rank for variant in unit.nodes for rank in variant.ranks))
        sources = np.full(self._ranks, NOT_HELD)
        if number in self._unrelated:
            sources[holders] = holders
            return Copies(MARKED, tuple(sources.tolist()), self._parts_of(unit))
        _, lowest, group_of = np.unique(self._keys(unit, table)[holders], return_index=True, return_inverse=True)
        sources[holders] = holders[lowest[group_of]]
        if unit.is_leaf:
            (row,) = self._rows_of(unit.nodes)
            holding = self.holding_of[row]
            sharing = np.setdiff1d(holders, holding.cut_otherwise)
            sources[sharing[table[sharing, row] == table[holding.alike[sharing], row]]] = SHARED
        return Copies(self._kind_of(unit), tuple(sources.tolist()), self._parts_of(unit))

    def _keys(self, unit: Unit, table: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """By rank. Equal for holders that have the same boxes with the same values, in every row of the unit."""
        keys = np.zeros(self._ranks, np.uint64)
        for number, (variant, node) in enumerate(unit.nodes.items()):
            ranks = variant.ranks
            keys[ranks] = number if unit.is_clash else 0
            for row in variant.rows_of(node):
                boxes = self.holding_of[row].alike[ranks].astype(np.uint64)
                keys[ranks] = (keys[ranks] * _ODD + boxes) * _ODD + table[ranks, row]
        return keys

    def _rows_of(self, nodes: Nodes) -> list[int]:
        return list(dict.fromkeys(row for variant, node in nodes.items() for row in variant.rows_of(node)))

    def _kind_of(self, unit: Unit) -> str:
        kinds = {kind.copies for kind in _tensor_kinds(unit.nodes)}
        if MARKED in kinds:
            return MARKED
        if all(node.style == Style.OBJECT for node in unit.nodes.values()):
            return self._kind_of_values
        if WEIGHTS in kinds:
            rows = [row for row in self._rows_of(unit.nodes) if self.merged.rows[row].kind]
            are_replicas = not unit.is_clash and all(self.holding_of[row].are_replicas for row in rows)
            return REPLICAS if are_replicas else WEIGHTS
        return BUFFERS if kinds == {BUFFERS} else self._kind_of_values

    def _parts_of(self, unit: Unit) -> tuple[Part, ...] | None:
        """None unless it is one split tensor."""
        is_one_tensor = all(node.shell is None and node.tensors for node in unit.nodes.values())
        if not is_one_tensor or not any(kind.is_split for kind in _tensor_kinds(unit.nodes)):
            return None
        holdings = tuple(self.holding_of[row] for row in self._rows_of(unit.nodes))
        if holdings not in self._parts:
            self._parts[holdings] = _parts(holdings, self._ranks)
        return self._parts[holdings]

    @cached_property
    def _of_some(self) -> dict[Path, Copies]:
        found = {}
        for path, nodes in self.merged.of_some.items():
            kinds = {kind.copies for kind in _tensor_kinds(nodes)}
            is_in_a_role = any(path[:end] in self.merged.roles for end in range(len(path) + 1))
            kind = WEIGHTS if is_in_a_role or kinds - {VALUES, MARKED} else VALUES
            found[path] = Copies(kind, self._shared_by(nodes))
        for unit in self.merged.units:
            # What is marked goes to no other rank, even where it lies in something that a rank asks for by name.
            if len(unit.nodes) < len(self.merged.variants) and any(
                each.copies == MARKED for each in _tensor_kinds(unit.nodes)
            ):
                found[unit.path] = Copies(MARKED, self._shared_by(unit.nodes))
        return found

    def _shared_by(self, nodes: Nodes) -> tuple[int, ...]:
        return tuple(SHARED if variant in nodes else NOT_HELD for variant in self.merged.variant_of)


def _as_sent(boxes: Sequence[Box], copy: int, replica_group: int | None) -> Share:
    """On the wire, named tuples have become plain ones."""
    return Share(tuple(Box(*box) for box in boxes), copy, replica_group)


def _tensor_kinds(nodes: Nodes) -> set[Kind]:
    return {kind for variant, node in nodes.items() for kind in variant.kinds[node.tensors.start : node.tensors.stop]}


def _is_on_unlike_devices(row: Row) -> bool:
    if row.kind is None or len(row.positions) == 1:
        return False
    return len({variant.kinds[at].device for variant, at in row.positions.items()}) > 1


def _parts(holdings: Sequence[Holding], ranks: int) -> tuple[Part, ...]:
    """Where no framework says which ranks make up a copy, the second holder of each box is of the second."""
    parts = [Part(0, ())] * ranks
    numbers: dict[tuple[int, int, int], int] = {}
    for at, holding in enumerate(holdings):
        seen: Counter[tuple[int, tuple[Box, ...]]] = Counter()
        for rank, (boxes, copy, _) in holding.shares.items():
            parts[rank] = Part(numbers.setdefault((at, copy, seen[copy, boxes]), len(numbers)), boxes)
            seen[copy, boxes] += bool(boxes)
    return tuple(parts)
