"""Writes a source as a checkpoint. One that was a checkpoint keeps its ranks, and what each of them had."""

from typing import Any

import torch

from shardckpt.api.session import current_session
from shardckpt.conversion.source import Source
from shardckpt.conversion.tensors import InMemory
from shardckpt.format.boxes import whole
from shardckpt.format.bulk import with_bulk_packed
from shardckpt.format.copies import NOT_HELD, SHARED, Copies
from shardckpt.format.trees import ABSENT, lookup, map_leaves, replaced
from shardckpt.format.values import OMITTED, PER_RANK, Path, Tagged, TensorLeaf, Tree
from shardckpt.host.tensors import Form, Held
from shardckpt.saving.commit.transaction import SaveResult
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.plan.own_part import OwnPart
from shardckpt.saving.plan.rewriting import draft_for_all
from shardckpt.saving.rank_state import RankState
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.shards.writing.binding import Binder


def write_run(source: Source, options: WriteOptions) -> SaveResult:
    # A path of the copies has to stay in the tree. Each rank's value there may still be packed.
    fixed = [*source.roles, *((*path, object()) for path in source.copies)]
    tree = _with_base_digests(_held(with_bulk_packed(source.tree, _in_memory, fixed)), source.base_digests)
    generators = [source.generators] if source.ranks == 1 else source.generators_by_rank() or [None] * source.ranks
    own: list[dict[Path, Tree]] = [{} for _ in range(source.ranks)]
    copies = {path: each for path, each in source.copies.items() if _is_left(lookup(tree, path), path, source)}
    shared = {}
    for path in source.by_rank & copies.keys():
        shared[path], copies[path] = _shared_out(lookup(tree, path), copies[path], path, own)
    if not copies and not any(generators):
        own, generators = [{}], [None]
    roles = {path: role for path, role in source.roles.items() if lookup(tree, path) is not ABSENT}
    state = RankState(replaced(tree, shared), roles, source.partial)
    parts = [OwnPart(rank, values, generators[rank]) for rank, values in enumerate(own)]
    with current_session().transaction_aside(source.step, options) as transaction:
        binder = Binder(transaction.workspace, may_skip=False)
        return transaction.run(draft_for_all(state, copies, parts, source.step, options.compress, binder))


def _in_memory(data: bytearray, _: Path) -> TensorLeaf:
    return InMemory(torch.frombuffer(data, dtype=torch.uint8))


def _held(tree: Tree) -> Tree:
    held: dict[int, Held] = {}

    def hold(leaf: Any, _: Path) -> Any:
        if isinstance(leaf, TensorLeaf) and id(leaf) not in held:
            form = _form_of(leaf)
            held[id(leaf)] = Held(form, (leaf,) * len(form.boxes))
        return held.get(id(leaf), leaf)

    return map_leaves(tree, hold)


def _form_of(leaf: TensorLeaf) -> Form:
    box = whole(leaf.shape)
    if not isinstance(leaf, StoredTensor):
        return Form(leaf.dtype, leaf.shape, (box,) if box.volume else ())
    is_all_there = box.volume and sum(each.volume for each in leaf.boxes) == box.volume
    return Form(leaf.dtype, leaf.shape, (box,) if is_all_there else leaf.boxes, leaf.sharded)


def _with_base_digests(tree: Tree, digests: dict[Path, Any]) -> Tree:
    for path, digest in digests.items():
        if isinstance(module := lookup(tree, path[:-1]), dict):
            module[path[-1]] = Tagged(OMITTED, digest)
    return tree


def _is_left(node: Tree, path: Path, source: Source) -> bool:
    """Whether anything at this path has been picked."""
    return isinstance(node, dict) and bool(node) if path in source.by_rank else node is not ABSENT


def _shared_out(
    by_rank: dict[int, Tree], copies: Copies, path: Path, own: list[dict[Path, Tree]]
) -> tuple[Tree, Copies]:
    """Gives each distinct copy to the lowest rank that had it. Returns what the manifest gets."""
    sources = [NOT_HELD] * len(own)
    first_with: dict[Any, int] = {}
    for rank, value in by_rank.items():
        # A split tensor has been joined, so all ranks of one copy have the same.
        key = copies.sources[rank] if copies.parts is None else copies.parts[rank].copy
        sources[rank] = first_with.setdefault(key, rank)
        if sources[rank] == rank:
            own[rank][path] = value
    first = min(by_rank)
    if copies.sources[first] != SHARED:
        return PER_RANK, copies._replace(sources=tuple(sources))
    return own[first].pop(path), copies._replace(sources=tuple(SHARED if each == first else each for each in sources))
