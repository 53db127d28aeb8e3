"""What the core sees of DTensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

from shardckpt.format.values import Tree
from shardckpt.frameworks.dtensor.kind import DTensorKind, ranks_of_one_replica
from shardckpt.frameworks.dtensor.wrapped_optimizers import WrappedOptimizers
from shardckpt.frameworks.torchao import float8
from shardckpt.loading.hooks import LoadHooks, PresentState
from shardckpt.loading.plan.collectives import Collective
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.state.framework import Framework, Layers


class DTensors(Framework, LoadHooks):
    def __init__(self) -> None:
        self._kind = DTensorKind()
        self.tensor_kinds = (self._kind,)

    def collectives(self, layers: Layers) -> list[Collective]:
        """These compute the float8 scales again that were computed from the weights before the load."""
        return [
            Collective(name, ranks_of_one_replica(weight), partial(float8.compute_scale, layer))
            for name, layer in layers
            if float8.is_float8_layer(layer)
            for weight in layer.parameters(recurse=False)
            if self._kind.matches(weight) and float8.has_scale(self._kind.local_tensor(weight))
        ]

    def present_state(self, plan: LoadPlan, owner: Any, saved: Tree, ask: Callable[[], Any]) -> PresentState | None:
        optimizers = WrappedOptimizers(plan, owner, saved, ask)
        return PresentState(optimizers.present, optimizers.with_new_state)
