"""What a checkpoint offers to DCP: its entries, and their names, dtypes and shapes."""

from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.format import names
from shardckpt.format.boxes import whole
from shardckpt.format.envelope import parsing
from shardckpt.format.values import TensorLeaf
from shardckpt.loading.selection import whole_tree, with_one_replica
from shardckpt.state.dcp_entries import Entry, OpaqueTensor, entries_of
from shardckpt.state.dcp_metadata import Outline


def stored_entries(checkpoint: OpenCheckpoint, rank: int, ranks: int) -> tuple[dict[str, Entry], list[str]]:
    """With this rank's own values, if as many ranks saved it. It also returns what to warn of."""
    is_alike = checkpoint.ranks == ranks
    tree, remarks = (whole_tree(checkpoint, rank), []) if is_alike else with_one_replica(checkpoint, None)
    with parsing(checkpoint.folder / names.MANIFEST):
        return entries_of(tree, checkpoint.roles), remarks


def outline_of(entries: dict[str, Entry]) -> Outline:
    """A tensor shows as one box, however it was saved. So DCP's plan holds for any checkpoint with this outline."""
    outline: Outline = dict.fromkeys(entries)
    for name, (_, content) in entries.items():
        if isinstance(content, TensorLeaf):
            outline[name] = content.dtype, content.shape, [whole(content.shape)]
        elif isinstance(content, OpaqueTensor):
            outline[name] = content.dtype, content.shape, sorted(content.boxes)
    return outline
