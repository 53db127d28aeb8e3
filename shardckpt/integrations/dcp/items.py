"""Turns the items that DCP has given one rank to write into that rank's state. It copies no ordinary tensor."""

import io
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.planner import WriteItemType

from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.format import limits
from shardckpt.format.boxes import Box, Shape
from shardckpt.format.copies import BUFFERS, VALUES, WEIGHTS
from shardckpt.format.values import Path, Tagged, Tree
from shardckpt.frameworks.dcp.entries import OpaqueBytes, OpaqueTensor
from shardckpt.host.tensors import Held, Holders, Pace
from shardckpt.integrations.dcp.nesting import nested
from shardckpt.integrations.dcp.plain import PlainValues, held_whole, is_dense
from shardckpt.ranks.team import Team
from shardckpt.saving.rank_state import RankState
from shardckpt.state.framework import Frameworks
from shardckpt.state.pytorch import is_running_statistic
from shardckpt.state.tensors.kinds import Placement, TensorKinds
from shardckpt.state.tensors.subclasses import elements_of
from shardckpt.state.values.leaves import torch_name
from shardckpt.text import dotted, shown


def paths_in(planner_data: Any) -> dict[str, Path]:
    """Where each entry was before the planner flattened the state, as far as the planner says so."""
    found = planner_data.items() if isinstance(planner_data, dict) else ()
    return {name: path for name, path in found if type(path) is tuple and dotted(path) == name}


def state_of(plan: SavePlan, own_plan: SavePlan, planner: SavePlanner, team: Team, frameworks: Frameworks) -> RankState:
    """`plan` is what DCP has left to this rank, and `own_plan` what the rank had before copies were struck out."""
    by_name = _items_by_name(plan, own_plan, planner, team)
    values, live = PlainValues(team.size), getattr(planner, "state_dict", {})

    def entry(name: str, is_opaque: bool = False) -> Tree:
        items = by_name[name]
        if items[0].tensor_data is None:
            return _value(items[0], planner, values)
        return _tensor(items, planner, _holders_of(name, live.get(name), items[0], frameworks.tensors), is_opaque)

    paths = paths_in(plan.planner_data)
    for name in by_name:
        if isinstance(tensor := live.get(name), torch.Tensor):
            frameworks.check_loose_tensor(tensor, paths.get(name, (name,)))

    tree = {name: entry(name) for name in by_name}
    # A low-bit optimizer quantizes a shard or not by its size. All ranks have to store such a tensor alike.
    opaque = {name for name, node in tree.items() if by_name[name][0].tensor_data and type(node) is Tagged}
    for name in team.exchange(tuple(opaque), _union):
        if name in tree and name not in opaque and by_name[name][0].tensor_data:
            tree[name] = entry(name, is_opaque=True)
    return nested({paths.get(name, (name,)): node for name, node in tree.items()})


def _union(reports: list[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(set().union(*reports))


def _items_by_name(plan: SavePlan, own_plan: SavePlan, planner: Any, team: Team) -> dict[str, list[WriteItem]]:
    """DCP keeps one of the ranks' copies unseen. Here each takes its own back, unless no rank is to write that name."""
    written = set(team.exchange(tuple({item.index.fqn for item in plan.items}), _union))
    own_items = own_plan.items
    if not getattr(own_plan, "usable", True):  # a planner with a cache leaves it empty while nothing changes
        own_items = create_default_local_save_plan(planner.state_dict, True).items
    items = {(item.index.fqn, item.index.offset): item for item in (*own_items, *plan.items)}
    by_name: dict[str, list[WriteItem]] = defaultdict(list)
    for (name, _), item in items.items():
        if name in written:
            by_name[name].append(item)
    return by_name


def _holders_of(name: str, live: object, item: WriteItem, kinds: TensorKinds) -> Holders:
    if is_running_statistic(name):
        return Holders(BUFFERS)
    # DCP does not say what is trained. Counters and the states of generators are at least no weights.
    may_be_trained = isinstance(live, torch.Tensor) and live.is_floating_point() and live.dim() > 0
    usual = Holders(WEIGHTS if may_be_trained or item.type is WriteItemType.SHARD else VALUES)
    return kind.holders(live, usual) if (kind := kinds.wrapper(live)) else usual


def _value(item: WriteItem, planner: Any, values: PlainValues) -> Tree:
    methods = ("resolve_data", "transform_object")
    if all(getattr(type(planner), name, None) is getattr(DefaultSavePlanner, name) for name in methods):
        # Such a planner would only call torch.save on it.
        with suppress(UnsupportedError):
            return values.tree_of(planner.lookup_object(item.index))
    return OpaqueBytes(_held_bytes(planner.resolve_data(item))).tagged()


def _held_bytes(data: io.BytesIO) -> Held:
    return held_whole(torch.from_numpy(np.frombuffer(bytearray(data.getvalue()), np.uint8)), ())


def _tensor(items: list[WriteItem], planner: SavePlanner, holders: Holders, is_opaque: bool) -> Tree:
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
    if not is_dense(local := elements_of(data)) or is_opaque:
        boxes = {box: _held_bytes(_saved(part)) for box, part in parts.items()}
        return OpaqueTensor(torch_name(data.dtype), shape, boxes).tagged()
    views = [(box, elements_of(part).to(local.device)) for box, part in parts.items()]
    return Placement(shape, views, local).held((name,), items[0].type is WriteItemType.SHARD, holders, Pace.ANY_TIME)


def _saved(tensor: torch.Tensor) -> io.BytesIO:
    # torch.save writes all of the storage that a view lies in.
    torch.save(tensor.to("cpu", copy=is_dense(tensor)), data := io.BytesIO())
    return data
