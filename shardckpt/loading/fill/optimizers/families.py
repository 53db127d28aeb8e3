"""Whether one optimizer can go on from another's state."""

import re
from typing import Any

import torch

from shardckpt.format.values import Path
from shardckpt.loading.fill.optimizers.pairing import KEPT_FROM_TARGET
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.state.optimizers.flat import FlatOptimizer
from shardckpt.state.optimizers.kinds import OptimizerKind, innermost
from shardckpt.state.optimizers.usual import UsualOptimizer
from shardckpt.text import dotted, shown

_SET_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
# The words of a class's name that say who runs the algorithm where, and not which it is.
_IMPLEMENTATION = re.compile(r"deepspeed|apex|zenflow|fused|cpu|hybrid|distributed|[48]bit|fp8|(?<=adam)w|_")
_TORCH_FAMILIES = {_IMPLEMENTATION.sub("", name.lower()) for name in torch.optim.__all__}


def check_kind(plan: LoadPlan, optimizer: OptimizerKind, saved: dict[str, Any], path: Path) -> None:
    role = plan.role_at(path)
    saved_name = str(role.details.get("type", "")) if role else ""
    ours, theirs = _settings(optimizer.param_groups), _settings(saved["param_groups"])
    if saved_name == optimizer.name and _have_one_form(optimizer, saved) and not _are_namesakes(ours, theirs):
        return
    is_unlike = bool(ours - theirs and theirs - ours)
    if not (saved_name or is_unlike) and _have_one_form(optimizer, saved):  # a converted file names no class
        return

    said = f"{shown(path)}: saved by {shown([saved_name or 'another kind of optimizer'])}"
    if _can_go_on(optimizer, saved_name, ours, theirs) and _have_one_form(optimizer, saved):
        plan.findings.warnings.append(f"{said}, and loaded into {optimizer.name} with the saved hyperparameters.")
    else:
        plan.findings.problems.append(
            f"{said}, whose state {optimizer.name} cannot use. To start afresh, pass skip=[{dotted(path)!r}]"
        )


def _can_go_on(optimizer: OptimizerKind, saved_name: str, ours: set[str], theirs: set[str]) -> bool:
    families = _families_of(optimizer)
    if not saved_name:
        # The implementations of Adam differ in their other settings.
        return (
            "adam" in families and {"betas", "eps"} <= theirs and not theirs.isdisjoint(("amsgrad", "bias_correction"))
        )
    family = _IMPLEMENTATION.sub("", saved_name.lower())
    if family in families:
        return "adam" in family or not _are_namesakes(ours, theirs)  # the implementations of Adam have one state
    # A class that was renamed, or a subclass, has the settings that this one reads.
    if family in _TORCH_FAMILIES:
        return ours == theirs and _TORCH_FAMILIES.isdisjoint(families)
    return ours == theirs or (ours <= theirs and any(each in family for each in families))


def _are_namesakes(ours: set[str], theirs: set[str]) -> bool:
    """Two libraries' classes of one name, as Adafactor, each have several settings that the other lacks."""
    return len(ours - theirs) > 1 and len(theirs - ours) > 1


def _have_one_form(optimizer: OptimizerKind, saved: dict[str, Any]) -> bool:
    """bitsandbytes has the usual algorithms under the usual names, and keeps their state under names of its own."""
    fields = next((each for each in saved["state"].values() if isinstance(each, dict)), {})
    packages = {kind.__module__.partition(".")[0] for kind in _classes_of(optimizer)}
    if "bitsandbytes" in packages:
        return "exp_avg" not in fields
    return not (packages == {"torch"} and any(str(name).startswith(("state1", "__bnb")) for name in fields))


def _classes_of(optimizer: OptimizerKind) -> tuple[type, ...]:
    if isinstance(optimizer, UsualOptimizer):
        return type(innermost(optimizer.step_counter)).__mro__[:-1]
    masters = optimizer.masters if isinstance(optimizer, FlatOptimizer) else []
    return type(masters[0].stepped_by).__mro__[:-1] if masters else ()


def _families_of(optimizer: OptimizerKind) -> set[str]:
    """By the names of its class and its bases."""
    names = [optimizer.name, *(kind.__name__ for kind in _classes_of(optimizer))]
    return {_IMPLEMENTATION.sub("", name.lower()) for name in names} - {"", "optimizer"}


def _settings(groups: list[dict[str, Any]]) -> set[str]:
    return {key for group in groups for key in group}.difference(KEPT_FROM_TARGET, _SET_BY_SCHEDULERS)
