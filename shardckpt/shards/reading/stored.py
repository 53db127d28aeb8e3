"""Tensors whose bytes are in a checkpoint's shards."""

from typing import Protocol

from shardckpt.format.boxes import Box
from shardckpt.format.index import Piece
from shardckpt.format.manifest import TensorRecord
from shardckpt.format.values import TensorLeaf
from shardckpt.host.workspace import Workspace
from shardckpt.shards.locator import ShardLocator


class PieceSource(Protocol):
    """What reading needs of an open checkpoint."""

    locator: ShardLocator
    workspace: Workspace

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
