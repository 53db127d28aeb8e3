"""Loads weights that are as save_pretrained wrote them into a model that has them renamed or fused."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from shardckpt.format.values import Path, TensorLeaf, Tree
from shardckpt.frameworks.huggingface.details import adapter_configs, outermost_models
from shardckpt.frameworks.huggingface.pretrained import Blueprint, NoAnswer
from shardckpt.frameworks.huggingface.weights import AS_IN_FILES, Fitted, fitted
from shardckpt.loading.hooks import ModuleState
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.shards.joint import Weights
from shardckpt.state.module_view import ModuleView
from shardckpt.text import shown, some_of


def as_in_memory(plan: LoadPlan, view: ModuleView, saved: dict[Any, Tree], path: Path) -> ModuleState:
    """`saved` is by the view's names. A module's own checkpoint has the names that it wants, and is left as it is."""
    is_as_in_files = _is_as_in_files(plan, path)
    if not is_as_in_files and (saved.keys() <= view.keys.keys() or view.keys.keys() <= saved.keys()):
        return ModuleState(saved)
    optional: set[str] = set()
    for prefix, model in outermost_models(view.parts):
        weights = _weights_under(prefix, saved)
        if (fit := _converted(view, prefix, model, weights, is_as_in_files)) is None:
            continue
        ignored = [name for name in fit.extra if prefix + name not in view.keys and fit.blueprint.ignores(name)]
        if ignored:
            plan.findings.skipped.append(f"{shown(path)}: {some_of(ignored, 3)}, which from_pretrained passes over too")
        saved = _exchanged(saved, prefix, weights, fit.weights, ignored)
        optional.update(prefix + name for name in fit.blueprint.shapes if fit.blueprint.may_lack(name))
    return ModuleState(saved, frozenset(optional))


def _is_as_in_files(plan: LoadPlan, path: Path) -> bool:
    """With rename=, the weights may come from any module of the checkpoint."""
    roles = plan.view.roles.values() if plan.renaming.pairs else [plan.role_at(path)]
    return any(role and role.details.get(AS_IN_FILES) for role in roles)


def _weights_under(prefix: str, saved: dict[Any, Tree]) -> Weights:
    return {
        name.removeprefix(prefix): leaf
        for name, leaf in saved.items()
        if isinstance(name, str) and name.startswith(prefix) and isinstance(leaf, TensorLeaf)
    }


def _converted(
    view: ModuleView, prefix: str, model: nn.Module, weights: Weights, is_as_in_files: bool
) -> Fitted | None:
    """None where the names are to be compared as they are, so that any which differ are reported."""
    if not weights or adapter_configs(model):
        return None
    try:
        fit = fitted(Blueprint.of(model, len(view.keys)), weights, is_as_in_files)
    except NoAnswer:
        return None
    if fit.conversions is None:
        return None
    # A model whose layers were swapped for others may want the names that the files have.
    return fit if _count_known(view, prefix, fit.weights) >= _count_known(view, prefix, weights) else None


def _count_known(view: ModuleView, prefix: str, names: Iterable[str]) -> int:
    return sum(prefix + name in view.keys for name in names)


def _exchanged(saved: dict[Any, Tree], prefix: str, old: Weights, new: Weights, ignored: list[str]) -> dict[Any, Tree]:
    """With the new weights, less the ignored ones, in the place of the old."""
    gone = {prefix + name for name in old}
    entries = {name: value for name, value in saved.items() if name not in gone}
    entries.update((prefix + name, leaf) for name, leaf in new.items() if name not in ignored)
    return entries
