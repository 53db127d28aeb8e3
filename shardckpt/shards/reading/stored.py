"""Tensors whose bytes are in a checkpoint's shards."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from shardckpt.format.boxes import Box, Shape, intersect, whole
from shardckpt.format.index import Piece
from shardckpt.format.manifest import Layout, TensorRecord
from shardckpt.format.values import TensorLeaf
from shardckpt.host.workspace import Workspace
from shardckpt.shards.locator import ShardLocator


class PieceSource(Protocol):
    """What reading needs of an open checkpoint."""

    locator: ShardLocator
    workspace: Workspace

    def read_indexes(self, wanted: Iterable[tuple["StoredTensor", Box]]) -> None: ...

    def pieces(self, tensor: "StoredTensor", box: Box) -> list[tuple[Piece, Box]]: ...


class StoredTensor(TensorLeaf):
    __slots__ = ("checkpoint", "number", "layout", "device", "sharded")

    def __init__(self, checkpoint: PieceSource, number: int, record: TensorRecord) -> None:
        self.checkpoint = checkpoint
        self.number = number
        self.dtype, self.layout, self.device, self.sharded = record
        self.shape = record.layout.shape

    @property
    def boxes(self) -> tuple[Box, ...]:
        """Those that are stored. They cover the shape, unless this is one rank's own part of a split tensor."""
        return tuple(box for _, box in self.layout.boxes)

    def pieces(self, box: Box) -> list[tuple[Piece, Box]]:
        """The pieces that hold `box`, each with its part of it."""
        return self.checkpoint.pieces(self, box)


class Block(NamedTuple):
    """A box of a stored tensor, and the offset at which it lies in a joined one."""

    tensor: StoredTensor
    box: Box
    offset: Shape


class JoinedTensor(StoredTensor):
    """Boxes of stored tensors as one tensor. `blocks` is called for each read, and may read indexes."""

    __slots__ = ("_blocks",)

    def __init__(
        self, like: StoredTensor, layout: Layout, is_split: bool, blocks: Callable[[Box], Iterable[Block]]
    ) -> None:
        super().__init__(like.checkpoint, like.number, TensorRecord(like.dtype, layout, like.device, is_split))
        self._blocks = blocks

    def pieces(self, box: Box) -> list[tuple[Piece, Box]]:
        found = []
        for tensor, source, offset in self._blocks(box):
            if overlap := intersect(Box(offset, source.size), box):
                for piece, region in tensor.pieces(_moved(overlap, offset, source.offset)):
                    moved = piece._replace(box=_moved(piece.box, source.offset, offset))
                    found.append((moved, _moved(region, source.offset, offset)))
        return found


def _moved(box: Box, old: Shape, new: Shape) -> Box:
    return Box(tuple(at - start + to for at, start, to in zip(box.offset, old, new, strict=True)), box.size)


def local_part(tensor: StoredTensor) -> StoredTensor:
    """For one box of a split tensor, that box as a tensor by itself. Any other tensor is returned as it is."""
    if len(tensor.layout.boxes) != 1 or tensor.boxes[0].size == tensor.shape:
        return tensor
    ((rank, box),) = tensor.layout.boxes
    local = whole(box.size)
    return JoinedTensor(tensor, Layout(box.size, ((rank, local),)), False, lambda _: [Block(tensor, box, local.offset)])
