"""The first rank's part of a plan: checks that the ranks' boxes cover each tensor, and picks who writes each."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardckpt.errors import RankError
from shardckpt.format.boxes import Box, Shape, tiles, whole
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.envelope import pack, require_room
from shardckpt.host.tensors import Sharing
from shardckpt.ranks.messages import Message
from shardckpt.saving.description import Holdings, Kind
from shardckpt.saving.merging import Merged
from shardckpt.shards.writing.packing import SMALL_BYTES
from shardckpt.text import shown

_Layout = tuple[Shape, list[tuple[int, Shape, Shape]]]  # a tensor's shape, and the writer, offset and size of each box


class Assignment(Message):
    """Which rank writes which box of which tensor."""

    token: bytes  # random, so that ranks can later show that they hold parts of the same plan
    layouts: Sequence[_Layout]
    layout_of: Sequence[int]  # by tensor number
    numberings: Sequence[Sequence[int]]  # each gives the numbers of one rank's tensors
    numbering_of: Sequence[int]  # by rank


@dataclass(frozen=True)
class Tables:
    """The part of a manifest that stays the same while the structure does, and what it was made for."""

    layouts: bytes
    tensors: bytes
    kinds: list[Kind]
    numbers: list[tuple[int, ...]]

    def fit(self, merged: Merged) -> bool:
        # Ranks share their tuples, and comparing each rank's would take long in a large job.
        pairs = {(id(old), id(new)): (old, new) for old, new in zip(self.numbers, merged.numbers, strict=True)}
        return self.kinds == merged.kinds and all(old == new for old, new in pairs.values())

    def contents(self, merged: Merged) -> bytes:
        """That field of the manifest: a msgpack map of four entries, put together from values that are packed."""
        fields = {"tree": merged.tree, "roles": merged.roles, "layouts": self.layouts, "tensors": self.tensors}
        contents = b"\x84" + b"".join(pack(name) + value for name, value in fields.items())
        require_room(contents)
        return contents


def assign(merged: Merged, reports: Sequence[Holdings]) -> tuple[Assignment, Tables]:
    numberings = {id(numbers): numbers for numbers in merged.numbers}
    columns = {key: np.array(numbers, np.intp) for key, numbers in numberings.items()}
    held = np.zeros((len(merged.kinds), len(reports)), np.uint32)
    for rank, report in enumerate(reports):
        held[columns[id(merged.numbers[rank])], rank] = np.frombuffer(report.boxes_of, np.uint32)
    layouts, layout_of = _lay_out(merged, held, reports)
    tensors = [
        (kind.dtype, layout, kind.device, kind.sharing == Sharing.SHARDED)
        for kind, layout in zip(merged.kinds, layout_of, strict=True)
    ]
    positions = {key: at for at, key in enumerate(numberings)}
    numbering_of = [positions[id(numbers)] for numbers in merged.numbers]
    assignment = Assignment(os.urandom(16), layouts, layout_of, list(numberings.values()), numbering_of)
    return assignment, Tables(pack(layouts), pack(tensors), merged.kinds, merged.numbers)


def _lay_out(merged: Merged, held: NDArray[np.uint32], reports: Sequence[Holdings]) -> tuple[list[_Layout], list[int]]:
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
                for box in reports[rank].boxes[holding]:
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


def _not_covered(merged: Merged, number: int, boxes: list[Box]) -> RankError:
    path, shape = merged.path_of(number), merged.kinds[number].shape
    return RankError(
        f"The ranks' parts of {shown(path)} do not cover its shape {shape} exactly once: they hold "
        f"{sum(box.volume for box in boxes):,} of {prod(shape):,} elements. Every rank that holds a part must call "
        "save (so not with alone=True), and declared offsets must not overlap."
    )
