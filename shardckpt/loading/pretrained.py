"""Loads weights that are as save_pretrained wrote them into a model that has them renamed or fused."""

from typing import Any, NamedTuple

from shardckpt.format.values import Path, TensorLeaf, Tree
from shardckpt.loading.plan import LoadPlan
from shardckpt.state.frameworks import huggingface
from shardckpt.state.frameworks.pretrained import Blueprint, NoAnswer
from shardckpt.state.module_view import ModuleView
from shardckpt.state.pretrained_weights import AS_IN_FILES, fitted
from shardckpt.text import shown, some_of


class InMemoryForm(NamedTuple):
    saved: dict[Any, Tree]
    optional: set[str]  # names that such files do not hold


def as_in_memory(plan: LoadPlan, view: ModuleView, saved: dict[Any, Tree], path: Path) -> InMemoryForm:
    """`saved` is by the view's names. A module's own checkpoint has the names that it wants, and is left as it is."""
    roles = [plan.role_at(path)] if not plan.renaming.pairs else plan.checkpoint.roles.values()
    is_as_in_files = any(role and role.details.get(AS_IN_FILES) for role in roles)
    optional: set[str] = set()
    if not is_as_in_files and (saved.keys() <= view.keys.keys() or view.keys.keys() <= saved.keys()):
        return InMemoryForm(saved, optional)
    for prefix, model in huggingface.outermost_models(view.parts):
        weights = {
            name.removeprefix(prefix): leaf
            for name, leaf in saved.items()
            if isinstance(name, str) and name.startswith(prefix) and isinstance(leaf, TensorLeaf)
        }
        if not weights or huggingface.adapter_configs(model):
            continue
        try:
            fit = fitted(Blueprint.of(model, len(view.keys)), weights, is_as_in_files)
        except NoAnswer:
            continue  # the names are compared as they are, and any that differ are reported
        if fit.conversions is None or not _suits(view, prefix, weights.keys(), fit.weights.keys()):
            continue
        ignored = [name for name in fit.extra if prefix + name not in view.keys and fit.blueprint.ignores(name)]
        if ignored:
            plan.skipped.append(f"{shown(path)}: {some_of(ignored, 3)}, which from_pretrained passes over too")
        replaced = {prefix + name for name in weights}
        saved = {name: value for name, value in saved.items() if name not in replaced}
        saved.update((prefix + name, leaf) for name, leaf in fit.weights.items() if name not in ignored)
        optional.update(prefix + name for name in fit.blueprint.shapes if fit.blueprint.may_lack(name))
    return InMemoryForm(saved, optional)


def _suits(view: ModuleView, prefix: str, before: Any, after: Any) -> bool:
    """A model whose layers were swapped for others may want the names that the files have."""
    return sum(prefix + name in view.keys for name in after) >= sum(prefix + name in view.keys for name in before)
