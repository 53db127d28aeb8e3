"""A scheduler keeps lists by parameter group, which have to follow where the target orders its groups otherwise."""

from typing import Any

from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.state import pytorch


def note_group_order(plan: LoadPlan, groups: list[dict[str, Any]], order: list[int], saved_count: int) -> None:
    """`order` has the number of the saved group for each live one."""
    plan.group_order[_group_key(groups)] = order, saved_count


def in_group_order(plan: LoadPlan, scheduler: Any, state: Any) -> Any:
    """A scheduler's state, with its lists in the order that its optimizer's groups have now."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
    order, count = plan.group_order.get(_group_key(groups), ([], -1))
    if isinstance(state, dict) and order:
        for key in pytorch.SCHEDULER_KEYS_BY_GROUP:
            if isinstance(state.get(key), list) and len(state[key]) == count:
                state[key] = [state[key][number] for number in order]
        for inner in state.get(pytorch.INNER_SCHEDULERS_KEY, ()):
            in_group_order(plan, scheduler, inner)
    return state


def _group_key(groups: list[dict[str, Any]]) -> int:
    """Tells an optimizer by its first parameter, which every wrapper shows and no load replaces."""
    return id(next((parameter for group in groups for parameter in group.get("params", ())), None))
