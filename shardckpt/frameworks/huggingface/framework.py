"""What the core sees of transformers and PEFT."""

from collections.abc import Callable
from typing import Any

from torch import nn

from shardckpt.format.values import Path
from shardckpt.frameworks.huggingface.details import (
    adapter_configs,
    details_of,
    replaced_heads,
    resized_embeddings,
)
from shardckpt.frameworks.huggingface.loading import as_in_memory
from shardckpt.loading.hooks import LoadHooks, ModuleState
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.state.framework import Framework, Layers
from shardckpt.state.module_view import ModuleView


class HuggingFace(Framework, LoadHooks):
    def details(self, layers: Layers) -> dict[str, Any]:
        return details_of(layers)

    def frozen_to_keep(self, module: nn.Module, name_of_key: Callable[[str], str]) -> Callable[[str], bool] | None:
        if not (adapters := adapter_configs(module).keys()):
            return None
        unpublished = set(map(name_of_key, resized_embeddings(module) + replaced_heads(module)))
        return lambda name: name in unpublished or not adapters.isdisjoint(name.split("."))

    def module_state(self, plan: LoadPlan, view: ModuleView, state: ModuleState, path: Path) -> ModuleState:
        return as_in_memory(plan, view, state.saved, path)
