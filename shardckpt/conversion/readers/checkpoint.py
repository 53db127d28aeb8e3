"""One of our own checkpoints as a source."""

from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.checkpoint.selection import omitted_in, unresolved, whole_tree
from shardckpt.checkpoint.view import Reader, View
from shardckpt.conversion.source import Source, WantedCopies
from shardckpt.format.copies import MARKED, REPLICAS, VALUES
from shardckpt.format.trees import lookup, replaced, tensors_in
from shardckpt.text import dotted, log

CHECKPOINT = "shardckpt checkpoint"


def read_checkpoint(checkpoint: OpenCheckpoint, wanted: WantedCopies) -> Source:
    manifest = checkpoint.manifest
    view = View(checkpoint, Reader(chosen=wanted.rank))
    if REPLICAS not in wanted.side_by_side:
        for remark in view.remarks:
            log.warning("%s", remark)
    side_by_side = {VALUES, MARKED, *wanted.side_by_side}
    tree = whole_tree(view, side_by_side, keep_parts=wanted.is_for_a_run)
    by_rank = unresolved(view, side_by_side)
    # Where the format has no place for several copies, it is refused once it turns out to need one.
    unwanted = [each for each in view.withheld if checkpoint.copies[each.path].kind not in wanted.side_by_side]
    tree = replaced(tree, {each.path: each for each in unwanted if any(tensors_in(lookup(tree, each.path)))})
    source = Source(CHECKPOINT, tree, dict(checkpoint.roles), manifest.step, manifest.partial, metrics=manifest.metrics)
    source.base_digests = omitted_in(view.tree)
    source.drifted = unresolved(view, {REPLICAS}.difference(wanted.side_by_side))
    source.generators_by_rank = lambda: [checkpoint.generators(rank) for rank in range(checkpoint.ranks)]
    if checkpoint.ranks == 1 or wanted.rank is not None:
        source.generators = checkpoint.generators(wanted.rank or 0)
    elif wanted.is_for_a_run:
        source.ranks, source.copies, source.by_rank = checkpoint.ranks, checkpoint.copies, set(by_rank)
    else:
        source.own_to_ranks = [f"which rank gets which {dotted(path)}" for path in by_rank]
        source.own_to_ranks.append("each rank's random generators")
    return source
