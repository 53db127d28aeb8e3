"""What a checkpoint offers to DCP: its entries, and their names, dtypes and shapes."""

from shardckpt.checkpoint.view import View
from shardckpt.format import names
from shardckpt.format.boxes import whole
from shardckpt.format.envelope import parsing
from shardckpt.format.trees import ABSENT, replaced
from shardckpt.format.values import TensorLeaf
from shardckpt.frameworks.dcp.entries import Entry, OpaqueTensor, entries_of
from shardckpt.frameworks.dcp.metadata import Outline


def stored_entries(view: View) -> dict[str, Entry]:
    """What is withheld from this rank shows as its first holder had it, so that DCP can plan up to the refusal."""
    stand_ins = {each.path: next((value for _, value in view.all_values(each.path)), ABSENT) for each in view.withheld}
    with parsing(view.checkpoint.folder / names.MANIFEST):
        return entries_of(replaced(view.tree, stand_ins), view.roles)


def outline_of(entries: dict[str, Entry]) -> Outline:
    """A tensor shows as one box, however it was saved. So DCP's plan holds for any checkpoint with this outline."""
    outline: Outline = dict.fromkeys(entries)
    for name, (_, content) in entries.items():
        if isinstance(content, TensorLeaf):
            outline[name] = content.dtype, content.shape, [whole(content.shape)]
        elif isinstance(content, OpaqueTensor):
            outline[name] = content.dtype, content.shape, sorted(content.boxes)
    return outline
