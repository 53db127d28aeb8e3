"""The rule for copies, as a reader meets it. docs/many-ranks.md has it as a table."""

from collections.abc import Collection, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

from shardckpt.checkpoint.older import remark_on_lost_copies
from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.checkpoint.unpacking import Wants, with_bulk_unpacked
from shardckpt.errors import DamagedError, MismatchError, NotFoundError, UsageError
from shardckpt.format import bulk
from shardckpt.format.boxes import Box, cover_the_same, intersect, tiles, whole
from shardckpt.format.copies import INTERCHANGEABLE, MARKED, NOT_HELD, REPLICAS, SHARED, WEIGHTS, Copies
from shardckpt.format.manifest import Layout
from shardckpt.format.trees import ABSENT, lookup, replaced, tensors_in
from shardckpt.format.values import Path, TensorLeaf, Tree
from shardckpt.shards.reading.stored import Block, JoinedTensor, StoredTensor
from shardckpt.text import log, shown, some_of

_AS_IT_IS = object()  # in the place of a value, where the shared tree has the right one


class Reader(NamedTuple):
    """Who is reading. The default is a reader outside any job."""

    rank: int = 0
    ranks: int = 0
    chosen: int | None = None  # the caller's rank=
    split_otherwise: Collection[int] = ()  # positions among the copies, of those that some rank now splits otherwise


class Withheld(TensorLeaf):
    """Stands where the rule gives this reader nothing. It passes for a tensor, so that no export leaves it out."""

    __slots__ = ("path", "reason", "is_missing")

    def __init__(self, path: Path, reason: str, is_missing: bool, like: Tree) -> None:
        self.dtype, self.shape = (like.dtype, like.shape) if isinstance(like, TensorLeaf) else ("uint8", (1,))
        self.path, self.reason = path, reason
        self.is_missing = is_missing  # the layout is the same, and only other ranks had it

    def refusal(self) -> MismatchError:
        return MismatchError(f"{shown(self.path)}: {self.reason}, or with `convert --rank`.")

    def read_into(self, *_: Any) -> None:
        raise self.refusal()


class View:
    """`tree` has one value at each path: this reader's, or a Withheld. It also has the keys that only others had."""

    def __init__(
        self, checkpoint: OpenCheckpoint, reader: Reader, skip_damaged: bool = False, wants: Wants = lambda _: True
    ) -> None:
        self.checkpoint, self.roles = checkpoint, checkpoint.roles
        self._reader, self._skip_damaged = reader, skip_damaged
        self._unpacked = partial(with_bulk_unpacked, checkpoint, wants=wants, skip_damaged=skip_damaged)
        self._shared = checkpoint.tree
        if bulk.FEATURE in checkpoint.manifest.requires:
            self._shared = self._unpacked(checkpoint.tree, ())
        self.rank = _rank_to_read(checkpoint, reader)  # the writer whose copies it gets, or None
        self.withheld: list[Withheld] = []
        self.keys_of_others: dict[Path, dict[Any, str]] = {}  # by branch, each with the kind of its copies
        self.split_otherwise: set[int] = set()  # what `note_read` has found
        self._paths_of_others: set[Path] = set()
        self._drifted: list[Path] = []
        self._held: dict[StoredTensor, list[tuple[int, tuple[Box, ...]]]] = {}
        self._joined: dict[tuple[Any, ...], StoredTensor] = {}
        from_the_top = sorted(enumerate(checkpoint.copies.items()), key=lambda entry: len(entry[1][0]))
        changes = {path: self._resolved(position, path, copies) for position, (path, copies) in from_the_top}
        self.tree = replaced(self._shared, {path: new for path, new in changes.items() if new is not _AS_IT_IS})

    @property
    def remarks(self) -> list[str]:
        """What the reader should know of the values that it gets."""
        folder, remarks = self.checkpoint.folder, []
        if self._drifted:
            names = some_of(map(shown, self._drifted), 3)
            remarks.append(
                f"{names} had drifted apart between the ranks that saved {folder}. The first rank's copy is taken."
            )
        if lost := remark_on_lost_copies(self.checkpoint.manifest):
            remarks.append(f"{folder} {lost}")
        return remarks

    def _resolved(self, position: int, path: Path, copies: Copies) -> Tree:
        rank = None if position in self._reader.split_otherwise else self.rank
        if rank is not None:
            if not copies.differ and copies.sources[rank] == SHARED:
                return _AS_IT_IS
            if (value := self.value_of(rank, path)) is not ABSENT:
                self._expect_reads(position, value, copies, rank)
                return value
            self._note_as_of_others(path, copies.kind)
            if self._reader.chosen is not None and self._names_collide:
                return ABSENT  # what else another stage has is not this one's either
        if not copies.differ and copies.kind != MARKED:
            return _AS_IT_IS
        if copies.kind in INTERCHANGEABLE:
            return self._first_holders(path, copies)
        like = lookup(self.checkpoint.tree, path)
        self.withheld.append(Withheld(path, self._reason(copies.kind, rank), rank is not None, like))
        return self.withheld[-1]

    def _first_holders(self, path: Path, copies: Copies) -> Tree:
        if copies.kind == REPLICAS:
            self._drifted.append(path)
        if SHARED in copies.sources:
            return _AS_IT_IS
        return next((value for _, value in self.all_values(path)), ABSENT)

    @cached_property
    def _names_collide(self) -> bool:
        return any(each.kind == WEIGHTS and each.differ for each in self.checkpoint.copies.values())

    def _note_as_of_others(self, path: Path, kind: str) -> None:
        """Only the topmost such key is noted: a rank that asks for it by name gets all that is below."""
        if path and not any(path[:end] in self._paths_of_others for end in range(len(path))):
            self._paths_of_others.add(path)
            self.keys_of_others.setdefault(path[:-1], {})[path[-1]] = kind

    def withhold(self, path: Path) -> Withheld:
        """For something that the target says belongs to one rank, where this reader has none."""
        return Withheld(path, self._reason(MARKED, None), False, None)

    def _reason(self, kind: str, rank: int | None) -> str:
        saved, now = self.checkpoint.ranks, self._reader.ranks
        if rank is not None:
            return "not loaded, since each rank saved its own and this one had none"
        cause = "it belongs to one rank"
        if kind == WEIGHTS:
            cause = (
                "it differs between ranks that are not known to be replicas, as pipeline stages with the same names do"
            )
        if now == saved:
            cause += ", and is now split otherwise"
        elif now:
            cause += f", and the world size was {saved} and is now {now}"
        return f"{cause}. Choose whose copy to take with rank="

    def value_of(self, rank: int, path: Path) -> Tree:
        """What that rank had at a path of the copies, or ABSENT. Of a split tensor, it is all of that rank's copy."""
        copies = self.checkpoint.copies[path]
        value = self._stored_for(rank, path, copies)
        if copies.parts is None or value is ABSENT:
            return value
        if not isinstance(value, StoredTensor):
            raise DamagedError(f"{self.checkpoint.folder} is malformed: a copy of {shown(path)} is no tensor.")
        return self._whole_copy(value, path, copies, copies.parts[rank].copy)

    def all_values(self, path: Path) -> Iterator[tuple[int, Tree]]:
        """Each holder, with what it had."""
        for rank in self.checkpoint.copies[path].holders:
            if (value := self.value_of(rank, path)) is not ABSENT:
                yield rank, value

    def _stored_for(self, rank: int, path: Path, copies: Copies) -> Tree:
        source = copies.sources[rank]
        if source in (NOT_HELD, SHARED):
            return lookup(self._shared, path) if source == SHARED else ABSENT
        try:
            return self._unpacked(self.checkpoint.own_values(source).get(path, ABSENT), path)
        except DamagedError as error:
            if not self._skip_damaged:
                raise
            log.warning("Left out %s of rank %d: %s", shown(path), rank, error)
            return ABSENT

    def _whole_copy(self, value: StoredTensor, path: Path, copies: Copies, copy: int) -> StoredTensor:
        """Only the indexes of those partners are read whose boxes are asked for."""
        assert copies.parts
        key = (value, copy)  # so that tied tensors stay tied
        if key not in self._joined:
            boxes = [(rank, box) for rank, part in enumerate(copies.parts) if part.copy == copy for box in part.boxes]
            shared = lookup(self.checkpoint.tree, path)
            if isinstance(shared, StoredTensor) and not tiles([box for _, box in boxes], whole(value.shape)):
                own = [box for _, box in boxes]
                boxes += [(SHARED, box) for box in shared.boxes if not any(intersect(box, each) for each in own)]
            blocks = partial(_blocks, self.checkpoint, path, boxes, value)
            self._joined[key] = JoinedTensor(value, Layout(value.shape, tuple(boxes)), True, blocks)
        return self._joined[key]

    def _expect_reads(self, position: int, value: Tree, copies: Copies, rank: int) -> None:
        for _, tensor in tensors_in(value):
            boxes = tensor.boxes if copies.parts is None else copies.parts[rank].boxes
            self._held.setdefault(tensor, []).append((position, boxes))

    def is_own(self, tensor: TensorLeaf) -> bool:
        """Whether other ranks had another tensor in its place."""
        return tensor in self._held

    def note_read(self, tensor: TensorLeaf, boxes: Collection[Box]) -> None:
        """A load says which boxes it takes. A rank's own values suit only the boxes that it held."""
        if self._reader.chosen is None and isinstance(tensor, StoredTensor):
            for position, held in self._held.get(tensor, ()):
                if held and not cover_the_same(held, list(boxes)):
                    self.split_otherwise.add(position)

    def differs_within(self, path: Path) -> bool:
        """Whether the ranks differed anywhere under this path. The answer is the same on all ranks."""
        return path in self._above_copies

    @cached_property
    def _above_copies(self) -> set[Path]:
        return {path[:end] for path in self.checkpoint.copies for end in range(len(path) + 1)}


def _rank_to_read(checkpoint: OpenCheckpoint, reader: Reader) -> int | None:
    if reader.chosen is None:
        return reader.rank if reader.ranks == checkpoint.ranks else None
    if type(reader.chosen) is not int:
        raise UsageError(f"rank is the number of a rank that saved, not {reader.chosen!r}.")
    if reader.chosen not in range(checkpoint.ranks):
        raise NotFoundError(
            f"{checkpoint.folder} was saved by {checkpoint.ranks} ranks, so it has no rank {reader.chosen}."
        )
    return reader.chosen


def _blocks(
    checkpoint: OpenCheckpoint, path: Path, boxes: list[tuple[int, Box]], like: StoredTensor, wanted: Box
) -> Iterator[Block]:
    sources, found = checkpoint.copies[path].sources, []
    for rank, box in boxes:
        if overlap := intersect(box, wanted):
            source = SHARED if rank == SHARED else sources[rank]
            tensor = lookup(checkpoint.tree, path) if source < 0 else checkpoint.own_values(source).get(path)
            if isinstance(tensor, StoredTensor) and (tensor.dtype, tensor.shape) == (like.dtype, like.shape):
                found.append(overlap)
                yield Block(tensor, box, box.offset)
    if wanted.volume and not tiles(found, wanted):
        raise MismatchError(
            f"The ranks' parts of {shown(path)} make up no whole tensor. It loads where it is split alike."
        )
