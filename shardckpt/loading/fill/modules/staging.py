"""Reads an entry into a new value for load_state_dict, split like the live one and of its class."""

import torch
from torch import nn

from shardckpt.errors import UnsupportedError
from shardckpt.format.trees import ABSENT
from shardckpt.format.values import Path, Tree
from shardckpt.loading.fill.new_values import new_value
from shardckpt.loading.match.walk import Value
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.loading.plan.reads import Saved
from shardckpt.loading.plan.tensors import is_saved_by_parts, unset_growth
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state.module_view import ModuleView
from shardckpt.state.tensors import subclasses
from shardckpt.state.values.leaves import torch_name
from shardckpt.text import shown


def stage(plan: LoadPlan, view: ModuleView, name: str, saved: Tree, path: Path) -> Value:
    plan.findings.matched = True
    entry = view.state_dict.get(view.key_for(name), ABSENT)
    live = view.tensors.get(name)
    if plan.kinds.is_placeholder(live):
        raise UnsupportedError(
            f"{shown(path)} is split by ZeRO-3 or FSDP and has a load hook, which would need it whole."
        )
    if not isinstance(entry, torch.Tensor):
        return new_value(plan, saved, path, entry)
    if nn.parameter.is_lazy(entry):
        return new_value(plan, saved, path)

    like = entry if live is None else plan.tensors.real(live)
    plan.steps += plan.kinds.after_filling(like)
    if _needs_its_class(plan, entry, saved):
        return _by_parts(plan, entry if live is None else live, like, saved, path)
    if plan.kinds.is_split(like) or plan.tensors.may_resize(live):
        return _into_a_copy(plan, entry, live, like, saved, path)
    if isinstance(saved, StoredTensor) and isinstance(live, nn.Parameter) and saved.shape == entry.shape:
        if saved.dtype != torch_name(entry.dtype):
            saved = plan.tensors.master_of(saved)
        _note_for_masters(plan, live, saved)
    return new_value(plan, saved, path)


def _needs_its_class(plan: LoadPlan, entry: torch.Tensor, saved: Tree) -> bool:
    """Whether only a tensor of the entry's class can carry the values."""
    takes_plain = isinstance(saved, Saved) and subclasses.wraps_plain_elements(entry)
    has_parts = not plan.kinds.is_dense(entry) and hasattr(entry, "__tensor_flatten__")
    return (has_parts and not takes_plain) or is_saved_by_parts(entry, saved)


def _by_parts(plan: LoadPlan, tensor: torch.Tensor, like: torch.Tensor, saved: Tree, path: Path) -> Value:
    if is_saved_by_parts(tensor, saved) and not plan.tensors.fits_by_parts(tensor, saved, path):
        return lambda: tensor
    copy = subclasses.copy_of(like.detach())
    plan.tensors.resize_like(copy, tensor)
    plan.tensors.fill(copy, saved, path)
    return lambda: copy


def _into_a_copy(
    plan: LoadPlan, entry: torch.Tensor, live: torch.Tensor | None, like: torch.Tensor, saved: Tree, path: Path
) -> Value:
    """A copy has the live tensor's split, and its values wherever a resize leaves some."""
    copy = subclasses.plain_copy(like) if plan.kinds.hides_its_memory(like) else like.detach().clone()
    _note_for_masters(plan, live, saved)
    held = plan.kinds.hold(copy, path, like=like)
    may_resize = plan.tensors.may_resize(live)
    plan.tensors.read_into(held, saved, path, may_resize)
    if entry.is_meta and may_resize:
        plan.findings.problems += unset_growth(saved, held.shape, path)
    return lambda: copy


def _note_for_masters(plan: LoadPlan, live: torch.Tensor | None, saved: Tree) -> None:
    """An engine's masters are read from whatever their weights are noted to get."""
    if plan.target.engines and isinstance(saved, StoredTensor) and isinstance(live, nn.Parameter):
        plan.tensors.note_source(live, saved)
