"""Plans the load of optimizer state that only the rank which had it can use."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from shardckpt.format.boxes import whole
from shardckpt.format.trees import ABSENT, lookup, without
from shardckpt.format.values import Path, Tree
from shardckpt.host.tensors import Request
from shardckpt.loading.fill.new_values import new_value
from shardckpt.loading.fill.optimizers.steps import step_for
from shardckpt.loading.hooks import hooks_of
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state.optimizers.flat import ORDERING, PARTITIONS, FlatOptimizer, own_partition_name
from shardckpt.state.optimizers.flat_state import MASTER, extent_of
from shardckpt.state.optimizers.kinds import OptimizerKind
from shardckpt.state.optimizers.masters import Master
from shardckpt.state.optimizers.usual import UsualOptimizer
from shardckpt.state.tensors.subclasses import elements_of
from shardckpt.text import dotted, shown, some_of

_GROUPS = ("param_groups",)
_RANK = re.compile(r"(rank|mp)[0-9]+of[0-9]+(-[de]p[0-9]+of[0-9]+)?")


def plan_partition(plan: LoadPlan, optimizer: OptimizerKind, saved: dict[str, Any], path: Path) -> bool:
    """False where this rank's state was saved by parameter instead."""
    partitions = saved[PARTITIONS]
    if not _are_partitions(partitions):
        return False
    names = _own_names(plan, optimizer)
    own = next((partitions[name] for name in names if name in partitions), None)
    # On another layout, some of what the other ranks kept for themselves may be this rank's.
    if own is None and saved["param_groups"] and _layouts(partitions) <= _layouts(names):
        return False
    plan.findings.matched = True
    plan.tensors.overwritten.add(path)
    changed = [] if own is None else _changed_settings(plan, optimizer, own)
    if own is None or changed or not _fits(optimizer, own):
        cause = f", and this one differs in {some_of(changed)}" if changed else ""
        plan.findings.problems.append(
            f"{shown(path)}: saved for each rank by itself ({some_of(map(str, partitions), 2)}), so it loads only into "
            f"an engine of the same layout{cause}. To go on without it, pass skip=[{dotted(path)!r}]"
        )
    elif isinstance(optimizer, FlatOptimizer):
        _plan_flat(plan, optimizer, own, path)
    else:
        assert isinstance(optimizer, UsualOptimizer)
        state = new_value(plan, own, (*path, PARTITIONS))
        plan.steps.append(lambda: optimizer.optimizer.load_state_dict(state()))
    return True


def _are_partitions(entry: Tree) -> bool:
    """Some optimizer may have an entry of its own under that key."""
    return isinstance(entry, dict) and all(isinstance(lookup(each, _GROUPS), list) for each in entry.values())


def _own_names(plan: LoadPlan, optimizer: OptimizerKind) -> list[str]:
    """Those that this rank's partition may have: from a save of ours, or else from a conversion."""
    names = [name for engine in plan.target.engines for name in engine.partition_names()]
    if plan.target.engines or isinstance(optimizer, FlatOptimizer):
        names.insert(0, own_partition_name())
    return names


def _layouts(names: Iterable[object]) -> set[str]:
    """The names of ranks, without their numbers."""
    return {re.sub(r"[0-9]+of", "of", name) for name in map(str, names) if _RANK.fullmatch(name)}


def _changed_settings(plan: LoadPlan, optimizer: OptimizerKind, own: Tree) -> list[str]:
    """Those with which a rank can hold other elements than it saved, in masters of the same size."""
    ordering = optimizer.ordering() if isinstance(optimizer, FlatOptimizer) else {}
    changed = [name for name, now in ordering.items() if lookup(own, (ORDERING, name)) not in (ABSENT, now)]
    groups = zip(optimizer.param_groups, own["param_groups"], strict=False)
    kept = [
        (now, before, key) for now, before in groups for hooks in hooks_of(plan) for key in hooks.kept_settings(now)
    ]
    if any(lookup(before, (key,)) != now[key] for now, before, key in kept):
        changed.append("the expert-parallel size")
    return changed


def _fits(optimizer: OptimizerKind, own: Tree) -> bool:
    groups = own["param_groups"]
    if not isinstance(optimizer, FlatOptimizer):
        counts = [len(group["params"]) for group in optimizer.param_groups]
        return [len(group["params"]) for group in groups] == counts and "masters" not in own
    masters = optimizer.masters
    if len(groups) != len(optimizer.param_groups) or len(own.get("masters", ())) != len(masters):
        return False
    return all(_fits_master(master, saved) for master, saved in zip(masters, own["masters"], strict=True))


def _fits_master(master: Master, saved: dict[str, Any]) -> bool:
    if "extent" in saved:
        return saved["extent"] == extent_of(master)
    # DeepSpeed's files leave out the padding at the end of a master.
    needed = max((stretch.offset + stretch.stop - stretch.start for stretch in master.stretches), default=0)
    shape = saved["shape"]
    is_flat = len(shape) == master.tensor.dim() == 1
    return needed <= shape[0] <= len(master.tensor) if is_flat else shape == master.tensor.shape


def _plan_flat(plan: LoadPlan, optimizer: FlatOptimizer, own: Tree, path: Path) -> None:
    groups = without(own["param_groups"], [(at, "params") for at in range(len(own["param_groups"]))])
    settings = new_value(plan, groups, (*path, PARTITIONS), optimizer.param_groups)
    states = new_value(plan, [saved["state"] for saved in own["masters"]], (*path, PARTITIONS))
    _read_masters(plan, optimizer.masters, own["masters"])

    def install() -> None:
        for group, saved in zip(optimizer.param_groups, settings(), strict=True):
            group.update(saved)
        for master, state in zip(optimizer.masters, states(), strict=True):
            group = optimizer.param_groups[master.group]
            master.set_state({name: _placed(master, group, name, value) for name, value in state.items()})

    plan.steps.append(install)


def _read_masters(plan: LoadPlan, masters: list[Master], saved: list[dict[str, Any]]) -> None:
    """Where they were saved as they are, they take the place of what the weights would have put there."""
    requests = []
    for master, fields in zip(masters, saved, strict=True):
        if isinstance(stored := lookup(fields, (MASTER,)), StoredTensor):
            box = whole(stored.shape)
            requests.append(Request(stored, box, elements_of(master.tensor.detach())[box.slices_in(box)]))
    filled = {request.out.untyped_storage().data_ptr() for request in requests}
    plan.reads.requests[:] = [
        each for each in plan.reads.requests if each.out.untyped_storage().data_ptr() not in filled
    ]
    plan.reads.requests += requests


def _placed(master: Master, group: dict[str, Any], name: str, value: Any) -> Any:
    if name == "step":
        return step_for(master.stepped_by, group, master.tensor, value)
    if not isinstance(value, torch.Tensor):
        return value
    if (value.shape, value.dtype) == (master.tensor.shape, master.tensor.dtype):
        return master.room_for(name).copy_(value)
    return value.to(master.tensor.device)
