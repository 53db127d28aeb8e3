"""Plans the load of a whole target: each entry by its kind, in an order that does not depend on the caller's."""

from collections import deque
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch

from shardckpt.errors import UsageError
from shardckpt.format.values import (
    ABSENT,
    SCALARS,
    Path,
    Tagged,
    children,
    leaves,
    lookup,
    rebuilt,
    replaced,
    tensors_in,
)
from shardckpt.loading.flat_optimizers import plan_flat_optimizer, plan_masters
from shardckpt.loading.modules import plan_module
from shardckpt.loading.optimizers import plan_optimizer
from shardckpt.loading.plan import LoadPlan
from shardckpt.state import placement
from shardckpt.state.frameworks import torchdata
from shardckpt.state.frameworks.neutral import Engine, FlatOptimizer
from shardckpt.state.saved_trees import is_optimizer_state, weights_path
from shardckpt.state.target import MODEL, is_container, stateful
from shardckpt.stream.stored import StoredTensor
from shardckpt.text import shown, some_of

# Schedulers keep these by group position.
_PER_GROUP = ("base_lrs", "_last_lr", "min_lrs", "max_lrs", "lr_lambdas", "base_momentums", "max_momentums")
_Value = Callable[[], Any]


def plan_load(loading: LoadPlan) -> None:
    target, tree = loading.target, loading.checkpoint.tree
    if not isinstance(tree, dict):
        loading.problems.append(f"the checkpoint holds a {type(tree).__name__}, not a dict; use read()")
        return
    lone_module = isinstance(target.given, torch.nn.Module)
    walk = _Walk(loading)
    if lone_module and not isinstance(tree.get(MODEL), dict):
        at = weights_path(tree)
        plan_module(loading, target.modules[(MODEL,)], lookup(tree, at), (MODEL,), at)
        walk.container({key: item for key, item in target.root.items() if key != MODEL}, {}, {}, ())
    else:
        walk.container(target.root, target.given, tree, ())
    for optimizer in target.optimizers.values():
        if isinstance(optimizer, FlatOptimizer):
            plan_masters(loading, optimizer)
    for plan in walk.optimizers + walk.objects:
        plan()
    loading.steps += walk.assignments + [engine.refresh for engine in target.engines]
    if not loading.matched and not loading.problems:
        loading.unmatched = f"The checkpoint has {some_of(tree)}; the target has {some_of(target.root)}"


class _Walk:
    def __init__(self, loading: LoadPlan) -> None:
        self.loading = loading
        self.optimizers: list[Callable[[], None]] = []
        self.objects: list[Callable[[], None]] = []
        self.assignments: list[Callable[[], object]] = []

    def container(self, node: Any, given: Any, saved: Any, path: Path) -> _Value | None:
        """`given` is the caller's own container, where values are written back. Returns a tuple's new value."""
        loading = self.loading
        if isinstance(node, dict) != isinstance(saved, dict) or not is_container(saved):
            loading.problems.append(f"{shown(path)}: a {type(node).__name__} in the target, and not in the checkpoint")
            return None
        if path:
            loading.note_unexpected(path, (key for key, _ in children(saved) if lookup(node, (key,)) is ABSENT))
        values = {}
        for key, item in children(node):
            at = (*path, key)
            if not loading.skips(at):
                if value := self._entry(item, given, lookup(saved, (key,)), at):
                    values[key] = value
        if values and isinstance(given, tuple):
            return lambda: rebuilt(
                given, [(key, values[key]() if key in values else old) for key, old in children(given)]
            )
        if values and not isinstance(given, MutableMapping | list | deque):
            raise UsageError(f"{shown(path)} cannot be written to, so its plain values cannot be loaded. Use a dict.")
        self.assignments += [partial(_assign, given, key, value) for key, value in values.items()]
        return None

    def _entry(self, item: Any, parent: Any, saved: Any, path: Path) -> _Value | None:
        """Returns a value only for an entry that has to be assigned."""
        loading = self.loading
        if saved is ABSENT and isinstance(item, Engine):  # saved by another framework
            self.assignments.append(partial(item.start_at, loading.checkpoint.manifest.step))
        elif saved is ABSENT:
            loading.missing(path)
        elif path in loading.target.modules:
            plan_module(loading, loading.target.modules[path], saved, path, path)
        elif path in loading.target.optimizers and is_optimizer_state(saved):
            plan = plan_flat_optimizer if isinstance(item, FlatOptimizer) else plan_optimizer
            self.optimizers.append(partial(plan, loading, item, saved, path))
        elif isinstance(item, FlatOptimizer):
            loading.problems.append(f"{shown(path)}: the checkpoint holds no optimizer state here")
        else:
            return self._other_entry(item, parent, saved, path)
        return None

    def _other_entry(self, item: Any, parent: Any, saved: Any, path: Path) -> _Value | None:
        loading = self.loading
        descend = is_container(item) and (loading.skips_inside(path) or any(_is_live(leaf) for _, leaf in leaves(item)))
        if not isinstance(saved, StoredTensor) and (not descend or type(saved) is Tagged):
            saved = loading.own(saved, path)
        if saved is ABSENT:
            return None
        if descend:
            given = lookup(parent, path[-1:])
            return self.container(item, given if is_container(given) else item, saved, path)
        loading.matched = True
        if _is_fillable(item):
            loading.fill(item, saved, path)
        elif type(item) not in SCALARS and stateful(item) is not None:
            self.objects.append(partial(self._object, item, saved, path))
        else:
            return loading.stage(saved, path)
        return None

    def _object(self, item: Any, saved: Any, path: Path) -> None:
        loading, source = self.loading, stateful(item)
        if loading.skips_inside(path):
            raise UsageError(f"{shown(path)} takes its state as a whole, so skip= cannot name a part of it.")
        # Even where all ranks were at the same batch, that is another place in the data at another world size.
        if torchdata.is_loader(item) and not loading.has_same_ranks(path):
            return
        templates = {}
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if distributed and any(tensors_in(saved)) and not torchdata.is_loader(item):
            templates = {at: leaf for at, leaf in leaves(source.state_dict()) if placement.is_split(leaf)}
        state = _stage_like(loading, saved, templates, path)

        def load() -> None:
            source.load_state_dict(_in_group_order(loading, item, state()))
            if torchdata.is_loader(item):
                # An unbroken run made it before the save, so this has to come before the generators are restored.
                torchdata.start_iterator(item)

        loading.steps.append(load)


def _stage_like(loading: LoadPlan, saved: Any, templates: dict[Path, Any], path: Path) -> _Value:
    """Where the object's own tensors are split over ranks, only this rank's part is read."""
    copies = {}
    for at, template in templates.items():
        if (stored := lookup(saved, at)) is not ABSENT:
            copies[at] = torch.empty_like(template)
            loading.read_into(placement.hold(copies[at], (*path, *at), like=template), stored, (*path, *at))
    return loading.stage(replaced(saved, copies), path)


def _is_fillable(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and (placement.is_dense(item) or hasattr(item, "__tensor_flatten__"))


def _is_live(leaf: Any) -> bool:
    return type(leaf) not in SCALARS and (
        _is_fillable(leaf) or isinstance(leaf, FlatOptimizer) or stateful(leaf) is not None
    )


def _in_group_order(loading: LoadPlan, scheduler: Any, state: Any) -> Any:
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    order, count = loading.group_order.get(id(groups), ([], -1))
    if isinstance(state, dict) and order:
        for key in _PER_GROUP:
            if isinstance(state.get(key), list) and len(state[key]) == count:
                state[key] = [state[key][number] for number in order]
        for inner in state.get("_schedulers", ()):
            _in_group_order(loading, scheduler, inner)
    return state


def _assign(container: Any, key: Any, value: _Value) -> None:
    """In place where possible: the caller may hold the old list or dict under another name."""
    old, new = container[key], value()
    if type(old) is type(new) and isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif type(old) is type(new) and (isinstance(old, list) or (isinstance(old, deque) and old.maxlen == new.maxlen)):
        old.clear()
        old.extend(new)
    elif (
        type(old) is type(new) is np.ndarray
        and (old.shape, old.dtype) == (new.shape, new.dtype)
        and old.flags.writeable
    ):
        old[...] = new
    else:
        container[key] = new
