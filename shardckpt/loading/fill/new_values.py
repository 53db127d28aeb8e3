"""Makes new values for a load_state_dict. Tensors get the class and the split of the live ones in their places."""

from functools import partial
from typing import Any

import torch

from shardckpt.checkpoint.view import Withheld
from shardckpt.errors import UsageError
from shardckpt.format.copies import VALUES
from shardckpt.format.trees import ABSENT, branches, is_branch, is_sequence, lookup, tensors_in
from shardckpt.format.values import Path, Tagged, Tree
from shardckpt.loading.hooks import PresentState, hooks_of
from shardckpt.loading.match.reviving import is_data, is_trained
from shardckpt.loading.match.walk import Destination, Entries, Value, descend, match
from shardckpt.loading.plan.meta_device import usual_device
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.loading.plan.reads import Saved
from shardckpt.loading.plan.tensors import is_saved_by_parts
from shardckpt.loading.plan.undo import Risk
from shardckpt.ranks.job import is_distributed
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state import pytorch
from shardckpt.state.framework import Engine
from shardckpt.state.saved_trees import is_by_position, is_optimizer_state
from shardckpt.state.stateful import Stateful, as_stateful, present_state
from shardckpt.state.tensors import marks, subclasses
from shardckpt.state.values.leaves import flattened, is_object, is_saved_subclass, torch_name, type_name
from shardckpt.text import shown


def new_value(plan: LoadPlan, saved: Tree, path: Path, live: Any = ABSENT) -> Value:
    """Reads a subtree into new tensors and containers. Its objects are rebuilt from those in `live`."""
    return match(live, saved, path, NewValues(plan))


class NewValues(Destination):
    def __init__(self, plan: LoadPlan, present: PresentState | None = None) -> None:
        """`present` is given inside an object's state."""
        super().__init__(plan.reviver)
        self.plan, self._present = plan, present

    def take(self, live: Any, saved: Tree, path: Path) -> Value | None:
        if type(saved) is Withheld:
            self.plan.findings.refuse(saved, path)
            return lambda: live
        if not is_data(live) and saved is not None and not _is_of_the_type(saved, live):
            if stateful := self.plan.target.frameworks.stateful(live):
                return self._inner_object(live, stateful, saved, path)
        if isinstance(saved, Saved):
            return self._tensor(live, saved, path)
        if is_saved_subclass(saved):
            return self._subclass(live, saved, path)
        if self._present and is_optimizer_state(saved):
            own = self.plan.without_others(saved, path) if is_by_position(saved) else saved
            return descend(live, self._present.adapt(live, own, path), path, self)
        return None

    def takes_all_entries(self, path: Path) -> bool:
        return not self.plan.keys_of_others(path)

    def pairs(self, live: Any, ours: Entries, theirs: dict[Any, Tree], path: Path) -> dict[Any, Tree]:
        theirs = without_data_of_others(self.plan, ours, theirs, path)
        if self._has_named_entries(live) and not self.plan.options.strict:
            for key in [key for key in ours if key not in theirs]:
                self.plan.findings.missing((*path, key))
                theirs[key] = ABSENT
        return theirs

    def _has_named_entries(self, live: Any) -> bool:
        """True of an object's state itself. A dict further in, such as a scheduler's milestones, is one value."""
        if not self._present or is_sequence(live):
            return False
        return live is self._present.state or pytorch.is_module_state(live)

    def in_object(self) -> Destination:
        return NewValues(self.plan) if self._present else self

    def _inner_object(self, live: Any, stateful: Stateful, saved: Tree, path: Path) -> Value:
        for hooks in hooks_of(self.plan) if isinstance(live, torch.nn.Module) else ():
            hooks.check_inner_module(self.plan, live, path)
        state = state_for(self.plan, live, stateful, saved, path)

        def loaded() -> Any:
            stateful.load_state_dict(state())
            return live

        return loaded

    def _tensor(self, live: Any, saved: Saved, path: Path) -> Value:
        if self.plan.kinds.is_split(live) and isinstance(saved, StoredTensor):
            new = self._like(live, saved, path)
        else:
            new = self.plan.reads.new_tensor(saved, _device_for(saved, live))
        if is_trained(live) and live.shape == new.shape and not live.is_meta:
            return partial(live.copy_, new)  # optimizers refer to it
        return lambda: new

    def _subclass(self, live: Any, saved: Tagged, path: Path) -> Value | None:
        plan, new = self.plan, None
        if not plan.kinds.is_split(live):
            made = (hooks.subclass(plan, saved) for hooks in hooks_of(plan))
            new = next((tensor for tensor in made if tensor is not None), None)
        if new is None and (plan.kinds.is_split(live) or self._can_carry(live, saved)):
            new = self._like(live, saved, path)
        if new is not None:
            return partial(live.copy_, new) if is_trained(live) and live.shape == new.shape else lambda: new
        plan.findings.problems.append(
            f"{shown(path)}: a {shown([lookup(saved.value, ('type',))])} in the checkpoint, and the target has no "
            "tensor like it there to rebuild it from. For an optimizer's state, put the optimizer itself in the target"
        )
        return lambda: live

    def _can_carry(self, template: Any, saved: Tree) -> bool:
        """Whether a copy of it can take the saved values. A misfit is no error: the object may not use that entry."""
        kinds = self.plan.kinds
        if isinstance(saved, StoredTensor):
            is_dense = isinstance(template, torch.Tensor) and kinds.is_dense(template)
            return is_dense and (torch_name(template.dtype), template.shape) == (saved.dtype, saved.shape)
        if not self.plan.tensors.is_same_subclass(template, saved):
            return False
        if subclasses.rebuilt_with(template, lambda part: part) is None:
            return False
        parts = flattened(template, kinds)[0].items()
        return all(self._can_carry(part, lookup(saved.value, ("tensors", name))) for name, part in parts)

    def _like(self, template: torch.Tensor, saved: Tree, path: Path) -> torch.Tensor:
        plan, kinds = self.plan, self.plan.kinds
        needs_parts = not kinds.is_dense(template) and hasattr(template, "__tensor_flatten__")
        if needs_parts or is_saved_by_parts(template, saved):
            new = subclasses.copy_of(template.detach())
            plan.tensors.fill(new, saved, path)
            return new
        new = torch.empty_like(template, device=usual_device(template, kinds) if template.is_meta else None)
        plan.reads.note_new(kinds.local(new))
        plan.tensors.read_into(kinds.hold(new, path, like=template), saved, path)
        marks.copy_marks(new, template)
        return new


def _device_for(saved: Saved, live: Any) -> torch.device | None:
    """What was on a GPU goes where the live tensor in its place is. An empty one is only a placeholder."""
    has_memory = isinstance(live, torch.Tensor) and not (live.is_meta or torch.nn.parameter.is_lazy(live))
    is_placed = has_memory and (live.numel() or not live.is_cpu)
    return live.device if is_placed and getattr(saved, "device", "cpu") != "cpu" else None


def without_data_of_others(plan: LoadPlan, ours: Entries, theirs: dict[Any, Tree], path: Path) -> dict[Any, Tree]:
    """A key that only other ranks had goes back to only those. A rank that now has that layer asks for it by name."""
    for key, kind in plan.keys_of_others(path).items():
        if key not in ours or kind == VALUES:
            theirs.pop(key, None)
    return theirs


def state_for(plan: LoadPlan, owner: Any, stateful: Stateful, saved: Tree, path: Path) -> Value:
    """What the object's load_state_dict is to be given."""
    if plan.findings.skips_inside(path):
        raise UsageError(f"{shown(path)} takes its state as a whole, so skip= cannot name a part of it.")
    if stateful.problem_with and (problem := stateful.problem_with(saved)):
        plan.findings.problems.append(f"{shown(path)}: {problem}")
    if stateful.is_per_rank:  # and asking for its state would start a loader's workers
        _note_exposure(plan, owner, stateful, ABSENT, saved)
        return new_value(plan, saved, path) if plan.tensors.has_same_ranks(path) else lambda: None
    present = _present_state(plan, owner, stateful, saved, path)
    plan.findings.objects.add(path)
    _note_exposure(plan, owner, stateful, present.state, saved)
    return match(present.state, saved, path, NewValues(plan, present=present))


def _note_exposure(plan: LoadPlan, owner: Any, stateful: Stateful, present: Any, saved: Tree) -> None:
    """torch's own objects, such as schedulers, take any state that has the form of theirs."""
    if not plan.options.check_first:
        return
    if not (stateful.problem_with or isinstance(owner, Engine)):
        if present is ABSENT and not stateful.is_per_rank:
            present = present_state(stateful)
        is_torchs = pytorch.defining_module(stateful.load_state_dict).startswith(("torch.optim.", "torch.amp."))
        if present is not ABSENT and not _have_one_form(present, saved):
            plan.exposure.raise_to(Risk.HIGH)
        elif _holds_others(present) or not (is_torchs or as_stateful(owner)):
            plan.exposure.raise_to(Risk.SOME)
    plan.exposure.objects.append((owner, stateful, present))


def _holds_others(state: Any) -> bool:
    """As a SequentialLR's has the states of its schedulers."""
    lists = (each for each in state.values() if isinstance(each, list)) if isinstance(state, dict) else ()
    return any(each and isinstance(each[0], dict) for each in lists)


def _have_one_form(present: Any, saved: Tree) -> bool:
    if isinstance(present, dict):
        return isinstance(saved, dict) and present.keys() <= saved.keys()
    return getattr(present, "shape", None) == getattr(saved, "shape", None) or type(saved) is Tagged


def _present_state(plan: LoadPlan, owner: Any, stateful: Stateful, saved: Tree, path: Path) -> PresentState:
    """state_dict() may be slow, or a collective. So it is called only where it can matter, and then on all ranks."""
    ask = partial(present_state, stateful)
    if is_distributed() and (any(tensors_in(saved)) or plan.view.differs_within(plan.renaming.origin(path))):
        watched = (hooks.present_state(plan, owner, saved, ask) for hooks in hooks_of(plan))
        return next(filter(None, watched), None) or PresentState(ask())
    may_hold_objects = any(is_branch(item) or type(item) is Tagged for _, item in branches(saved))
    needs_devices = any(getattr(item, "device", "cpu") != "cpu" for _, item in branches(saved))
    is_needed = may_hold_objects or needs_devices or is_object(saved) or not plan.options.strict
    return PresentState(ask() if is_needed else ABSENT)


def _is_of_the_type(saved: Tree, live: Any) -> bool:
    """Whether the saved object is the live one itself, as in a pickle, and not its state."""
    return is_object(saved) and lookup(saved.value, ("type_name",)) == type_name(live)


def holds_state_by_position(saved: Tree) -> bool:
    """Whether an optimizer's state in it means something only to the ranks that saved it."""
    if is_optimizer_state(saved):
        return is_by_position(saved)
    return any(holds_state_by_position(item) for _, item in branches(saved))
