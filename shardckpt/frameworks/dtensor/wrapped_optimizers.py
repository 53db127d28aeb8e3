"""Splits state for optimizers inside another object's state_dict(). A new one has no tensors there that show how."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from types import MethodType
from typing import Any

import torch

from shardckpt.format.trees import ABSENT, CONTAINERS, children, leaves, lookup, replaced
from shardckpt.format.values import SCALARS, Path, Tree
from shardckpt.loading.fill.optimizers.pairing import Pairing
from shardckpt.loading.fill.optimizers.state import ParameterState
from shardckpt.loading.match.walk import Planned, match
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state import pytorch
from shardckpt.state.saved_trees import is_optimizer_state
from shardckpt.state.values.leaves import is_object
from shardckpt.text import shown


class WrappedOptimizers:
    """It calls the object's state_dict() exactly once, since that may be a collective."""

    def __init__(self, plan: LoadPlan, source: Any, saved: Tree, ask: Callable[[], Any]) -> None:
        self._plan, self._kinds, self._source = plan, plan.kinds, source
        # By `_identity`. Each optimizer comes with what its state_dict() returned, which keeps those ids taken.
        self._made: dict[tuple[int, int], tuple[Any, dict[str, Any]]] = {}
        with ExitStack() as hooks:
            for optimizer in _optimizers_in(source) if _has_optimizer_state(saved) else ():
                hooks.callback(optimizer.register_state_dict_post_hook(self._note).remove)
            self.present = ask()

    def _note(self, optimizer: Any, state_dict: dict[str, Any]) -> None:
        self._made[_identity(state_dict)] = optimizer, dict(state_dict)

    @cached_property
    def _takes_dtensors(self) -> bool:
        """An object that shows no DTensor may gather them itself, and then takes whole ones."""
        return isinstance(self._source, torch.optim.Optimizer) or self._has_dtensors(leaves(self.present))

    def with_new_state(self, live: Any, saved: Tree, path: Path) -> Tree:
        """An optimizer's saved state, with the split tensors planned that `live`, its present one, does not have."""
        optimizer, _ = self._made.get(_identity(live), (None, None))
        if optimizer is None or not self._can_follow(optimizer, saved, live):
            self._refuse_whole_tensors(saved, live, path)
            return saved
        plan, groups = self._plan, optimizer.param_groups
        if not (split := [(group, p) for group in groups for p in group["params"] if self._kinds.wrapper(p)]):
            return saved
        pairing = Pairing(plan, [group["params"] for group in groups], saved, path)
        was_unsplit = self._takes_dtensors and plan.view.checkpoint.has_only_whole_tensors
        planned: dict[Path, Tree] = {}
        made: dict[int, torch.Tensor] = {}
        for group, parameter in split:
            key = pairing.key_of[id(parameter)]
            into = ParameterState(plan, pairing, group, parameter, made, was_unsplit).in_object()
            for at, leaf in leaves(saved["state"].get(key, {}), ("state", key)):
                if type(leaf) not in SCALARS and ((found := lookup(live, at)) is ABSENT or found is None):
                    planned[at] = Planned(match(ABSENT, leaf, (*path, *at), into))
        return replaced(saved, planned)

    def _has_dtensors(self, found: Iterable[tuple[Path, Any]]) -> bool:
        return any(self._kinds.wrapper(leaf) for _, leaf in found)

    def _can_follow(self, optimizer: Any, saved: Any, live: Any) -> bool:
        """Whether positions mean the same on both sides, and each parameter has memory or is about to get it."""
        positions, groups = _positions(saved), [group["params"] for group in optimizer.param_groups]
        return (
            positions == _positions(live)
            and list(map(len, positions)) == list(map(len, groups))
            and all(type(key) is int for keys in positions for key in keys)
            and all(not p.is_meta or id(p) in self._plan.target.parameter_paths for group in groups for p in group)
        )

    def _refuse_whole_tensors(self, saved: Any, live: Any, path: Path) -> None:
        """Beside DTensors they fail at the next step, with an error that names no cause."""
        keys = chain.from_iterable(_positions(live)) if is_optimizer_state(live) else ()
        state = (found for key in keys for found in leaves(saved["state"].get(key), ("state", key)))
        lacks_parts = any(
            isinstance(leaf, StoredTensor) and leaf.sharded and lookup(live, at) is ABSENT for at, leaf in state
        )
        if lacks_parts and (self._takes_dtensors or self._has_dtensors(self._plan.target.named_tensors)):
            self._plan.findings.problems.append(
                f"{shown(path)}: saved split over ranks, and nothing shows how its optimizer is split now. Put the "
                "optimizer itself in the target"
            )


def _identity(state_dict: Any) -> tuple[int, int]:
    return id(lookup(state_dict, ("state",))), id(lookup(state_dict, ("param_groups",)))


def _positions(state_dict: Any) -> list[Any]:
    return [lookup(group, ("params",)) for group in state_dict["param_groups"]]


def _has_optimizer_state(saved: Tree) -> bool:
    if is_object(saved):
        return _has_optimizer_state(saved.value)
    inner = (item for _, item in children(saved) if type(item) not in SCALARS)
    return type(saved) in CONTAINERS and (is_optimizer_state(saved) or any(map(_has_optimizer_state, inner)))


def _optimizers_in(source: Any) -> Iterator[torch.optim.Optimizer]:
    """Those among its attributes, within containers, bound methods and other objects that have a state_dict()."""
    pending, seen = [source], {id(source)}
    while pending:
        node = pending.pop()
        if pytorch.takes_optimizer_hooks(node):
            yield node
        inner = [node.__self__] if type(node) is MethodType else [item for _, item in children(node)]
        if node is source or hasattr(type(node), "state_dict"):
            inner += getattr(node, "__dict__", {}).values()
        for item in inner:
            if type(item) not in SCALARS and id(item) not in seen:
                seen.add(id(item))
                pending.append(item)
