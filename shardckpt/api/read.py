"""read: the saved tree as plain values, with no live objects."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from shardckpt.api.choice import Choice
from shardckpt.api.run import Committed
from shardckpt.api.save import step_number
from shardckpt.api.selection import Key, select, whole_tree
from shardckpt.api.verify import reasons_lost
from shardckpt.format.boxes import whole
from shardckpt.format.manifest import Role
from shardckpt.format.values import ABSENT, Path, lookup, map_leaves, replaced, tensors_in
from shardckpt.state import torch_private
from shardckpt.state.leaves import untagged
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate
from shardckpt.stream.lazy import Scatter
from shardckpt.stream.reader import Damage
from shardckpt.stream.stored import OpenCheckpoint, StoredTensor
from shardckpt.stream.tensors import Request, allocate
from shardckpt.stream.workers import ProgressCallback, paused_collection
from shardckpt.text import log, shown, some_of


def read(
    dir: PathLike,
    *,
    step: int | None = None,
    keys: Iterable[Key] | None = None,
    rank: int | None = None,
    skip_damaged: bool = False,
    fallback: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> Any:
    """The newest intact checkpoint's tree, with whole tensors on the CPU.

    `keys` picks subtrees. A value that was saved per rank comes as {rank: value}, unless `rank` picks one.
    With `skip_damaged`, it reads the newest checkpoint even if that is damaged, and leaves out the lost tensors.
    """
    location = locate(dir)
    wanted = None if keys is None else [keys] if isinstance(keys, str) else list(keys)

    def read_one(folder: Committed) -> Any:
        checkpoint = folder.open()
        tree = select(whole_tree(checkpoint, rank, wanted, skip_damaged), wanted, folder.location)
        return _materialize(checkpoint, tree, skip_damaged, progress)

    with explaining(f"read {location}"), paused_collection():
        return Choice(location, locate(fallback) if fallback else None, step_number(step)).first_intact(read_one)


def _materialize(checkpoint: OpenCheckpoint, tree: Any, skip_damaged: bool, progress: ProgressCallback | None) -> Any:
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


def without(tree: Any, paths: list[Path]) -> Any:
    """A path may lead into a Tagged leaf, which then goes as a whole."""
    gone = {}
    for path in paths:
        while lookup(tree, path) is ABSENT:
            path = path[:-1]
        gone[path] = ABSENT
    return None if () in gone else replaced(tree, gone)


def attach_module_versions(tree: Any, roles: dict[Path, Role]) -> None:
    """load_state_dict passes them to modules whose layout has changed over time."""
    for path, role in roles.items():
        node, versions = lookup(tree, path), role.details.get("versions")
        if isinstance(node, OrderedDict) and versions and isinstance(versions, dict):
            torch_private.set_module_versions(node, OrderedDict(untagged(versions)))
