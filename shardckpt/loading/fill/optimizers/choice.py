"""Hands each optimizer to the planner for its kind."""

from typing import Any

from shardckpt.format.trees import without
from shardckpt.format.values import Path, Tree
from shardckpt.loading.fill.optimizers import flat
from shardckpt.loading.fill.optimizers.partitions import plan_partition
from shardckpt.loading.fill.optimizers.usual import plan_optimizer
from shardckpt.loading.hooks import hooks_of
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.state.optimizers.flat import PARTITIONS, FlatOptimizer
from shardckpt.state.optimizers.kinds import OptimizerKind
from shardckpt.state.optimizers.usual import UsualOptimizer
from shardckpt.state.saved_trees import is_optimizer_state
from shardckpt.text import shown


def plan_masters(plan: LoadPlan) -> None:
    """Call it after the modules."""
    for optimizer in plan.target.optimizers.values():
        if isinstance(optimizer, FlatOptimizer):
            flat.plan_masters(plan, optimizer)


def plan_optimizer_of_any_kind(plan: LoadPlan, optimizer: OptimizerKind, saved: Tree, path: Path) -> None:
    if not is_optimizer_state(saved):
        plan.findings.problems.append(f"{shown(path)}: the checkpoint holds no optimizer state here")
    elif PARTITIONS in saved and plan_partition(plan, optimizer, saved, path):
        return
    elif isinstance(optimizer, FlatOptimizer):
        flat.plan_flat_optimizer(plan, optimizer, _without_layout(plan, saved), path)
    else:
        assert isinstance(optimizer, UsualOptimizer)
        plan_optimizer(plan, optimizer, _without_layout(plan, saved), path)


def _without_layout(plan: LoadPlan, saved: dict[str, Any]) -> dict[str, Any]:
    """A saved optimizer without the settings that have to stay as the target has them."""
    kept = [
        ("param_groups", at, key)
        for at, group in enumerate(saved["param_groups"])
        for hooks in hooks_of(plan)
        for key in hooks.kept_settings(group)
    ]
    return without(saved, kept)
