"""Plans the load of an object that takes its state through load_state_dict: a scheduler, a scaler, a data loader."""

from typing import Any

import torch

from shardckpt.errors import UsageError
from shardckpt.format.values import ABSENT, Path, Tree, leaves, lookup, replaced, tensors_in
from shardckpt.loading.pairing import group_key
from shardckpt.loading.plan import LoadPlan, is_saved_by_parts
from shardckpt.ranks.job import is_distributed
from shardckpt.state import placement, wrappers
from shardckpt.state.frameworks import pytorch, torchdata
from shardckpt.state.reviving import template_for
from shardckpt.state.target import stateful
from shardckpt.text import shown


def plan_stateful(plan: LoadPlan, item: Any, saved: Tree, path: Path) -> None:
    if plan.skips_inside(path):
        raise UsageError(f"{shown(path)} takes its state as a whole, so skip= cannot name a part of it.")
    if torchdata.is_loader(item):
        # Even where all ranks were at the same batch, that is another place in the data at another world size.
        if plan.has_same_ranks(path):
            state = plan.stage(saved, path)
            plan.steps.append(lambda: torchdata.load_state(item, state()))
        return
    source = stateful(item)
    may_be_split = is_distributed() and any(tensors_in(saved))
    present = source.state_dict() if may_be_split else template_for(source, saved)
    state = plan.stage(_with_split_tensors(plan, saved, present, path), path, present)
    plan.steps.append(lambda: source.load_state_dict(_in_group_order(plan, item, state())))


def _with_split_tensors(plan: LoadPlan, saved: Tree, present: Any, path: Path) -> Tree:
    """Where the object's own tensors are split over ranks, only this rank's part is read."""
    copies = {}
    for at, template in leaves(present):
        if not placement.is_split(template) or (stored := lookup(saved, at)) is ABSENT:
            continue
        if is_saved_by_parts(template, stored) or not placement.is_dense(template):
            copies[at] = wrappers.copy_of(plan.real(template).detach())
            plan.fill(copies[at], stored, (*path, *at))
        else:
            copies[at] = torch.empty_like(template)
            plan.read_into(placement.hold(copies[at], (*path, *at), like=template), stored, (*path, *at))
    return replaced(saved, copies)


def _in_group_order(plan: LoadPlan, scheduler: Any, state: Any) -> Any:
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
    order, count = plan.group_order.get(group_key(groups), ([], -1))
    if isinstance(state, dict) and order:
        for key in pytorch.SCHEDULER_KEYS_BY_GROUP:
            if isinstance(state.get(key), list) and len(state[key]) == count:
                state[key] = [state[key][number] for number in order]
        for inner in state.get(pytorch.INNER_SCHEDULERS_KEY, ()):
            _in_group_order(plan, scheduler, inner)
    return state
