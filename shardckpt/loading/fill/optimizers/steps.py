"""Moves the count of steps between optimizers that keep it in different places.

torch's Adam counts for each parameter, and Apex's fused optimizers for each group. DeepSpeed's FusedAdam has both
fields, but counts only on the last parameter of a group.
"""

from typing import Any

import torch

from shardckpt.checkpoint.view import Withheld
from shardckpt.format.trees import ABSENT, lookup
from shardckpt.format.values import TensorLeaf, Tree
from shardckpt.shards.lazy import read_box
from shardckpt.state.optimizers.kinds import Key


def _modules_of(optimizer: torch.optim.Optimizer) -> list[str]:
    """The modules of its class and its bases, short of torch's Optimizer, which all have."""
    counter = getattr(optimizer, "aux_optimizer", None) or optimizer  # DeepSpeed's Muon leaves the count to an Adam
    return [kind.__module__ for kind in type(counter).__mro__[:-2]]


def step_for(optimizer: torch.optim.Optimizer, group: dict[str, Any], parameter: torch.Tensor, step: Any) -> Any:
    """DeepSpeed's and Apex's optimizers count in ints, and torch's in tensors."""
    packages = _modules_of(optimizer)
    if any(module.startswith(("deepspeed.", "apex.")) for module in packages):
        return int(step)
    if not isinstance(step, torch.Tensor):
        if not any(module.startswith("torch.optim.") and "sparse" not in module for module in packages):
            return step
        step = torch.tensor(float(step))
    return step.to(parameter.device if group.get("fused") or group.get("capturable") else "cpu")


def with_steps_for(optimizer: torch.optim.Optimizer, saved: dict[str, Any], is_flat: bool = False) -> dict[str, Any]:
    """The saved state, with each group's count where this optimizer will look for it."""
    packages = {module.partition(".")[0] for module in _modules_of(optimizer)}
    if "apex" in packages and any("bias_correction" in group for group in optimizer.param_groups):
        return _counted_by_group(saved)
    # A subclass of torch's that has the fused optimizers' settings may well count as they do.
    is_torch = "torch" in packages and "bias_correction" not in getattr(optimizer, "defaults", {})
    if is_torch or "deepspeed" in packages:
        return _counted_by_parameter(saved, "deepspeed" in packages, is_flat)
    return saved


def _counted_by_group(saved: dict[str, Any]) -> dict[str, Any]:
    state, groups = saved["state"], []
    for group in saved["param_groups"]:
        if keys := _keys_with_state(group, state):
            group = {**group, "step": _count(group, [state[key] for key in keys])}
        groups.append(group)
    return {**saved, "state": dict(state), "param_groups": groups}


def _counted_by_parameter(saved: dict[str, Any], is_deepspeed: bool, is_flat: bool) -> dict[str, Any]:
    """Only the groups that a fused optimizer saved have to change."""
    state, groups = dict(saved["state"]), []
    for group in saved["param_groups"]:
        is_fused = "step" in group and "bias_correction" in group
        if is_fused and (keys := _keys_with_state(group, state)):
            takes_it_as_it_is = is_deepspeed and not is_flat and all("step" in state[key] for key in keys)
            if not takes_it_as_it_is:
                count = _count(group, [state[key] for key in keys])
                state.update((key, {**state[key], "step": count}) for key in keys)
            if not is_deepspeed:
                group = {name: value for name, value in group.items() if name != "step"}
        groups.append(group)
    return {**saved, "state": state, "param_groups": groups}


def _keys_with_state(group: dict[str, Any], state: dict[Key, Tree]) -> list[Key]:
    return [key for key in group["params"] if isinstance(state.get(key), dict) and state[key]]


def _count(group: dict[str, Any], states: list[dict[str, Any]]) -> int:
    steps = [step for each in (group, *states) if (step := lookup(each, ("step",))) is not ABSENT]
    steps = [step for step in steps if type(step) is not Withheld]  # which the load refuses
    return max((int(read_box(step) if isinstance(step, TensorLeaf) else step) for step in steps), default=0)
