"""A save's plan: which shards this rank writes. It holds no tensor, address or value, so it can be used again."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from shardckpt.format.index import ShardRecord, index_bytes
from shardckpt.format.manifest import COMPRESSION, Manifest
from shardckpt.saving.agreement import Agreement
from shardckpt.saving.assignment import Assignment, Tables
from shardckpt.saving.description import Description, Structure
from shardckpt.saving.draft import Draft, Outcome
from shardckpt.shards.writing.binding import Binder
from shardckpt.shards.writing.live import LiveShard
from shardckpt.shards.writing.packing import SHARD_BYTES, Origin, PlannedPiece, ShardLayout, pieces_of
from shardckpt.text import dotted


@dataclass(frozen=True)
class SavePlan:
    token: bytes
    agreement: Agreement
    structure: tuple[Structure, Structure]  # of the shared tensors, and of this rank's own
    compress: bool
    shards: tuple[ShardLayout, ...]
    tables: Tables | None  # on the first rank

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def fits(self, description: Description) -> bool:
        return self.structure == (description.shared, description.own)


def assigned_pieces(description: Description, assignment: Assignment, rank: int) -> Iterator[PlannedPiece]:
    """The boxes of shared tensors that fell to this rank, and all of its own tensors."""
    mine = [{(offset, size) for writer, offset, size in boxes if writer == rank} for _, boxes in assignment.layouts]
    numbers = assignment.numberings[assignment.numbering_of[rank]]
    for at, (number, path) in enumerate(zip(numbers, description.shared.path_of, strict=True)):
        tensor = description.tensors[at]
        for part, box in enumerate(tensor.form.boxes):
            if box in mine[assignment.layout_of[number]]:
                yield from pieces_of(number, dotted(path), tensor, Origin(at, part))
    for at, path in enumerate(description.own.path_of, len(numbers)):
        tensor = description.tensors[at]
        for part in range(len(tensor.form.boxes)):
            yield from pieces_of(len(numbers) - 1 - at, f"{dotted(path)}@rank{rank}", tensor, Origin(at, part))


def bind(
    plan: SavePlan,
    description: Description,
    step: int | None,
    contents: bytes,
    binder: Binder,
    unequal: tuple[str, ...] = (),
    own_copies: bool = False,
) -> Draft[LiveShard]:
    """Attaches today's tensors and values to a plan that fits them. Only the first rank has `contents`."""
    requires, partial_kind = (COMPRESSION,) if plan.compress else (), description.partial

    def manifest(outcome: Outcome) -> bytes:
        (sequence, run), indexes, files, metrics, nan, home = outcome
        facts = (step, time.time(), partial_kind, requires, SHARD_BYTES)
        optional = (metrics, nan, home, unequal, own_copies)
        return Manifest(run, sequence, *facts, indexes, files, contents, *optional).to_bytes()

    shards = binder.shards(plan.shards, description.tensors)
    return Draft(shards, partial(indexes_of, plan.shards, description.own_fields), manifest)


def indexes_of(
    layouts: Sequence[ShardLayout], own_fields: dict[str, object], records: Sequence[ShardRecord]
) -> list[bytes]:
    pieces = [[(piece.number, piece.box, piece.length) for piece in layout.pieces] for layout in layouts]
    return [index_bytes(list(zip(records, pieces, strict=True)), own_fields)]
