"""Turns the items that DCP has given one rank to write into that rank's state. It copies no ordinary tensor."""

import io
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.planner import WriteItemType

from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.format import limits
from shardckpt.format.boxes import Box, Shape
from shardckpt.format.envelope import pack
from shardckpt.format.values import Path, Tagged, Tree
from shardckpt.host.tensors import Held, Pace, Sharing
from shardckpt.integrations.dcp.nesting import PATHS
from shardckpt.integrations.dcp.plain import PlainValues
from shardckpt.ranks.team import Team
from shardckpt.saving.description import RankState
from shardckpt.state import placement
from shardckpt.state.dcp_entries import OpaqueBytes, OpaqueTensor
from shardckpt.state.frameworks.neutral import Placement
from shardckpt.state.leaves import torch_name
from shardckpt.state.wrappers import elements_of
from shardckpt.text import dotted, shown


def paths_in(planner_data: Any) -> dict[str, Path]:
    """Where each entry was before the planner flattened the state, as far as the planner says so."""
    found = planner_data.items() if isinstance(planner_data, dict) else ()
    return {name: path for name, path in found if type(path) is tuple and dotted(path) == name}


def state_of(plan: SavePlan, planner: SavePlanner, team: Team) -> RankState:
    """Its tree is flat, until the first rank has merged it with the others."""
    by_name: dict[str, list[WriteItem]] = defaultdict(list)
    for item in plan.items:
        by_name[item.index.fqn].append(item)
    values, paths = PlainValues(team.size), paths_in(plan.planner_data)
    tree: dict[Any, Tree] = {
        name: _value(items[0], planner, values) if items[0].tensor_data is None else _tensor(items, planner)
        for name, items in by_name.items()
    }
    # A low-bit optimizer quantizes a shard or not by its size. All ranks have to store such a tensor alike.
    opaque = {name for name, node in tree.items() if by_name[name][0].tensor_data and type(node) is Tagged}
    for name in team.exchange(tuple(opaque), lambda reports: tuple(set().union(*reports))):
        if name in tree and name not in opaque and by_name[name][0].tensor_data:
            tree[name] = _tensor(by_name[name], planner, is_opaque=True)
    tree[PATHS] = {name: pack(paths[name]) for name in by_name if len(paths.get(name, ())) > 1}
    return RankState(tree, {}, None, {}, None)


def _value(item: WriteItem, planner: Any, values: PlainValues) -> Tree:
    methods = ("resolve_data", "transform_object")
    if all(getattr(type(planner), name, None) is getattr(DefaultSavePlanner, name) for name in methods):
        # Such a planner would only call torch.save on it.
        with suppress(UnsupportedError):
            return values.tree_of(planner.lookup_object(item.index))
    return OpaqueBytes(_held_bytes(planner.resolve_data(item))).tagged()


def _held_bytes(data: io.BytesIO) -> Held:
    return placement.hold(torch.from_numpy(np.frombuffer(bytearray(data.getvalue()), np.uint8)), ())


def _tensor(items: list[WriteItem], planner: SavePlanner, is_opaque: bool = False) -> Tree:
    name, parts = items[0].index.fqn, {}
    for item in items:
        data: Any = planner.resolve_data(item)
        described = item.tensor_data
        assert described
        box = Box(tuple(described.chunk.offsets), tuple(described.chunk.sizes))
        shape: Shape = tuple(described.size)
        if data.is_meta:
            raise UsageError(f"Cannot save {shown([name])}: it has no data yet (it is on the meta device).")
        if box.volume and tuple(data.shape) != box.size:
            raise UsageError(f"The planner gave {tuple(data.shape)} of {shown([name])} for a part of shape {box.size}.")
        if box.volume:
            parts[box] = data.detach()
    limits.enforce(f"The number of dimensions of {shown([name])}", len(shape), limits.DIMENSIONS)
    if not placement.is_dense(local := elements_of(data)) or is_opaque:
        boxes = {box: _held_bytes(_saved(part)) for box, part in parts.items()}
        return OpaqueTensor(torch_name(data.dtype), shape, boxes).tagged()
    sharing = Sharing.SHARDED if items[0].type is WriteItemType.SHARD else Sharing.LOWEST_RANK
    views = [(box, elements_of(part).to(local.device)) for box, part in parts.items()]
    return placement.hold_placed(Placement(shape, views, local), (name,), sharing, Pace.ANY_TIME)


def _saved(tensor: torch.Tensor) -> io.BytesIO:
    # torch.save writes all of the storage that a view lies in.
    torch.save(tensor.to("cpu", copy=placement.is_dense(tensor)), data := io.BytesIO())
    return data
