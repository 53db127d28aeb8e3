"""One of our own checkpoints as a source."""

from shardckpt.conversion.source import Source
from shardckpt.format.manifest import REPLICA
from shardckpt.format.values import OMITTED, PER_RANK, Tagged, leaves
from shardckpt.loading.selection import whole_tree
from shardckpt.stream.stored import OpenCheckpoint
from shardckpt.text import dotted

CHECKPOINT = "shardckpt checkpoint"


def read_checkpoint(checkpoint: OpenCheckpoint) -> Source:
    manifest = checkpoint.manifest
    source = Source(CHECKPOINT, whole_tree(checkpoint), checkpoint.roles, manifest.step, manifest.partial)
    source.metrics = manifest.metrics
    marks = [(path, leaf) for path, leaf in leaves(checkpoint.tree) if path and type(leaf) is Tagged]
    source.base_digests = {path: mark.value for path, mark in marks if mark.kind == OMITTED}
    replicas = {path for path, role in checkpoint.roles.items() if role.kind == REPLICA}
    source.own_to_ranks = [
        f"the other ranks' copies of {dotted(path)}" if path in replicas else f"which rank gets which {dotted(path)}"
        for path in dict.fromkeys((*sorted(replicas, key=dotted), *(at for at, mark in marks if mark == PER_RANK)))
    ]
    if checkpoint.ranks == 1:
        source.generators = checkpoint.generators(0)
    else:
        source.own_to_ranks.append("each rank's random generators")
    return source
