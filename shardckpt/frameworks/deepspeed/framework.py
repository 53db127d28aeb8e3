"""What the core sees of DeepSpeed."""

from typing import Any

import torch
from torch import nn

from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.format.values import Path, Tree
from shardckpt.frameworks.deepspeed.engine import aliases, entries, is_engine
from shardckpt.frameworks.deepspeed.engine_state import EngineState
from shardckpt.frameworks.deepspeed.loading_parts import arranged
from shardckpt.frameworks.deepspeed.parameters import Zero3Kind, has_hidden_master, may_be_a_placeholder, splits
from shardckpt.frameworks.deepspeed.saving_parts import capture_of_parts
from shardckpt.loading.hooks import LoadHooks, ModuleState
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.ranks.team import Team
from shardckpt.saving.hooks import SaveHooks
from shardckpt.state.capture import Capture
from shardckpt.state.framework import Bundle, Framework, Replicas
from shardckpt.state.module_view import ModuleView
from shardckpt.state.target import Target
from shardckpt.state.temporary import Changes
from shardckpt.text import shown

_REMEDY = "Put the engine itself in the target, and not behind another object's state_dict()"


class DeepSpeed(Framework, SaveHooks, LoadHooks):
    tensor_kinds = (Zero3Kind(),)
    bundles = (Bundle(is_engine, entries, aliases, lambda engine: EngineState(engine).is_accumulating()),)

    def replicas(self, wrapper_or_engine: object) -> Replicas | None:
        """An engine's parameters have the names of the whole model, so all ranks that hold one are replicas."""
        if not isinstance(wrapper_or_engine, EngineState):
            return None
        return Replicas(wrapper_or_engine.engine.module.parameters(), 0)

    def check_inner_state(self, value: object, path: Path) -> None:
        if isinstance(value, nn.Module):
            _check_inner_module(value, path)

    def check_empty_tensor(self, tensor: torch.Tensor, path: Path) -> None:
        if may_be_a_placeholder(tensor) and _is_named_like_a_weight(path):
            raise UnsupportedError(
                f"{shown(path)} is empty, as a state_dict() has the weights under ZeRO-3. Put the engine itself in the "
                "target, or its module for the weights alone."
            )

    def capture(self, target: Target, team: Team) -> Capture | None:
        return capture_of_parts(target, team)

    def arranged(self, plan: LoadPlan, saved: Tree, changes: Changes) -> Tree:
        return arranged(plan, saved, changes)

    def module_state(self, plan: LoadPlan, view: ModuleView, state: ModuleState, path: Path) -> ModuleState:
        if not plan.target.engines and any(map(has_hidden_master, view.tensors.values())):
            raise UsageError(
                f"{shown(path)} belongs to a ZeRO engine, whose next step would undo this load. Pass the engine."
            )
        return state

    def check_inner_module(self, plan: LoadPlan, module: nn.Module, path: Path) -> None:
        if not plan.target.engines and any(map(has_hidden_master, module.parameters())):
            plan.findings.problems.append(
                f"{shown(path)}: it belongs to a ZeRO engine, whose next step would undo this load. {_REMEDY}"
            )

    def kept_settings(self, group: dict[str, Any]) -> tuple[str, ...]:
        return tuple(key for key in ("moe", "name") if key in group) if group.get("moe") is True else ()


def _check_inner_module(module: nn.Module, path: Path) -> None:
    if any(each.requires_grad and splits(each) and not each.numel() for each in module.parameters()):
        raise UnsupportedError(f"{shown(path)} is split by ZeRO-3, so its state_dict() has no weights. {_REMEDY}.")
    if is_engine(module):
        raise UnsupportedError(f"{shown(path)} is an engine, whose state_dict() lacks its optimizer. {_REMEDY}.")


def _is_named_like_a_weight(path: Path) -> bool:
    """Once it is in a state_dict(), a parameter of ZeRO-3 is an empty tensor like any other."""
    name = path[-1] if path else None
    return isinstance(name, str) and ("." in name or name in ("weight", "bias"))
