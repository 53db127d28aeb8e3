"""What the core sees of accelerate."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from shardckpt.format.values import Path, Tree
from shardckpt.frameworks.accelerate import hooks, offload
from shardckpt.frameworks.accelerate.accelerator import Counters, entries, is_accelerator, is_accumulating
from shardckpt.loading.hooks import LoadHooks, ModuleState
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.state.framework import Bundle, Framework, StandIns
from shardckpt.state.module_view import ModuleView
from shardckpt.state.pytorch import is_instance
from shardckpt.state.stateful import Stateful
from shardckpt.state.temporary import Changes


class Accelerate(Framework, LoadHooks):
    bundles = (Bundle(is_accelerator, entries, is_accumulating=is_accumulating),)

    def optimizer(self, optimizer: Any, stand_ins: Sequence[StandIns], path: Path) -> Any:
        is_wrapper = is_instance(optimizer, "accelerate.optimizer", "AcceleratedOptimizer")
        return optimizer.optimizer if is_wrapper else optimizer

    def stateful(self, value: object) -> Stateful | None:
        if type(value) is Counters:
            return Stateful(value.state_dict, value.load_state_dict, problem_with=value.problem_with)
        if type(value) is hooks.StateHooks:
            return Stateful(value.state_dict, value.load_state_dict, is_one_value=False)
        return None

    def stand_ins(self, module: nn.Module) -> StandIns | None:
        return offload.offloaded_in(module)

    def arranged(self, plan: LoadPlan, saved: Tree, changes: Changes) -> Tree:
        return hooks.with_hooks_planned(plan, saved)

    def module_state(self, plan: LoadPlan, view: ModuleView, state: ModuleState, path: Path) -> ModuleState:
        if isinstance(view.stand_ins, offload.Offloaded):
            loaded = (name for name in state.saved if name in view.tensors)
            wanted = {id(view.tensors[name]) for name in loaded if not plan.findings.is_skipped((*path, name))}
            plan.last_steps += view.stand_ins.steps_after_filling(wanted)
        return state
