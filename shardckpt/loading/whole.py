"""Reads a saved tree into new, whole tensors."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch

from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.errors import UsageError
from shardckpt.format.boxes import whole
from shardckpt.format.trees import ABSENT, leaves_through_records, map_leaves, tensors_in, without
from shardckpt.format.values import Path, Tagged, Tree
from shardckpt.host.tensors import Request, allocate, float_name
from shardckpt.host.workers import ProgressCallback
from shardckpt.loading.match.reviving import Reviver
from shardckpt.loading.match.walk import revived
from shardckpt.loading.plan.casts import CastGuard
from shardckpt.run.verify import reasons_lost
from shardckpt.shards.reading.reader import Damage
from shardckpt.shards.reading.scatter import Scatter
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state.quantized import is_castable
from shardckpt.state.saved_trees import attach_module_versions
from shardckpt.state.values.leaves import untag
from shardckpt.text import log, shown, some_of


class Placing(NamedTuple):
    dtype: str | None
    device: torch.device
    kept: Collection[int] = ()  # ids of the stored tensors that keep their dtype

    @classmethod
    def checked(cls, dtype: object, device: Any) -> "Placing":
        try:
            place = torch.empty(0, device=device).device
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            raise UsageError(f"Cannot use device={device!r}: {error}") from None
        if place.type == "meta":
            raise UsageError("Nothing can be read to the meta device. `shardckpt inspect` shows names and shapes.")
        return cls(None if dtype is None else float_name(dtype, "dtype"), place)

    def new_tensor(self, stored: StoredTensor, path: Path) -> torch.Tensor:
        """An optimizer's `step` is a count, which a narrow float cannot hold."""
        is_cast = (
            self.dtype
            and is_castable(stored.dtype)
            and id(stored) not in self.kept
            and path[-3::2] != ("state", "step")
        )
        return allocate(self.dtype if self.dtype and is_cast else stored.dtype, stored.shape, self.device)


def materialize(
    checkpoint: OpenCheckpoint,
    tree: Any,
    placing: Placing,
    skip_damaged: bool,
    progress: ProgressCallback | None,
    reviver: Reviver,
) -> Any:
    named = list(tensors_in(tree))
    stored = {id(tensor): tensor for _, tensor in named if not (skip_damaged and reasons_lost(tensor, []))}
    requests = _requests_for(stored, tree, placing)
    scatter = Scatter(checkpoint, list(requests.values()))
    CastGuard(tree).watch(scatter, requests.values())
    damage: list[Damage] = []
    if not skip_damaged:
        checkpoint.require(shard.name for shard in scatter.wanted)
    scatter.run(progress, damage if skip_damaged else None)
    if skip_damaged and (lost := [path for path, tensor in named if reasons_lost(tensor, damage)]):
        log.warning("Left out of %s as damaged: %s.", checkpoint.folder, some_of(map(shown, lost), 100))
        tree = without(tree, lost)
    tree = map_leaves(tree, lambda leaf, _: requests[id(leaf)].out if isinstance(leaf, StoredTensor) else leaf)
    if placing.device.type != "cpu":
        tree = map_leaves(tree, partial(_on_device, placing.device))
    tree = revived(tree, ABSENT, (), reviver)
    attach_module_versions(tree, checkpoint.roles)
    return tree


def _requests_for(stored: dict[int, StoredTensor], tree: Tree, placing: Placing) -> dict[int, Request]:
    """By the id of each stored tensor, a read of all of it into a new one."""
    is_placed = placing.dtype or placing.device.type != "cpu"
    # This leaves out those inside a sparse tensor or an array, which are its parts and stay as they are.
    paths = {id(leaf): path for path, leaf in leaves_through_records(tree)} if is_placed else {}
    requests = {}
    for key, tensor in stored.items():
        out = placing.new_tensor(tensor, paths[key]) if key in paths else allocate(tensor.dtype, tensor.shape)
        requests[key] = Request(tensor, whole(tensor.shape), out)
    return requests


def _on_device(device: torch.device, leaf: Any, path: Path) -> Any:
    """A sparse or quantized tensor is put together on the host."""
    if type(leaf) is Tagged and leaf.kind in ("sparse", "quantized"):
        return untag(leaf, path).to(device)
    return leaf
