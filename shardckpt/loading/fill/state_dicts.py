"""A target that holds what an object's state_dict() returned, and not the object, which so never learns of the load."""

from typing import Any

import torch

from shardckpt.format.values import Path
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.state import pytorch
from shardckpt.state.saved_trees import is_optimizer_state
from shardckpt.text import shown

_LOADER_KEYS = {"seed", "epoch", "samples", "length"}


def check_state_dict(plan: LoadPlan, live: Any, path: Path) -> None:
    """After `load`, a program can pass it on to load_state_dict. `resume` says that training can go on."""
    if not isinstance(live, dict) or not (owner := _owner_of(live)):
        return
    said = f"{shown(path)}: the state_dict() of {owner}, which never learns of the load"
    if plan.options.resuming and not _is_a_snapshot(plan, live, path):
        plan.findings.problems.append(f"{said}. Pass the object itself, or call load() and then load_state_dict()")
    else:
        plan.findings.warnings.append(f"{said}. Pass it to load_state_dict() now, or put the object in the target.")


def _is_a_snapshot(plan: LoadPlan, live: dict[Any, Any], path: Path) -> bool:
    """As early stopping keeps one, beside the optimizer itself."""
    return len(path) > 1 and is_optimizer_state(live) and any(len(at) < len(path) for at in plan.target.optimizers)


def _has_meta(state: dict[Any, torch.Tensor]) -> bool:
    return any(tensor.is_meta for tensor in state.values())


def _owner_of(state: dict[Any, Any]) -> str | None:
    if pytorch.is_module_state(state):
        # Its tensors are the module's own, and are filled in place.
        if not all(isinstance(each, torch.Tensor) for each in state.values()):
            return "a module with extra state"
        return "a module whose weights are offloaded or on the meta device" if _has_meta(state) else None
    if is_optimizer_state(state):
        return "an optimizer"
    if pytorch.is_scheduler_state(state):
        return "a scheduler"
    if pytorch.is_scaler_state(state):
        return "a GradScaler"
    return "a data loader" if state.keys() >= _LOADER_KEYS else None
