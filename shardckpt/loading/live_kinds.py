"""For values that are loaded as a whole: tensors take the class and the split of the live ones in their places."""

from argparse import Namespace
from collections.abc import Collection, Iterable
from dataclasses import is_dataclass
from operator import methodcaller
from types import SimpleNamespace
from typing import Any

import torch

from shardckpt.format.values import (
    ABSENT,
    CONTAINERS,
    SCALARS,
    Path,
    Tagged,
    Tree,
    children,
    leaves,
    lookup,
    rebuilt,
    tensors_in,
)
from shardckpt.loading.low_bit_state import whole_low_bit_state
from shardckpt.loading.plan import LoadPlan, Value, is_saved_by_parts
from shardckpt.loading.wrapped_optimizers import Ask, WrappedOptimizers
from shardckpt.ranks.job import is_distributed
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state import objects, placement, wrappers
from shardckpt.state.frameworks import questions
from shardckpt.state.leaves import flattened, holds_a_subclass, is_record, is_saved_subclass, torch_name
from shardckpt.state.nested_engines import REMEDY
from shardckpt.state.reviving import present_state, template_for
from shardckpt.state.saved_trees import is_optimizer_state
from shardckpt.state.target import stateful
from shardckpt.text import shown

_STATE_DICT = methodcaller("state_dict")


def stage_like(plan: LoadPlan, saved: Tree, path: Path, live: Any, libraries: Collection[str] = ()) -> Value:
    """`plan.stage`, with the tensors taking after those in `live`."""
    return plan.stage(_with_live_kinds(plan, saved, live, path), path, live, libraries)


def _with_live_kinds(
    plan: LoadPlan, saved: Tree, live: Any, path: Path, optimizers: WrappedOptimizers | None = None
) -> Tree:
    """The tree to stage. It follows `live` through containers, ordinary objects and objects with a state_dict()."""
    if isinstance(live, torch.Tensor) and isinstance(saved, StoredTensor):
        return _like(plan, live, saved, path) if placement.is_split(live) else saved
    if is_saved_subclass(saved):
        return _subclass(plan, saved, live, path)
    if type(saved) not in CONTAINERS and not is_record(saved):
        return saved
    if live is not ABSENT and type(live) not in CONTAINERS and (source := stateful(live)) is not None:
        _warn_of_a_hidden_master(plan, source, path)
        return state_for(plan, source, saved, path, present_state)[0] if _needs_live_kinds(source, saved) else saved
    if type(saved) is Tagged:
        return Tagged(saved.kind, _with_live_kinds(plan, saved.value, _as_described(live, saved), path, optimizers))
    if isinstance(live, SimpleNamespace) or is_dataclass(live):  # the writer had a dict
        live = objects.attributes(live)
    if optimizers and is_optimizer_state(saved):
        saved = optimizers.with_new_state(saved, live, path)
    changes = {
        key: new
        for key, item in children(saved)
        if type(item) not in SCALARS
        and (new := _with_live_kinds(plan, item, lookup(live, (key,)), (*path, key), optimizers)) is not item
    }
    return rebuilt(saved, [(key, changes.get(key, item)) for key, item in children(saved)]) if changes else saved


def state_for(plan: LoadPlan, source: Any, saved: Tree, path: Path, ask: Ask = _STATE_DICT) -> tuple[Tree, Any]:
    """The tree to stage for an object's load_state_dict, and its present state where that had to be asked for."""
    optimizers = WrappedOptimizers(plan, source, saved, ask) if is_distributed() and any(tensors_in(saved)) else None
    present = optimizers.present if optimizers else template_for(source, saved)
    return _with_live_kinds(plan, saved, present, path, optimizers), present


def _needs_live_kinds(source: Any, saved: Tree) -> bool:
    if isinstance(source, torch.utils.data.DataLoader):  # asking for its state would start its workers
        return False
    # state_dict() may be a collective, so tensors that only this rank has do not count.
    stored = (tensor for _, tensor in tensors_in(saved) if isinstance(tensor, StoredTensor))
    if is_distributed() and any(tensor.number >= 0 or tensor.sharded for tensor in stored):
        return True
    has_dtensors = any(map(questions.is_facade, _parameters_of(source)))
    return has_dtensors or any(holds_a_subclass(leaf) for _, leaf in leaves(saved))


def _parameters_of(source: Any) -> Iterable[torch.Tensor]:
    if isinstance(source, torch.optim.Optimizer):
        return (parameter for group in getattr(source, "param_groups", ()) for parameter in group["params"])
    return source.parameters() if isinstance(source, torch.nn.Module) else ()


def _warn_of_a_hidden_master(plan: LoadPlan, source: Any, path: Path) -> None:
    if isinstance(source, torch.nn.Module) and not plan.target.engines:
        if any(map(questions.has_hidden_master, source.parameters())):
            plan.warnings.append(f"{shown(path)} belongs to a ZeRO engine, whose next step undoes this load. {REMEDY}.")


def _as_described(live: Any, saved: Tagged) -> Any:
    """The parts of a live object, each where the saved object has its own."""
    if saved.kind == "namespace":
        return vars(live) if isinstance(live, Namespace) else ABSENT
    args, items = None, live
    if objects.is_named_tuple(live):
        args = [live._asdict().get(name, ABSENT) for _, name in children(lookup(saved.value, ("state", "_fields")))]
    if isinstance(live, dict):
        keys = (lookup(pair, (0,)) for _, pair in children(lookup(saved.value, ("items",))))
        items = [(key, dict.get(live, key, ABSENT) if type(key) in SCALARS else ABSENT) for key in keys]
    return {"args": args, "state": objects.attributes(live), "items": items}


def _subclass(plan: LoadPlan, saved: Tagged, live: Any, path: Path) -> Tree:
    if placement.is_split(live):
        return _like(plan, live, saved, path)
    if (state := whole_low_bit_state(plan, saved)) is not None:
        return state
    return _like(plan, live, saved, path) if _can_carry(plan, live, saved) else saved


def _can_carry(plan: LoadPlan, template: Any, stored: Tree) -> bool:
    """Whether a copy of it can take the saved values. A misfit is no error, since the object may not use that entry."""
    if isinstance(stored, StoredTensor):
        is_dense = isinstance(template, torch.Tensor) and placement.is_dense(template)
        return is_dense and (torch_name(template.dtype), template.shape) == (stored.dtype, stored.shape)
    if not plan.is_same_subclass(template, stored) or wrappers.rebuilt_with(template, lambda part: part) is None:
        return False
    parts = flattened(template)[0].items()
    return all(_can_carry(plan, part, lookup(stored.value, ("tensors", name))) for name, part in parts)


def _like(plan: LoadPlan, template: torch.Tensor, stored: Tree, path: Path) -> torch.Tensor:
    needs_parts = not placement.is_dense(template) and hasattr(template, "__tensor_flatten__")
    if needs_parts or is_saved_by_parts(template, stored):
        plan.fill(new := wrappers.copy_of(template.detach()), stored, path)
        return new
    new = torch.empty_like(template, device=questions.usual_home(template) if template.is_meta else None)
    plan.read_into(placement.hold(new, path, like=template), stored, path)
    if declared := getattr(template, placement.DECLARATION, None):
        setattr(new, placement.DECLARATION, declared)
    return new
