"""What a framework can add to a load."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shardckpt.format.values import Path, Tree
from shardckpt.loading.plan.collectives import Collective
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.state.framework import Layers
from shardckpt.state.module_view import ModuleView
from shardckpt.state.temporary import Changes


class ModuleState(NamedTuple):
    saved: dict[Any, Tree]  # by the module's names
    optional: frozenset[str] = frozenset()  # names that it does without


class PresentState(NamedTuple):
    """What an object's state_dict() gives now, which shows how the saved one is to be split."""

    state: Any
    adapt: Callable[[Any, Tree, Path], Tree] = lambda live, saved, path: saved  # sees each branch before the walk does


class LoadHooks:
    """Each does nothing here. None may change the target: it adds reads, steps or findings to the plan."""

    def arranged(self, plan: LoadPlan, saved: Tree, changes: Changes) -> Tree:
        """The tree as this rank is to see it. `changes` to the target last while the plan is made."""
        return saved

    def module_state(self, plan: LoadPlan, view: ModuleView, state: ModuleState, path: Path) -> ModuleState:
        return state

    def check_inner_module(self, plan: LoadPlan, module: torch.nn.Module, path: Path) -> None:
        """For one that the target shows only through another object's state."""

    def collectives(self, layers: Layers) -> list[Collective]:
        """They run once every rank has loaded."""
        return []

    def parameter_state(
        self, plan: LoadPlan, parameter: torch.Tensor, fields: dict[Any, Tree], path: Path
    ) -> dict[Any, Tree]:
        """One parameter's optimizer state, with Planned in the place of what the framework reads itself."""
        return fields

    def kept_settings(self, group: dict[str, Any]) -> tuple[str, ...]:
        """The keys of an optimizer's group that say how it is spread over the ranks."""
        return ()

    def subclass(self, plan: LoadPlan, saved: Tree) -> torch.Tensor | None:
        """A saved tensor subclass that the framework can make without a live one."""
        return None

    def present_state(self, plan: LoadPlan, owner: Any, saved: Tree, ask: Callable[[], Any]) -> PresentState | None:
        """For an object on one of several ranks. It calls `ask` exactly once, since that may be a collective."""
        return None


def hooks_of(plan: LoadPlan) -> list[LoadHooks]:
    return plan.target.frameworks.having(LoadHooks)
