"""A save's plan: which shards this rank writes. It holds no tensor, address or value, so it can be used again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardckpt.format.copies import decode_path
from shardckpt.format.index import ShardRecord, index_bytes
from shardckpt.format.trees import lookup, tensors_in
from shardckpt.format.values import Path
from shardckpt.host.tensors import Held
from shardckpt.saving.plan.assignment import UNNUMBERED, Assignment, Tables
from shardckpt.saving.plan.comparison import Comparison, Duties
from shardckpt.saving.plan.outline import Outline, Structure
from shardckpt.saving.plan.own_part import OwnPart
from shardckpt.shards.writing.packing import Origin, PlannedPiece, ShardLayout, pieces_of
from shardckpt.text import dotted


@dataclass(frozen=True)
class SavePlan:
    token: bytes
    structure: Structure
    duties: Duties
    own_paths: dict[Path, Path]  # of what this rank stores for itself, in the checkpoint and in its own tree
    shards: tuple[ShardLayout, ...]
    unequal: tuple[str, ...]
    packed_codes: frozenset[str]
    comparison: Comparison | None  # these two on the first rank
    tables: Tables | None

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)


def own_paths(assignment: Assignment, rank: int) -> dict[Path, Path]:
    places = assignment.tasks[assignment.tasks_of[rank]].own
    mine = (place for place in places if assignment.sources[place.sources][rank] == rank)
    return {decode_path(place.path): decode_path(place.own_path) for place in mine}


def own_part(outline: Outline, paths: dict[Path, Path], rank: int) -> OwnPart:
    state = outline.state
    return OwnPart(rank, {path: lookup(state.tree, own) for path, own in paths.items()}, state.generators)


def shared_pieces(outline: Outline, assignment: Assignment, rank: int) -> Iterator[PlannedPiece]:
    """The boxes of shared tensors that fell to this rank."""
    mine = [{(offset, size) for writer, offset, size in boxes if writer == rank} for _, boxes in assignment.layouts]
    numbers = assignment.tasks[assignment.tasks_of[rank]].numbers
    for at, (number, (path, tensor)) in enumerate(zip(numbers, tensors_in(outline.state.tree), strict=True)):
        for part, box in enumerate(tensor.form.boxes if number != UNNUMBERED else ()):
            if box in mine[assignment.layout_of[number]]:
                yield from pieces_of(number, dotted(path), tensor, Origin(at, part))


def own_pieces(own: OwnPart, positions: Mapping[Held, int], rank: int) -> Iterator[PlannedPiece]:
    """`positions` are those among the tensors that the shards will be bound to."""
    for at, (tensor, path) in enumerate(own.tensors.items()):
        for part in range(len(tensor.form.boxes)):
            yield from pieces_of(-1 - at, f"{dotted(path)}@rank{rank}", tensor, Origin(positions[tensor], part))


def index_of(layouts: Sequence[ShardLayout], own_fields: dict[str, object], records: Sequence[ShardRecord]) -> bytes:
    pieces = [[(piece.number, piece.box, piece.length) for piece in layout.pieces] for layout in layouts]
    return index_bytes(list(zip(records, pieces, strict=True)), own_fields)
