"""Keeps the tensors of one stage or slice out of an export, which has to be one whole model."""

from shardckpt.conversion.source import Source
from shardckpt.errors import UsageError
from shardckpt.format.trees import leaves, without
from shardckpt.frameworks.deepspeed.part_names import SLICE, PartName
from shardckpt.text import dotted, log, shown, some_of


def keep_whole_tensors(source: Source) -> None:
    found = {path: name for path, _ in leaves(source.tree) if path and (name := PartName.parse(path[-1]))}
    if slices := dict.fromkeys(shown([name.name]) for name in found.values() if name.kind == SLICE):
        raise UsageError(
            f"The source holds {some_of(slices, 3)} as tensor-parallel slices, and nothing says how they join. Resume "
            "an engine from it whose parameters have a partition_dim, and save that; or convert to a run or a .pt."
        )
    if found:
        copies = dict.fromkeys(shown([name.name]) for name in found.values())
        log.warning("%s differed between stages or slices. The first one's copy is taken.", some_of(copies, 3))
        source.tree = without(source.tree, list(found))
        source.left_out += map(dotted, found)
