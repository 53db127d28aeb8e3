"""Plans the load of an object that takes its state through load_state_dict: a scheduler, a scaler, a data loader."""

from typing import Any

from shardckpt.errors import UsageError
from shardckpt.format.values import ABSENT, Path, Tree, leaves, lookup
from shardckpt.loading.live_kinds import state_for
from shardckpt.loading.pairing import group_key
from shardckpt.loading.plan import LoadPlan, only_other_ranks_saved
from shardckpt.state.frameworks import pytorch, questions, torchdata
from shardckpt.state.target import stateful
from shardckpt.text import shown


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
    tree, present = state_for(plan, source, saved, path)
    _report_what_other_ranks_saved(plan, saved, present, per_rank, path)
    state = plan.stage(tree, path, present)
    plan.steps.append(lambda: source.load_state_dict(_in_group_order(plan, item, state())))


def _report_what_other_ranks_saved(plan: LoadPlan, saved: Tree, present: Any, per_rank: list[Path], path: Path) -> None:
    for place in per_rank:
        if (live := lookup(present, place)) is ABSENT:
            continue
        parts = [at for at, leaf in leaves(live, place) if questions.is_facade(leaf) and lookup(saved, at) is ABSENT]
        if lookup(saved, place) is ABSENT:
            (plan.problems if parts else plan.warnings).append(only_other_ranks_saved((*path, *place)))
        else:  # they may be new, and the object may do without them
            plan.warnings += (only_other_ranks_saved((*path, *at)) for at in parts)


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
