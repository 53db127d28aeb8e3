"""Plans the load of a module."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.format.manifest import TRAINABLE_ONLY
from shardckpt.format.values import ABSENT, OMITTED, Path, Tagged, lookup
from shardckpt.loading.plan import LoadPlan
from shardckpt.state import fingerprint, placement
from shardckpt.state.frameworks import pytorch, questions
from shardckpt.state.leaves import torch_name
from shardckpt.state.target import ModuleView
from shardckpt.stream.stored import StoredTensor
from shardckpt.text import log, shown, some_of


def plan_module(loading: LoadPlan, view: ModuleView, saved: Any, path: Path, saved_path: Path) -> None:
    if not isinstance(saved, dict):
        loading.problems.append(f"{shown(path)}: a module in the target, and {type(saved).__name__} in the checkpoint")
        return
    if not loading.target.engines and any(map(questions.has_hidden_master, view.tensors.values())):
        raise UsageError(
            f"{shown(path)} belongs to a ZeRO engine, whose next step would undo this load. Pass the engine."
        )
    saved = _without_wrapper_prefix(saved, view)
    if view.keys and saved.keys().isdisjoint(view.keys):
        loading.problems.append(
            f"{shown(path)}: no name matches. The checkpoint has {some_of(saved, 3)}; "
            f"the target has {some_of(view.keys, 3)}"
        )
        return
    loading.note_unexpected(path, (name for name in saved if name not in view.keys))
    transforming = tuple(prefix for prefix, part in view.submodules.items() if pytorch.transforms_on_load(part))
    present = {id(view.tensors[name]) for name in saved if name in view.tensors}
    staged: dict[str, Callable[[], Any]] = {}
    filled = []
    for name in view.keys:
        at, live = (*path, name), view.live(name)
        if loading.skips(at):
            continue
        if name not in saved:
            base_left_out = loading.checkpoint.manifest.partial == TRAINABLE_ONLY and not getattr(
                live, "requires_grad", True
            )
            if not base_left_out and (live is None or id(live) not in present):
                loading.missing(at)
            continue
        value = saved[name] if isinstance(saved[name], StoredTensor) else loading.own(saved[name], (*saved_path, name))
        if value is ABSENT:
            continue
        if isinstance(value, Tagged) and value.kind == OMITTED:
            _check_base(loading, live, value.value, at)
        elif live is not None and _can_fill(live) and not name.startswith(transforming):
            loading.fill(live, value, at)
            filled.append(name)
        else:
            staged[name] = _stage(loading, view, name, value, at)
    if staged or any(map(pytorch.has_post_load_hooks, view.submodules.values())):
        loading.steps.append(lambda: _call_load_state_dict(view, filled, staged))
    loading.steps.append(lambda: _warn_of_meta_tensors(view, path))


def _can_fill(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and (placement.is_dense(tensor) or hasattr(tensor, "__tensor_flatten__"))


def _without_wrapper_prefix(saved: dict[Any, Any], view: ModuleView) -> dict[Any, Any]:
    """A converted file keeps the names that it had."""
    for prefix in pytorch.WRAPPER_PREFIXES:
        if saved and all(isinstance(name, str) and name.startswith(prefix) and name not in view.keys for name in saved):
            stripped = _without_wrapper_prefix(
                {name.removeprefix(prefix): value for name, value in saved.items()}, view
            )
            if not stripped.keys().isdisjoint(view.keys):
                return stripped
    return saved


def _stage(loading: LoadPlan, view: ModuleView, name: str, saved: Any, path: Path) -> Callable[[], Any]:
    loading.matched = True
    entry, live = view.state_dict[view.keys[name]], view.tensors.get(name)
    if questions.is_placeholder(live):
        raise UnsupportedError(f"{shown(path)} is split by ZeRO-3 and has a load hook, which would need it whole.")
    if isinstance(entry, torch.Tensor) and not nn.parameter.is_lazy(entry):
        if live is not None:
            loading.real(live)
        if questions.is_facade(entry):
            copy = torch.empty_like(entry if live is None else loading.real(live))
            loading.read_into(placement.hold(copy, path), saved, path)
            return lambda: copy
        # A load hook may resize a buffer, as quantization observers do.
        if placement.is_dense(entry) and (live is None or isinstance(live, nn.Parameter)):
            if not name.endswith("_extra_state") and loading.fits(saved, tuple(entry.shape), path):
                saved = saved if saved.dtype == torch_name(entry.dtype) else loading.master_of(saved)
                if live is not None and loading.target.engines:
                    loading.note_source(live, saved)
    return loading.stage(saved, path)


def _call_load_state_dict(view: ModuleView, filled: list[str], staged: dict[str, Callable[[], Any]]) -> None:
    state: dict[str, Any] = OrderedDict((view.keys[name], view.tensors[name]) for name in filled)
    state.update((view.keys[name], value()) for name, value in staged.items())
    pytorch.set_module_versions(state, pytorch.module_versions(view.state_dict))
    view.module.load_state_dict(state, strict=False)


def _check_base(loading: LoadPlan, live: torch.Tensor | None, saved: Any, path: Path) -> None:
    dtype, shape, digest = (lookup(saved, (field,)) for field in ("dtype", "shape", "digest"))
    if live is None or live.is_meta or not placement.is_dense(live):
        loading.unfit.append(f"{shown(path)}: left out by trainable_only; load the base model first")
        return
    held = placement.hold(live, path)
    if (held.dtype, held.shape) != (dtype, shape) or type(digest) is not int:
        loading.unfit.append(f"{shown(path)}: wrong base model: {held.dtype} {held.shape} in place of {dtype} {shape}")
    else:
        loading.base_sums[shown(path)] = (digest, fingerprint.part_sums(held))


def _warn_of_meta_tensors(view: ModuleView, path: Path) -> None:
    if empty := [name for name, tensor in view.tensors.items() if tensor.is_meta]:
        log.warning("%s still has tensors on the meta device, which were not saved: %s.", shown(path), some_of(empty))
