"""Reads a saved tree into new, whole tensors on the CPU."""

from typing import Any

from shardckpt.format.boxes import whole
from shardckpt.format.values import map_leaves, tensors_in, without
from shardckpt.run.verify import reasons_lost
from shardckpt.state.leaves import untagged
from shardckpt.state.saved_trees import attach_module_versions
from shardckpt.stream.lazy import Scatter
from shardckpt.stream.reader import Damage
from shardckpt.stream.stored import OpenCheckpoint, StoredTensor
from shardckpt.stream.tensors import Request, allocate
from shardckpt.stream.workers import ProgressCallback
from shardckpt.text import log, shown, some_of


def materialize(checkpoint: OpenCheckpoint, tree: Any, skip_damaged: bool, progress: ProgressCallback | None) -> Any:
    named = list(tensors_in(tree))
    stored = {id(tensor): tensor for _, tensor in named if not (skip_damaged and reasons_lost(tensor, []))}
    requests = {key: Request(t, whole(t.shape), allocate(t.dtype, t.shape)) for key, t in stored.items()}
    scatter = Scatter(checkpoint, list(requests.values()))
    damage: list[Damage] = []
    if not skip_damaged:
        checkpoint.require(shard.name for shard in scatter.wanted)
    scatter.run(progress, damage if skip_damaged else None)
    if skip_damaged and (lost := [path for path, tensor in named if reasons_lost(tensor, damage)]):
        log.warning("Left out of %s as damaged: %s.", checkpoint.folder, some_of(map(shown, lost), 100))
        tree = without(tree, lost)
    tree = untagged(
        map_leaves(tree, lambda leaf, _: requests[id(leaf)].out if isinstance(leaf, StoredTensor) else leaf)
    )
    attach_module_versions(tree, checkpoint.roles)
    return tree
