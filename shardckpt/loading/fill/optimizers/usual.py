"""Plans the load of an optimizer, which then is as after its own load_state_dict, but for needless casts."""

from collections import defaultdict
from typing import Any

import torch

from shardckpt.format.trees import ABSENT, children, lookup
from shardckpt.format.values import SCALARS, Path
from shardckpt.loading.fill.new_values import new_value
from shardckpt.loading.fill.optimizers.families import check_kind
from shardckpt.loading.fill.optimizers.pairing import Pairing, in_place_of
from shardckpt.loading.fill.optimizers.state import ParameterState
from shardckpt.loading.fill.optimizers.steps import step_for, with_steps_for
from shardckpt.loading.hooks import hooks_of
from shardckpt.loading.match.walk import Value, match
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.loading.plan.undo import Risk
from shardckpt.state import pytorch
from shardckpt.state.optimizers.flat_state import MASTER
from shardckpt.state.optimizers.usual import UsualOptimizer
from shardckpt.state.saved_trees import unowned_state
from shardckpt.state.stateful import present_state
from shardckpt.state.tensors.axis_orders import recorded_orders
from shardckpt.state.tensors.kinds import TensorKinds
from shardckpt.text import shown


def plan_optimizer(plan: LoadPlan, kind: UsualOptimizer, saved: dict[str, Any], path: Path) -> None:
    optimizer = kind.optimizer
    saved = with_steps_for(kind.step_counter, saved)
    pairing = Pairing(plan, kind.parameters_by_group(), saved, path)
    check_kind(plan, kind, saved, path)
    if not _loads_as_torch_does(optimizer):
        plan.exposure.raise_to(Risk.SOME)
    plan.reads.axis_orders |= recorded_orders(saved, pairing.details)
    made: dict[int, torch.Tensor] = {}
    planned: list[tuple[dict[str, Any], Any, dict[str, Value]]] = []
    for group in optimizer.param_groups:
        for parameter in filter(kind.keeps_state_of, group["params"]):
            if not (fields := pairing.state_of(parameter)):
                continue
            at = (*path, "state", pairing.key_of[id(parameter)])
            for hooks in hooks_of(plan):
                fields = hooks.parameter_state(plan, parameter, fields, at)
            _check_unnamed(plan, pairing, parameter, at)
            if pairing.details.get("masters") and fields.pop(MASTER, None) and parameter.element_size() < 4:
                plan.findings.skipped.append(f"{shown((*at, MASTER))}: the target keeps no fp32 copy")
            into = ParameterState(plan, pairing, group, parameter, made)
            current = optimizer.state.get(parameter)
            values = {name: match(lookup(current, (name,)), each, (*at, name), into) for name, each in fields.items()}
            if values:
                planned.append((group, parameter, values))
    set_groups = pairing.plan_groups(optimizer.param_groups)
    unowned = new_value(plan, unowned_state(saved), (*path, "state"), dict(optimizer.state))
    others = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
    may_hold_objects = any(type(value) not in SCALARS for value in others.values())
    rest = new_value(plan, others, path, present_state(optimizer) if may_hold_objects else ABSENT)
    plan.tensors.overwritten.add(path)

    def install() -> None:
        state = {}
        for group, parameter, values in planned:
            state[parameter] = fields = {name: value() for name, value in values.items()}
            if isinstance(fields.get("step"), torch.Tensor | int | float):
                step = step_for(kind.step_counter, group, parameter, fields["step"])
                before = optimizer.state.get(parameter, {})
                fields["step"] = in_place_of(before.get("step"), step) if isinstance(step, torch.Tensor) else step
        set_groups()
        _give_state(optimizer, state, unowned(), rest(), plan.kinds)

    plan.steps.append(install)


def _check_unnamed(plan: LoadPlan, pairing: Pairing, parameter: torch.Tensor, path: Path) -> None:
    """A parameter that is not in the target has no load of its own that would show a wrong shape."""
    if id(parameter) not in plan.target.parameter_paths and not torch.nn.parameter.is_lazy(parameter):
        stepped, shape = pairing.stepped(parameter), plan.kinds.shape(parameter)
        if stepped and stepped[1] not in (shape, plan.kinds.whole_shape(parameter)):
            plan.findings.problems.append(
                f"{shown(path)}: saved for shape {stepped[1]}, and its parameter has shape {shape}"
            )


def _loads_as_torch_does(optimizer: Any) -> bool:
    is_stock = getattr(optimizer.load_state_dict, "__func__", None) is torch.optim.Optimizer.load_state_dict
    return is_stock and not pytorch.optimizer_has_load_hooks(optimizer)


def _give_state(
    optimizer: Any, state: dict[Any, Any], unowned: dict[Any, Any], rest: dict[str, Any], kinds: TensorKinds
) -> None:
    if _loads_as_torch_does(optimizer):
        # All that load_state_dict would add is to cast the state. Wrappers may hold the dict, so it stays the same.
        kept = optimizer.state if isinstance(optimizer.state, defaultdict) else defaultdict(dict)
        kept.clear()
        kept.update(state | unowned)
        optimizer.__setstate__({"state": kept, "param_groups": optimizer.param_groups})
    else:
        _call_load_state_dict(optimizer, state, unowned, rest, kinds)


def _call_load_state_dict(
    optimizer: Any, state: dict[Any, Any], unowned: dict[Any, Any], rest: dict[str, Any], kinds: TensorKinds
) -> None:
    """For an optimizer that has its own, or hooks. They get the state by position, as torch would give it."""
    groups = optimizer.param_groups
    position = {id(parameter): at for at, parameter in enumerate(p for group in groups for p in group["params"])}
    by_position = {position[id(parameter)]: dict(fields) for parameter, fields in state.items()}
    packed = [{**group, "params": [position[id(p)] for p in group["params"]]} for group in groups]
    optimizer.load_state_dict({**rest, "state": by_position | unowned, "param_groups": packed})
    if optimizer.param_groups is not groups and "param_groups" in vars(optimizer) and not _is_a_wrapper(optimizer):
        groups[:] = optimizer.param_groups  # DeepSpeed and others hold on to the list
        optimizer.param_groups = groups
    for before, after in zip(packed, optimizer.param_groups, strict=False):
        _undo_copies({key: value for key, value in before.items() if key != "params"}, after, kinds)
    for parameter, fields in state.items():
        _undo_copies(fields, optimizer.state.get(parameter), kinds)


def _is_a_wrapper(optimizer: Any) -> bool:
    """Whether another optimizer inside it has the same groups."""
    inner = (value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer))
    return any(each.param_groups is optimizer.param_groups for each in inner)


def _undo_copies(given: Any, loaded: Any, kinds: TensorKinds) -> None:
    """Puts back each tensor that load_state_dict only copied or cast, so that it keeps its address and its bits."""
    if not isinstance(loaded, dict | list):
        return
    for key, value in children(given):
        found = lookup(loaded, (key,))
        if found is value or found is ABSENT:
            continue
        if not (isinstance(value, torch.Tensor) and isinstance(found, torch.Tensor)):
            _undo_copies(value, found, kinds)
        elif type(found) is type(value) and kinds.is_dense(found) and found.shape == value.shape:
            a, b = map(kinds.local, (found, value))
            if torch.equal(a, b.to(a)) and (a.device == b.device or b.dtype != a.dtype):
                loaded[key] = value if a.device == b.device else value.to(a.device)
