"""Plans the load of a whole target: each entry by its kind, in an order that does not depend on the caller's."""

from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch

from shardckpt.checkpoint.older import weights_of_engines
from shardckpt.checkpoint.view import Withheld
from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.format.trees import ABSENT, branches, is_branch, is_plain, is_sequence, lookup
from shardckpt.format.values import SCALARS, Path, Tree
from shardckpt.loading.fill.data import PlainData, with_changes
from shardckpt.loading.fill.modules.entries import plan_module
from shardckpt.loading.fill.new_values import NewValues, holds_state_by_position, state_for
from shardckpt.loading.fill.optimizers.choice import plan_masters, plan_optimizer_of_any_kind
from shardckpt.loading.fill.optimizers.schedulers import in_group_order
from shardckpt.loading.fill.scales import check_scales
from shardckpt.loading.fill.state_dicts import check_state_dict
from shardckpt.loading.hooks import hooks_of
from shardckpt.loading.match.reviving import is_data, is_trained
from shardckpt.loading.match.walk import Destination, Entries, Value, descend, match
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.loading.plan.renaming import Renaming
from shardckpt.state import pytorch
from shardckpt.state.framework import Engine
from shardckpt.state.optimizers.flat import FlatOptimizer
from shardckpt.state.optimizers.kinds import OptimizerKind
from shardckpt.state.saved_trees import is_optimizer_state, kind_of, unpickled_weights, weights_path
from shardckpt.state.stateful import Stateful, as_stateful
from shardckpt.state.target import MODEL, Target, plain_loader_problem
from shardckpt.state.temporary import Changes, with_changes_undone
from shardckpt.state.tensors.kinds import Step
from shardckpt.state.values import objects
from shardckpt.text import dotted, shown, some_of


def plan_load(plan: LoadPlan, is_one_of_several: bool) -> None:
    findings, saved = plan.findings, unpickled_weights(plan.view.tree)
    if not isinstance(saved, dict):
        findings.problems.append(f"the checkpoint holds a {kind_of(saved)}, not a dict; use read()")
        return
    unused = plan.tensors.allow_resizing(plan.options.resize)
    if not is_one_of_several:  # or another pipeline stage may have it
        findings.problems += [
            f"{shown([name])}: named in resize=, and no tensor of the target" for name in sorted(unused)
        ]
    with_changes_undone(partial(_plan_entries, plan, saved))
    _find_other_skips(plan, saved, (), lambda node, _: dict(branches(node)))
    _find_other_skips(plan, plan.target.root, (), partial(_names_in, plan.target))
    if not findings.matched and not findings.problems:
        findings.unmatched = f"The checkpoint has {some_of(saved)}; the target has {some_of(plan.target.keys)}"


def _find_other_skips(plan: LoadPlan, node: Any, path: Path, entries: Callable[[Any, Path], Entries | None]) -> None:
    """A name in skip= may be of something that only one side has, or that lies in something else that is skipped."""
    if not plan.findings.unused_skips:
        return
    for key, item in (entries(node, path) or {}).items():
        at = (*path, key)
        plan.findings.is_skipped(at)  # which strikes the name off the unused ones
        if plan.findings.skips_inside(at):
            _find_other_skips(plan, item, at, entries)


def _names_in(target: Target, node: Any, path: Path) -> Entries | None:
    if path in target.modules:
        view = target.modules[path]
        return dict.fromkeys((*view.keys, *view.tensors, *(prefix[:-1] for prefix, _ in view.parts)))
    return target.entries(node, path)


def _plan_entries(plan: LoadPlan, saved: Tree, changes: Changes) -> None:
    saved = _as_the_target_names_it(plan, saved)
    for hooks in hooks_of(plan):
        saved = hooks.arranged(plan, saved, changes)
    structure = Structure(plan)
    write_back = descend(plan.target.root, saved, (), structure)
    plan_masters(plan)
    for plan_entry in structure.take_postponed():
        plan_entry()
    plan.steps.append(write_back)


def _as_the_target_names_it(plan: LoadPlan, saved: dict[Any, Tree]) -> Tree:
    target = plan.target
    pairs = dict(plan.options.rename)
    origins: dict[Path, Path] = {}
    has_a_model = isinstance(saved.get(MODEL), dict) or MODEL in pairs.values()
    if isinstance(target.given, torch.nn.Module) and not has_a_model:
        # A converted file has its weights under another customary key, or at its root.
        at = origins[(MODEL,)] = weights_path(saved)
        saved = {MODEL: lookup(saved, at)}
        prefix = dotted((*at, ""))
        pairs = {f"{MODEL}.{old.removeprefix(f'{MODEL}.').removeprefix(prefix)}": new for old, new in pairs.items()}
    plan.renaming = renaming = Renaming(weights_of_engines(saved, target.bundle_places) | pairs)
    renaming.origins.update(origins)
    saved = renaming.applied(saved, target.root, target.entries)
    findings = plan.findings
    findings.problems += [
        f"{shown([name])}: named in rename=, and not in the checkpoint" for name in renaming.unmatched
    ]
    findings.skipped += [f"{shown([name])}: another entry was renamed to it" for name in renaming.displaced]
    return saved


class Structure(Destination):
    """The top of the target, and each branch that holds more than data. Each of its entries has to find its own."""

    def __init__(self, plan: LoadPlan) -> None:
        super().__init__(plan.reviver)
        self.plan = plan
        self._data = PlainData(plan)
        self._is_fixed: dict[int, bool] = {}  # by the id of a branch of the target
        # Optimizers follow the modules' tensors, and schedulers the optimizers' groups.
        self._optimizers: list[Step] = []
        self._objects: list[Step] = []

    def take_postponed(self) -> list[Step]:
        postponed = self._optimizers + self._objects
        self._optimizers, self._objects = [], []
        return postponed

    def entries(self, live: Any, path: Path) -> Entries | None:
        return self.plan.target.entries(live, path)

    def looks_at_scalars(self, path: Path) -> bool:
        return True

    def check(self, live: Any, saved: Tree, path: Path) -> None:
        """Its branches stay the caller's own, so none is rebuilt."""

    def in_object(self) -> Destination:
        return NewValues(self.plan)

    def pairs(self, live: Any, ours: Entries, theirs: dict[Any, Tree], path: Path) -> dict[Any, Tree]:
        findings = self.plan.findings
        check_state_dict(self.plan, live, path)
        check_scales(self.plan, ours, theirs, path)
        gained = {key: theirs[key] for key in self.reviver.likes_for_gained(live, theirs)}
        if path:
            others = (
                key for key, item in theirs.items() if item is not ABSENT and key not in ours and key not in gained
            )
            findings.note_unexpected(path, others)
        found = dict.fromkeys(ours, ABSENT)
        for key, item in ours.items():
            if not findings.skips(at := (*path, key)):
                found[key] = self._saved_for(item, theirs.get(key, ABSENT), at)
        return found | gained

    def _saved_for(self, live: Any, saved: Tree, path: Path) -> Tree:
        plan = self.plan
        if pytorch.is_plain_loader(live) and (saved is not ABSENT or plan.options.strict):
            raise UnsupportedError(f"{plain_loader_problem(path)}.")
        if path[-1] in plan.keys_of_others(path[:-1]) and holds_state_by_position(saved):
            saved = ABSENT  # it is another stage's
        if saved is ABSENT and isinstance(live, Engine):  # saved by another framework
            self._objects.append(partial(plan.steps.append, partial(live.start_at, plan.view.checkpoint.manifest.step)))
        elif saved is ABSENT:
            plan.findings.missing(path)
        return saved

    def take(self, live: Any, saved: Tree, path: Path) -> Value | None:
        plan = self.plan
        if type(saved) is Withheld:
            plan.findings.refuse(saved, path)
        elif path in plan.target.modules:
            plan_module(plan, plan.target.modules[path], saved, path)
        elif (optimizer := plan.target.optimizers.get(path)) and _suits(optimizer, saved):
            self._optimizers.append(partial(plan_optimizer_of_any_kind, plan, optimizer, saved, path))
        elif self._holds_more_than_data(live, path) and self.entries(live, path) is not None:
            if _have_one_form(live, saved):
                return None
            plan.findings.problems.append(
                f"{shown(path)}: a {type(live).__name__} in the target, and not in the checkpoint"
            )
        elif not self._takes_as_one(live, saved, path):
            plan.findings.matched = True
            _require_a_writable_top(plan, live, path)
            return match(live, saved, path, self._data)
        return lambda: live

    def _takes_as_one(self, live: Any, saved: Tree, path: Path) -> bool:
        """Plans a tensor, or an object with a state_dict(). False for anything else."""
        plan = self.plan
        if isinstance(live, torch.Tensor) and (plan.kinds.is_dense(live) or hasattr(live, "__tensor_flatten__")):
            plan.tensors.fill(live, saved, path)
        elif not is_data(live) and (stateful := plan.target.frameworks.stateful(live)):
            plan.findings.matched = True
            self._objects.append(partial(_plan_object, plan, live, stateful, saved, path))
        else:
            return False
        return True

    def _holds_more_than_data(self, live: Any, path: Path) -> bool:
        if type(live) in SCALARS or as_stateful(live):  # a replay buffer has a generator beside its data
            return False
        if is_plain(live) and not pytorch.is_module_state(live):
            return False
        if isinstance(live, torch.Tensor):
            return is_trained(live) or self.plan.kinds.is_declared(live)
        if (entries := self.entries(live, path)) is None:
            is_live = isinstance(live, OptimizerKind) or pytorch.is_plain_loader(live)
            return is_live or self.plan.target.frameworks.stateful(live) is not None
        if id(live) not in self._is_fixed:
            inner = ((item, (*path, key)) for key, item in entries.items() if type(item) not in SCALARS)
            self._is_fixed[id(live)] = pytorch.is_module_state(live) or any(
                self._holds_more_than_data(*each) for each in inner
            )
        return self._is_fixed[id(live)]

    def built(self, live: Any, saved: Tree, items: dict[Any, Any], path: Path) -> Any:
        """Only what has changed is written, and so never an entry that stands for an engine."""
        ours = self.entries(live, path) or {}
        changed = {key: item for key, item in items.items() if item is not ours.get(key, ABSENT)}
        if path or live is self.plan.target.given or not changed:
            return with_changes(live, changed)
        return with_changes(self.plan.target.given, changed)  # a mapping of another class


def _plan_object(plan: LoadPlan, live: Any, stateful: Stateful, saved: Tree, path: Path) -> None:
    state = state_for(plan, live, stateful, saved, path)
    plan.steps.append(lambda: stateful.load_state_dict(in_group_order(plan, live, state())))


def _suits(optimizer: OptimizerKind, saved: Tree) -> bool:
    """A usual optimizer whose state has another form takes it like any other object."""
    return isinstance(optimizer, FlatOptimizer) or is_optimizer_state(saved)


def _have_one_form(live: Any, saved: Tree) -> bool:
    return is_branch(saved) and (is_sequence(live) == is_sequence(saved) or objects.is_named_tuple(live))


def _require_a_writable_top(plan: LoadPlan, live: Any, path: Path) -> None:
    given = plan.target.given
    if len(path) == 1 and isinstance(given, Mapping) and not isinstance(given, MutableMapping):
        if not objects.is_container(live):
            raise UsageError(f"{shown(())} cannot be written to, so its plain values cannot be loaded. Use a dict.")
