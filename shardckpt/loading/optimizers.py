"""Plans the load of an optimizer, which then is as after its own load_state_dict, but for needless casts."""

from collections import defaultdict
from typing import Any

import torch

from shardckpt.format.values import ABSENT, Path, children, lookup
from shardckpt.loading.live_kinds import stage_like
from shardckpt.loading.low_bit_state import LowBitState
from shardckpt.loading.optimizer_state import StatePlanner
from shardckpt.loading.pairing import Pairing, in_place_of
from shardckpt.loading.plan import LoadPlan, Value
from shardckpt.loading.steps import step_for, with_steps_for
from shardckpt.state import placement
from shardckpt.state.axis_orders import recorded_orders
from shardckpt.state.flat_state import MASTER
from shardckpt.state.frameworks import pytorch, questions
from shardckpt.state.objects import libraries_of
from shardckpt.state.reviving import template_for
from shardckpt.state.saved_trees import unowned_state
from shardckpt.text import shown


def plan_optimizer(plan: LoadPlan, optimizer: torch.optim.Optimizer, saved: dict[str, Any], path: Path) -> None:
    libraries, saved = libraries_of(optimizer), with_steps_for(optimizer, saved)
    pairing = Pairing(plan, [group["params"] for group in optimizer.param_groups], saved, path, libraries)
    pairing.warn_of_another_kind(questions.kind_of_optimizer(optimizer), optimizer.param_groups)
    plan.axis_orders |= recorded_orders(saved, pairing.details)
    low_bit = LowBitState(plan, path)
    made: dict[int, torch.Tensor] = {}
    planned: list[tuple[dict[str, Any], Any, dict[str, Value]]] = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if not questions.keeps_state_of(optimizer, parameter):
                continue
            if not (fields := pairing.state_of(parameter, low_bit.resharded)):
                continue
            at = (*path, "state", pairing.key_of[id(parameter)])
            _check_stranger(plan, pairing, parameter, at)
            if pairing.details.get("masters") and fields.pop(MASTER, None) and parameter.element_size() < 4:
                plan.skipped.append(f"{shown((*at, MASTER))}: the target keeps no fp32 copy")
            planner, current = StatePlanner(plan, pairing, group, parameter, made), optimizer.state.get(parameter)
            values = {
                name: planner.value(value, lookup(current, (name,)), (*at, name)) for name, value in fields.items()
            }
            if values:
                planned.append((group, parameter, values))
    set_groups = pairing.plan_groups(optimizer.param_groups)
    own_unowned = plan.own(unowned_state(saved), (*path, "state"))
    unowned = stage_like(plan, own_unowned, (*path, "state"), dict(optimizer.state), libraries)
    others = plan.own({key: value for key, value in saved.items() if key not in ("state", "param_groups")}, path)
    rest = stage_like(plan, others, path, template_for(optimizer, others), libraries)
    plan.overwritten.add(path)

    def install() -> None:
        state = {}
        for group, parameter, values in planned:
            state[parameter] = fields = {name: value() for name, value in values.items()}
            if isinstance(fields.get("step"), torch.Tensor | int | float):
                step, before = step_for(optimizer, group, parameter, fields["step"]), optimizer.state.get(parameter, {})
                fields["step"] = in_place_of(before.get("step"), step) if isinstance(step, torch.Tensor) else step
        set_groups()
        _give_state(optimizer, state, unowned(), rest())

    plan.steps.append(install)


def _check_stranger(plan: LoadPlan, pairing: Pairing, parameter: torch.Tensor, path: Path) -> None:
    """A parameter that is not in the target has no load of its own that would show a wrong shape."""
    if id(parameter) not in plan.target.parameter_paths and not torch.nn.parameter.is_lazy(parameter):
        stepped, shape = pairing.stepped(parameter), questions.whole_shape(parameter)
        if stepped and stepped[1] not in (shape, placement.whole_shape(parameter)):
            plan.problems.append(f"{shown(path)}: saved for shape {stepped[1]}, and its parameter has shape {shape}")


def _give_state(optimizer: Any, state: dict[Any, Any], unowned: dict[Any, Any], rest: dict[str, Any]) -> None:
    groups = optimizer.param_groups
    is_stock = getattr(optimizer.load_state_dict, "__func__", None) is torch.optim.Optimizer.load_state_dict
    if is_stock and not pytorch.optimizer_has_load_hooks(optimizer):
        # All that load_state_dict would add is to cast the state. Wrappers may hold the dict, so it stays the same.
        kept = optimizer.state if isinstance(optimizer.state, defaultdict) else defaultdict(dict)
        kept.clear()
        kept.update(state | unowned)
        optimizer.__setstate__({"state": kept, "param_groups": groups})
        return
    position = {id(parameter): at for at, parameter in enumerate(p for group in groups for p in group["params"])}
    by_position = {position[id(parameter)]: dict(fields) for parameter, fields in state.items()}
    packed = [{**group, "params": [position[id(p)] for p in group["params"]]} for group in groups]
    optimizer.load_state_dict({**rest, "state": by_position | unowned, "param_groups": packed})
    if optimizer.param_groups is not groups and "param_groups" in vars(optimizer) and not _is_a_wrapper(optimizer):
        groups[:] = optimizer.param_groups  # DeepSpeed and others hold on to the list
        optimizer.param_groups = groups
    for before, after in zip(packed, optimizer.param_groups, strict=False):
        _undo_copies({key: value for key, value in before.items() if key != "params"}, after)
    for parameter, fields in state.items():
        _undo_copies(fields, optimizer.state.get(parameter))


def _is_a_wrapper(optimizer: Any) -> bool:
    """Whether another optimizer inside it has the same groups."""
    inner = (value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer))
    return any(each.param_groups is optimizer.param_groups for each in inner)


def _undo_copies(given: Any, loaded: Any) -> None:
    """Puts back each tensor that load_state_dict only copied or cast, so that it keeps its address and its bits."""
    if not isinstance(loaded, dict | list):
        return
    for key, value in children(given):
        found = lookup(loaded, (key,))
        if found is value or found is ABSENT:
            continue
        if not (isinstance(value, torch.Tensor) and isinstance(found, torch.Tensor)):
            _undo_copies(value, found)
        elif type(found) is type(value) and placement.is_dense(found) and found.shape == value.shape:
            a, b = map(questions.behind_facade, (found, value))
            if torch.equal(a, b.to(a)) and (a.device == b.device or b.dtype != a.dtype):
                loaded[key] = value if a.device == b.device else value.to(a.device)
