"""What the core sees of transformers and PEFT.

Weights that are as save_pretrained wrote them load into a model that has them renamed or fused.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from shardckpt.format.values import Path, TensorLeaf, Tree
from shardckpt.frameworks.huggingface.details import (
    adapter_configs,
    details_of,
    outermost_models,
    replaced_heads,
    resized_embeddings,
)
from shardckpt.frameworks.huggingface.pretrained import Blueprint, NoAnswer
from shardckpt.frameworks.huggingface.weights import AS_IN_FILES, fitted
from shardckpt.loading.hooks import LoadHooks, ModuleState
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.state.framework import Framework, Layers
from shardckpt.state.module_view import ModuleView
from shardckpt.text import shown, some_of


class HuggingFace(Framework, LoadHooks):
    def details(self, layers: Layers) -> dict[str, Any]:
        return details_of(layers)

    def frozen_to_keep(self, module: nn.Module, name_of_key: Callable[[str], str]) -> Callable[[str], bool] | None:
        if not (adapters := adapter_configs(module).keys()):
            return None
        unpublished = set(map(name_of_key, resized_embeddings(module) + replaced_heads(module)))
        return lambda name: name in unpublished or not adapters.isdisjoint(name.split("."))

    def module_state(self, plan: LoadPlan, view: ModuleView, state: ModuleState, path: Path) -> ModuleState:
        return _as_in_memory(plan, view, state.saved, path)


def _as_in_memory(plan: LoadPlan, view: ModuleView, saved: dict[Any, Tree], path: Path) -> ModuleState:
    """`saved` is by the view's names. A module's own checkpoint has the names that it wants, and is left as it is."""
    roles = [plan.role_at(path)] if not plan.renaming.pairs else plan.view.roles.values()
    is_as_in_files = any(role and role.details.get(AS_IN_FILES) for role in roles)
    optional: set[str] = set()
    if not is_as_in_files and (saved.keys() <= view.keys.keys() or view.keys.keys() <= saved.keys()):
        return ModuleState(saved, frozenset(optional))
    for prefix, model in outermost_models(view.parts):
        weights = {
            name.removeprefix(prefix): leaf
            for name, leaf in saved.items()
            if isinstance(name, str) and name.startswith(prefix) and isinstance(leaf, TensorLeaf)
        }
        if not weights or adapter_configs(model):
            continue
        try:
            fit = fitted(Blueprint.of(model, len(view.keys)), weights, is_as_in_files)
        except NoAnswer:
            continue  # the names are compared as they are, and any that differ are reported
        if fit.conversions is None or not _suits(view, prefix, weights.keys(), fit.weights.keys()):
            continue
        ignored = [name for name in fit.extra if prefix + name not in view.keys and fit.blueprint.ignores(name)]
        if ignored:
            plan.findings.skipped.append(f"{shown(path)}: {some_of(ignored, 3)}, which from_pretrained passes over too")
        replaced = {prefix + name for name in weights}
        saved = {name: value for name, value in saved.items() if name not in replaced}
        saved.update((prefix + name, leaf) for name, leaf in fit.weights.items() if name not in ignored)
        optional.update(prefix + name for name in fit.blueprint.shapes if fit.blueprint.may_lack(name))
    return ModuleState(saved, frozenset(optional))


def _suits(view: ModuleView, prefix: str, before: Any, after: Any) -> bool:
    """A model whose layers were swapped for others may want the names that the files have."""
    return sum(prefix + name in view.keys for name in after) >= sum(prefix + name in view.keys for name in before)
