"""Splits state for optimizers inside another object's state_dict(). A new one has no tensors there that show how."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from types import MethodType
from typing import Any

import torch

from shardckpt.format.values import ABSENT, CONTAINERS, SCALARS, Path, Tree, children, leaves, lookup
from shardckpt.loading.optimizer_state import StatePlanner
from shardckpt.loading.pairing import Pairing
from shardckpt.loading.plan import LoadPlan, Value
from shardckpt.state.frameworks import pytorch, questions
from shardckpt.state.leaves import local_part_of
from shardckpt.state.saved_trees import is_optimizer_state
from shardckpt.stream.stored import StoredTensor


class WrappedOptimizers:
    """It calls the object's state_dict() exactly once, since that may be a collective."""

    def __init__(self, plan: LoadPlan, source: Any, saved: Tree) -> None:
        self._plan, self._saved = plan, saved
        places = list(_optimizer_places(saved, ()))
        made: list[tuple[Any, Any]] = []  # each optimizer, with the groups that its state_dict() returned
        with ExitStack() as hooks:
            for optimizer in _optimizers_in(source) if places else ():
                hook = optimizer.register_state_dict_post_hook(lambda by, own: made.append((by, own["param_groups"])))
                hooks.callback(hook.remove)
            self.present = source.state_dict()
        maker_of = {id(groups): optimizer for optimizer, groups in made}
        found = ((at, maker_of.get(id(lookup(self.present, (*at, "param_groups"))))) for at in places)
        self.by_place = {at: each for at, each in found if each is not None and self._can_follow(each, at)}

    def _can_follow(self, optimizer: Any, place: Path) -> bool:
        """Whether positions mean the same on both sides, and each parameter has memory or is about to get it."""
        saved, present = (lookup(tree, (*place, "param_groups")) for tree in (self._saved, self.present))
        positions, groups = [group["params"] for group in saved], [group["params"] for group in optimizer.param_groups]
        return (
            positions == [lookup(group, ("params",)) for group in present]
            and list(map(len, positions)) == list(map(len, groups))
            and all(type(key) is int for keys in positions for key in keys)
            and all(not p.is_meta or id(p) in self._plan.target.parameter_paths for group in groups for p in group)
        )

    def plan_new_state(self, path: Path) -> dict[Path, Value]:
        """By their places, the split tensors that the optimizers do not have yet."""
        values: dict[Path, Value] = {}
        made: dict[int, torch.Tensor] = {}
        for place, optimizer in self.by_place.items():
            saved, groups = lookup(self._saved, place), optimizer.param_groups
            split = [(group, p) for group in groups for p in group["params"] if questions.is_facade(p)]
            if not split:
                continue
            pairing = Pairing(self._plan, [group["params"] for group in groups], saved, (*path, *place))
            for group, parameter in split:
                key, planner = pairing.key_of[id(parameter)], StatePlanner(self._plan, pairing, group, parameter, made)
                for at, leaf in leaves(saved["state"].get(key, {}), (*place, "state", key)):
                    if lookup(self.present, at) is ABSENT and self._is_to_be_split(leaf, parameter):
                        values[at] = planner.value(leaf, ABSENT, (*path, *at))
        return values

    def _is_to_be_split(self, saved: Tree, parameter: torch.Tensor) -> bool:
        """What a split model's optimizer kept whole stays whole."""
        if not isinstance(saved, StoredTensor):
            return local_part_of(saved) is not ABSENT
        return saved.sharded or (saved.shape == parameter.shape != () and self._was_nothing_split)

    @cached_property
    def _was_nothing_split(self) -> bool:
        return not any(tensor.sharded for tensor in self._plan.checkpoint.tensors)


def _optimizer_places(saved: Tree, place: Path) -> Iterator[Path]:
    if is_optimizer_state(saved):
        yield place
        return
    for key, item in children(saved):
        if type(item) in CONTAINERS:
            yield from _optimizer_places(item, (*place, key))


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
