"""Plans the load of a whole target: each entry by its kind, in an order that does not depend on the caller's."""

from collections import OrderedDict, deque
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch

from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.format.values import ABSENT, SCALARS, Path, Tagged, Tree, children, leaves, lookup, rebuilt
from shardckpt.loading.containers import DataPlanner
from shardckpt.loading.flat_optimizers import plan_flat_optimizer, plan_masters
from shardckpt.loading.model_parts import arranged, without_layout
from shardckpt.loading.modules import plan_module
from shardckpt.loading.optimizers import plan_optimizer
from shardckpt.loading.partitions import plan_partition
from shardckpt.loading.plan import LoadPlan, Value, marks_in, only_other_ranks_saved
from shardckpt.loading.renaming import Renaming
from shardckpt.loading.stateful import plan_stateful
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state import placement
from shardckpt.state.frameworks import pytorch
from shardckpt.state.frameworks.neutral import Engine, FlatOptimizer
from shardckpt.state.part_names import PARTITIONS
from shardckpt.state.saved_trees import is_optimizer_state, kind_of, unpickled_weights, weights_path
from shardckpt.state.target import MODEL, is_container, plain_loader_problem, stateful
from shardckpt.state.temporary import Changes, with_changes_undone
from shardckpt.text import dotted, shown, some_of


def plan_load(plan: LoadPlan) -> None:
    target, saved = plan.target, unpickled_weights(plan.tree)
    if not isinstance(saved, dict):
        plan.problems.append(f"the checkpoint holds a {kind_of(saved)}, not a dict; use read()")
        return
    walk = _Walk(plan)

    def plan_entries(changes: Changes) -> None:
        own = arranged(plan, _as_the_target_names_it(plan, saved), changes)
        walk.container(target.root, target.given, own, ())
        for optimizer in target.optimizers.values():
            if isinstance(optimizer, FlatOptimizer):
                plan_masters(plan, optimizer)
        for plan_entry in walk.optimizers + walk.objects:
            plan_entry()

    with_changes_undone(plan_entries)
    plan.steps += walk.assignments + [engine.refresh for engine in target.engines]
    if plan.left_in_parts:
        plan.warnings.append(
            f"{some_of(map(shown, plan.left_in_parts), 3)}: a tensor subclass came back as a dict of parts, since the "
            "target shows no tensor like it there. For an optimizer's state, put the optimizer itself in the target."
        )
    if plan.unused_skips:
        for path, _ in leaves(saved):
            plan.is_skipped(path)
    if not plan.matched and not plan.problems:
        plan.unmatched = f"The checkpoint has {some_of(saved)}; the target has {some_of(target.root)}"


def _as_the_target_names_it(plan: LoadPlan, saved: dict[Any, Tree]) -> Tree:
    pairs, origins = dict(plan.options.rename), {}
    is_lone_module = isinstance(plan.target.given, torch.nn.Module)
    if is_lone_module and not isinstance(saved.get(MODEL), dict) and MODEL not in pairs.values():
        at = origins[(MODEL,)] = weights_path(saved)
        saved, prefix = {MODEL: lookup(saved, at)}, dotted((*at, ""))
        pairs = {f"{MODEL}.{old.removeprefix(f'{MODEL}.').removeprefix(prefix)}": new for old, new in pairs.items()}
    plan.renaming = renaming = Renaming(pairs)
    renaming.origins.update(origins)
    saved = renaming.applied(saved, plan.target.root)
    plan.problems += [f"{shown([name])}: named in rename=, and not in the checkpoint" for name in renaming.unmatched]
    plan.skipped += [f"{shown([name])}: another entry was renamed to it" for name in renaming.displaced]
    return saved


class _Walk:
    def __init__(self, plan: LoadPlan) -> None:
        self.plan = plan
        self.optimizers: list[Callable[[], None]] = []
        self.objects: list[Callable[[], None]] = []
        self.assignments: list[Callable[[], object]] = []
        self._data = DataPlanner(plan)

    def container(self, node: Any, given: Any, saved: Tree, path: Path) -> Value | None:
        """`given` is the caller's own container, where values are written back. Returns a tuple's new value."""
        plan = self.plan
        if isinstance(node, dict) != isinstance(saved, dict) or not is_container(saved):
            plan.problems.append(f"{shown(path)}: a {type(node).__name__} in the target, and not in the checkpoint")
            return None
        self._warn_of_a_state_dict(node, path)
        if path:
            unexpected = (key for key, item in children(saved) if item is not ABSENT and lookup(node, (key,)) is ABSENT)
            plan.note_unexpected(path, unexpected)
        values = {}
        for key, item in children(node):
            at = (*path, key)
            if not plan.skips(at) and (value := self._entry(item, given, lookup(saved, (key,)), at)):
                values[key] = value
        if values and isinstance(given, tuple):
            return lambda: rebuilt(
                given, [(key, values[key]() if key in values else old) for key, old in children(given)]
            )
        if not isinstance(given, MutableMapping | list | deque):
            if any(not is_container(node[key]) for key in values):
                raise UsageError(
                    f"{shown(path)} cannot be written to, so its plain values cannot be loaded. Use a dict."
                )
        self.assignments += [partial(_assign, given, key, value) for key, value in values.items()]
        return None

    def _warn_of_a_state_dict(self, node: Any, path: Path) -> None:
        if _is_module_state(node) or is_optimizer_state(node):
            self.plan.warnings.append(
                f"{shown(path)} of the target is a state_dict(). Its owner does not learn of the load, so whatever is "
                "not one of its present tensors is not restored. Pass the module or optimizer itself."
            )

    def _entry(self, item: Any, parent: Any, saved: Tree, path: Path) -> Value | None:
        """Returns a value only for an entry that may have to be assigned."""
        plan = self.plan
        if pytorch.is_plain_loader(item) and (saved is not ABSENT or plan.options.strict):
            raise UnsupportedError(f"{plain_loader_problem(path)}.")
        if saved is ABSENT and isinstance(item, Engine):  # saved by another framework
            self.assignments.append(partial(item.start_at, plan.checkpoint.manifest.step))
        elif saved is ABSENT:
            plan.missing(path)
        elif path in plan.target.modules:
            plan_module(plan, plan.target.modules[path], saved, path)
        elif path in plan.target.optimizers and is_optimizer_state(saved):
            self.optimizers.append(partial(_plan_optimizer, plan, item, saved, path))
        elif isinstance(item, FlatOptimizer):
            plan.problems.append(f"{shown(path)}: the checkpoint holds no optimizer state here")
        else:
            return self._other_entry(item, parent, saved, path)
        return None

    def _other_entry(self, item: Any, parent: Any, saved: Tree, path: Path) -> Value | None:
        plan = self.plan
        descend = is_container(item) and (plan.skips_inside(path) or _has_a_fixed_shape(item))
        of_all_ranks = saved
        if not isinstance(saved, StoredTensor) and (not descend or type(saved) is Tagged):
            saved = plan.own(saved, path)
            if saved is ABSENT and plan.saved_rank is not None:
                plan.warnings.append(only_other_ranks_saved(path))
        if saved is ABSENT:
            return None
        if descend:
            given = lookup(parent, path[-1:])
            return self.container(item, given if is_container(given) else item, saved, path)
        plan.matched = True
        if isinstance(item, torch.Tensor) and (placement.is_dense(item) or hasattr(item, "__tensor_flatten__")):
            plan.fill(item, saved, path)
        elif type(item) not in SCALARS and stateful(item) is not None:
            per_rank = [] if saved is of_all_ranks else marks_in(of_all_ranks)
            self.objects.append(partial(plan_stateful, plan, item, saved, per_rank, path))
        else:
            self._warn_of_a_state_dict(item, path)
            return self._data.value(item, saved, path)
        return None


def _plan_optimizer(plan: LoadPlan, optimizer: Any, saved: dict[str, Any], path: Path) -> None:
    if PARTITIONS in saved and plan_partition(plan, optimizer, saved, path):
        return
    plan_entry = plan_flat_optimizer if isinstance(optimizer, FlatOptimizer) else plan_optimizer
    plan_entry(plan, optimizer, without_layout(saved), path)


def _is_module_state(node: Any) -> bool:
    return type(node) is OrderedDict and pytorch.module_versions(node) is not None


def _has_a_fixed_shape(node: Any) -> bool:
    """Whether something in it is more than data, so that each of its entries has to find its own saved one."""
    if is_container(node):
        return _is_module_state(node) or any(_has_a_fixed_shape(item) for _, item in children(node))
    if isinstance(node, torch.Tensor):
        return (
            isinstance(node, torch.nn.Parameter) or node.requires_grad and node.is_leaf or placement.is_declared(node)
        )
    return type(node) not in SCALARS and (
        isinstance(node, FlatOptimizer) or pytorch.is_plain_loader(node) or stateful(node) is not None
    )


def _assign(container: Any, key: Any, value: Value) -> None:
    if (new := value()) is not container[key]:
        container[key] = new
