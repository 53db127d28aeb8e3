"""Plans the load of an object that takes its state through load_state_dict: a scheduler, a scaler, a data loader."""

from itertools import chain
from typing import Any

import torch

from shardckpt.errors import UsageError
from shardckpt.format.values import ABSENT, Path, Tree, leaves, lookup, replaced, tensors_in
from shardckpt.loading.low_bit_state import whole_low_bit_state
from shardckpt.loading.pairing import group_key
from shardckpt.loading.plan import LoadPlan, Value, is_saved_by_parts, only_other_ranks_saved
from shardckpt.loading.wrapped_optimizers import WrappedOptimizers
from shardckpt.ranks.job import is_distributed
from shardckpt.state import placement, wrappers
from shardckpt.state.frameworks import pytorch, questions, torchdata
from shardckpt.state.leaves import flattened, is_saved_subclass, torch_name
from shardckpt.state.reviving import template_for
from shardckpt.state.target import stateful
from shardckpt.stream.stored import StoredTensor
from shardckpt.text import shown, some_of


def plan_stateful(plan: LoadPlan, item: Any, saved: Tree, per_rank: list[Path], path: Path) -> None:
    """`per_rank` has the places in `saved` that are this rank's own, or that only other ranks have."""
    if plan.skips_inside(path):
        raise UsageError(f"{shown(path)} takes its state as a whole, so skip= cannot name a part of it.")
    if torchdata.is_loader(item):
        # Even where all ranks were at the same batch, that is another place in the data at another world size.
        if plan.has_same_ranks(path):
            state = plan.stage(saved, path)
            plan.steps.append(lambda: torchdata.load_state(item, state()))
        return
    source = stateful(item)
    new_state: dict[Path, Value] = {}
    if is_distributed() and any(tensors_in(saved)):
        optimizers = WrappedOptimizers(plan, source, saved)
        present, new_state = optimizers.present, optimizers.plan_new_state(path)
        _warn_of_whole_tensors(plan, replaced(saved, dict.fromkeys(optimizers.by_place)), present, path)
    else:
        present = template_for(source, saved)
    _report_what_other_ranks_saved(plan, saved, present, per_rank, path)
    rest = plan.stage(_with_live_kinds(plan, replaced(saved, dict.fromkeys(new_state)), present, path), path, present)

    def give_state() -> None:
        state = replaced(rest(), {at: value() for at, value in new_state.items()})
        source.load_state_dict(_in_group_order(plan, item, state))

    plan.steps.append(give_state)


def _warn_of_whole_tensors(plan: LoadPlan, saved: Tree, present: Any, path: Path) -> None:
    """Whole tensors are right for a plain model. Beside DTensors they fail later, with an error that names no cause."""
    split = (at for at, leaf in leaves(saved) if isinstance(leaf, StoredTensor) and leaf.sharded)
    unshown = [shown((*path, *at)) for at in split if lookup(present, at) is ABSENT]
    if unshown and any(questions.is_facade(leaf) for _, leaf in chain(plan.target.named_tensors, leaves(present))):
        plan.warnings.append(
            f"{some_of(unshown, 3)}: saved split over ranks and loaded whole, since the object's state_dict() shows no "
            "tensor there. For an optimizer's state, put the optimizer itself in the target."
        )


def _report_what_other_ranks_saved(plan: LoadPlan, saved: Tree, present: Any, per_rank: list[Path], path: Path) -> None:
    for place in per_rank:
        if (live := lookup(present, place)) is ABSENT:
            continue
        parts = [at for at, leaf in leaves(live, place) if questions.is_facade(leaf) and lookup(saved, at) is ABSENT]
        if lookup(saved, place) is ABSENT:
            (plan.problems if parts else plan.warnings).append(only_other_ranks_saved((*path, *place)))
        else:  # they may be new, and the object may do without them
            plan.warnings += (only_other_ranks_saved((*path, *at)) for at in parts)


def _with_live_kinds(plan: LoadPlan, saved: Tree, present: Any, path: Path) -> Tree:
    """The object gets subclasses as such, and only this rank's part of what it has split over ranks."""
    made = {}
    for at, template in leaves(present):
        if placement.is_split(template) and (stored := lookup(saved, at)) is not ABSENT:
            made[at] = _like(plan, template, stored, (*path, *at))
    for at, stored in leaves(saved):
        if is_saved_subclass(stored) and at not in made:
            if (state := whole_low_bit_state(plan, stored)) is not None:
                made[at] = state
            elif _can_carry(plan, template := lookup(present, at), stored):
                made[at] = _like(plan, template, stored, (*path, *at))
    return replaced(saved, made)


def _can_carry(plan: LoadPlan, template: Any, stored: Tree) -> bool:
    """Whether a copy of it can take the saved values. A misfit is no error, since the object may not use that entry."""
    if isinstance(stored, StoredTensor):
        is_dense = isinstance(template, torch.Tensor) and placement.is_dense(template)
        return is_dense and (torch_name(template.dtype), template.shape) == (stored.dtype, stored.shape)
    if not plan.is_same_subclass(template, stored) or wrappers.rebuilt_with(template, lambda part: part) is None:
        return False
    parts = flattened(template)[0].items()
    return all(_can_carry(plan, part, lookup(stored.value, ("tensors", name))) for name, part in parts)


def _like(plan: LoadPlan, template: torch.Tensor, stored: Tree, path: Path) -> torch.Tensor:
    needs_parts = not placement.is_dense(template) and hasattr(template, "__tensor_flatten__")
    if needs_parts or is_saved_by_parts(template, stored):
        plan.fill(new := wrappers.copy_of(template.detach()), stored, path)
        return new
    new = torch.empty_like(template, device=questions.usual_home(template) if template.is_meta else None)
    plan.read_into(placement.hold(new, path, like=template), stored, path)
    return new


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
