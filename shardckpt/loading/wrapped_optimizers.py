"""Splits state for optimizers inside another object's state_dict(). A new one has no tensors there that show how."""

from collections.abc import Iterator
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch

from shardckpt.format.values import ABSENT, CONTAINERS, SCALARS, Path, Tree, children, leaves, lookup, replaced
from shardckpt.loading.optimizer_state import StatePlanner
from shardckpt.loading.pairing import Pairing
from shardckpt.loading.plan import LoadPlan
from shardckpt.state.frameworks import pytorch, questions
from shardckpt.state.saved_trees import is_optimizer_state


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
        self._by_place = {at: each for at, each in found if each is not None and self._can_follow(each, at)}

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

    def without_them(self) -> Tree:
        return replaced(self._saved, dict.fromkeys(self._by_place))

    def with_new_state(self, path: Path) -> Tree:
        """The saved tree, with the split tensors planned that the optimizers do not have yet."""
        planned: dict[Path, Tree] = {}
        made: dict[int, torch.Tensor] = {}
        for place, optimizer in self._by_place.items():
            saved, groups = lookup(self._saved, place), optimizer.param_groups
            split = [(group, p) for group in groups for p in group["params"] if questions.is_facade(p)]
            if not split:
                continue
            pairing = Pairing(self._plan, [group["params"] for group in groups], saved, (*path, *place))
            for group, parameter in split:
                key, planner = pairing.key_of[id(parameter)], StatePlanner(self._plan, pairing, group, parameter, made)
                for at, leaf in leaves(saved["state"].get(key, {}), (*place, "state", key)):
                    if (live := lookup(self.present, at)) is ABSENT or live is None:
                        planned[at] = planner.with_split_parts(leaf, (*path, *at))
        return replaced(self._saved, planned)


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
