"""Plans a checkpoint that one process writes for all the ranks of another, as a conversion from run to run does."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain, pairwise

from shardckpt.format import envelope
from shardckpt.format.copies import Copies, encode_copies
from shardckpt.format.index import ShardRecord
from shardckpt.format.values import Path
from shardckpt.saving.draft import Draft, ManifestFacts
from shardckpt.saving.plan.assignment import assign, unequal_weights
from shardckpt.saving.plan.comparison import Comparison
from shardckpt.saving.plan.outline import Outline, packed
from shardckpt.saving.plan.own_part import OwnPart
from shardckpt.saving.plan.plan import index_of, own_pieces, shared_pieces
from shardckpt.saving.plan.scanned import non_finite_in, packed_codes
from shardckpt.saving.rank_state import RankState
from shardckpt.shards.writing.binding import Binder
from shardckpt.shards.writing.live import LiveShard
from shardckpt.shards.writing.packing import pack


def draft_for_all(
    shared: RankState,
    copies: dict[Path, Copies],
    own_parts: Sequence[OwnPart],
    step: int | None,
    compress: bool,
    binder: Binder,
) -> Draft[LiveShard]:
    """The first rank's index lists every shared box."""
    outline = Outline(shared._replace(roles={}))  # they come from a file, and only merging ranks needs them
    assignment, tables = assign(Comparison([outline.structure.holdings()]), {})
    tables.fields["roles"] = packed({path: tuple(role) for path, role in shared.roles.items()})
    tables.fields["copies"] = envelope.pack(encode_copies(copies))
    contents = tables.contents([outline.values])
    facts = ManifestFacts(step, shared.partial, compress, bool(copies), unequal_weights(copies), contents)
    tensors = [*outline.tensors, *(tensor for part in own_parts for tensor in part.tensors)]
    positions = {tensor: at for at, tensor in enumerate(tensors)}
    layouts = []
    for rank, part in enumerate(own_parts):
        common = () if rank else shared_pieces(outline, assignment, rank)
        layouts.append(pack(chain(common, own_pieces(part, positions, rank)), by_itemsize=compress))

    def indexes(records: Sequence[ShardRecord]) -> list[bytes]:
        spans = pairwise(accumulate(map(len, layouts), initial=0))
        by_rank = zip(layouts, own_parts, spans, strict=True)
        return [index_of(shards, part.fields, records[start:stop]) for shards, part, (start, stop) in by_rank]

    all_layouts = list(chain(*layouts))
    non_finite = partial(non_finite_in, all_layouts, packed_codes(shared.tree))
    return Draft(binder.shards(all_layouts, tensors), indexes, facts.manifest, non_finite)
