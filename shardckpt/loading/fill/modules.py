"""Plans the load of a module: straight into its tensors where that is all that load_state_dict would do."""

import inspect
from collections import OrderedDict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from shardckpt.checkpoint.view import Withheld
from shardckpt.errors import UnsupportedError
from shardckpt.format.manifest import MODULE, TRAINABLE_ONLY
from shardckpt.format.trees import ABSENT, lookup
from shardckpt.format.values import OMITTED, Path, Tagged, Tree
from shardckpt.host.casts import may_change_values
from shardckpt.host.tensors import as_bits
from shardckpt.loading.fill.new_values import new_value
from shardckpt.loading.fill.scales import check_scales
from shardckpt.loading.hooks import ModuleState, hooks_of
from shardckpt.loading.match.walk import Value
from shardckpt.loading.plan.casts import cast_problem
from shardckpt.loading.plan.names import DottedPaths
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.loading.plan.reads import Saved
from shardckpt.loading.plan.tensors import is_saved_by_parts, unset_growth
from shardckpt.loading.plan.undo import Risk
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state import pytorch
from shardckpt.state.module_view import ModuleView
from shardckpt.state.saved_trees import kind_of, unpickled_weights
from shardckpt.state.tensors import subclasses, sums
from shardckpt.state.tensors.kinds import is_plain_dense
from shardckpt.state.values.leaves import torch_name, untagged
from shardckpt.text import dotted, log, shown, some_of


def plan_module(plan: LoadPlan, view: ModuleView, saved: Tree, path: Path) -> None:
    saved = unpickled_weights(saved)
    if not isinstance(saved, dict):
        plan.findings.problems.append(f"{shown(path)}: a module in the target, and {kind_of(saved)} in the checkpoint")
    else:
        _ModuleLoad(plan, view, saved, path).plan()


class _Submodules:
    def __init__(self, prefixes: Iterable[str]) -> None:
        self.prefixes = frozenset(prefixes)
        self._paths = DottedPaths(prefix[:-1] for prefix in self.prefixes)

    def __contains__(self, name: object) -> bool:
        """Whether the name is that of an entry of one of them."""
        return "" in self.prefixes or bool(self._paths and self._paths.holding(str(name).rpartition(".")[0]))


class _ModuleLoad:
    def __init__(self, plan: LoadPlan, view: ModuleView, saved: dict[Any, Tree], path: Path) -> None:
        self._plan, self._view, self._path = plan, view, path
        self._prefix = _wrapper_prefix(saved, view)
        self._saved_names = self._names_in(saved)
        by_our_names = {name: saved[saved_name] for name, saved_name in self._saved_names.items()}
        state = ModuleState(by_our_names)
        for hooks in hooks_of(plan):
            state = hooks.module_state(plan, view, state, path)
        self._saved, self._optional = state
        self._transforming = _Submodules(self._find_transforming())
        # Under these prefixes, it is the module that says which names are missing or unexpected.
        forgiving = (at for at, part in view.parts if pytorch.may_forgive_names(part))
        self._adapting = _Submodules((*self._transforming.prefixes, *forgiving))
        self._staged: dict[str, Value] = {}
        self._as_they_are: list[str] = []  # filled, or not to be loaded

    def _names_in(self, saved: dict[Any, Tree]) -> dict[Any, Any]:
        """The saved name for each of ours. A converted file keeps the names that its writer's wrappers gave."""
        names = {}
        for saved_name in saved:
            name = saved_name.removeprefix(self._prefix) if isinstance(saved_name, str) else saved_name
            if name not in self._view.keys and isinstance(name, str):
                plain = self._view.without_wrappers(name)
                name = name if plain in saved or plain in names else plain
            names[name] = saved_name
        return names

    def _find_transforming(self) -> tuple[str, ...]:
        """The prefixes of the submodules that have to be given the saved values themselves."""
        view = self._view
        if pytorch.overrides_load_state_dict(view.module):
            return ("",)
        strange = {str(name).rpartition(".")[0] for name in self._saved.keys() - view.keys.keys()}
        odd = strange | {name.rpartition(".")[0] for name in view.keys.keys() - self._saved.keys()}
        return tuple(
            prefix
            for prefix, part in view.parts
            if pytorch.transforms_on_load(part)
            or (prefix[:-1] in odd and pytorch.adapts_old_names(part))
            or (prefix[:-1] in strange and pytorch.renames_old_names(part))
        )

    def plan(self) -> None:
        plan, view, saved, path = self._plan, self._view, self._saved, self._path
        strange = [name for name in saved if name not in view.keys]
        offered = [name for name in strange if isinstance(name, str) and name in self._adapting]
        if view.keys and len(strange) == len(saved) and not offered:
            plan.findings.problems.append(self._nothing_matches())
            return
        plan.findings.note_unexpected(path, [name for name in strange if name not in self._adapting])
        self._check_scales()
        present = {id(view.tensors[name]) for name in saved if name in view.tensors}
        for name in (*view.keys, *offered):
            live = view.live(name) if name in view.keys else None
            if plan.findings.skips((*path, name)):
                self._as_they_are.append(name)
            elif name in saved:
                self._plan_entry(name, live)
            elif (live is not None and id(live) in present) or self._is_left_out_base(live):
                self._as_they_are.append(name)
            elif name in self._optional:
                plan.findings.skipped.append(
                    f"{shown((*path, name))}: left as it is, as from_pretrained does without it too"
                )
                self._as_they_are.append(name)
            elif name not in self._adapting:
                plan.findings.missing((*path, name))
            elif live is not None and offered:
                plan.tensors.adapted.add(id(live))
                plan.tensors.real(live)
                plan.steps += plan.kinds.after_filling(live)
        if self._staged or self._adapting.prefixes:
            plan.exposure.modules.add(path)
            plan.exposure.raise_to(Risk.HIGH if self._is_in_doubt() else Risk.SOME)
        if self._staged or self._adapting.prefixes or any(pytorch.has_post_load_hooks(part) for _, part in view.parts):
            plan.steps.append(lambda: view.stand_ins.during(self._call_load_state_dict))
        plan.collectives.add(path, (each for hooks in hooks_of(plan) for each in hooks.collectives(view.parts)))
        plan.steps.append(lambda: _warn_of_meta_tensors(view, path))

    def _check_scales(self) -> None:
        """A load hook may take codes and scales in its own way."""
        view, saved = self._view, self._saved
        if saved.keys() != view.keys.keys() or self._plan.options.skip:
            live = {name: view.state_dict[key] for name, key in view.keys.items()}
            plain = {name: value for name, value in saved.items() if name not in self._transforming}
            check_scales(self._plan, live, plain, self._path)

    def _is_in_doubt(self) -> bool:
        """Whether only the module's own code can say if the checkpoint fits."""
        view, saved = self._view, self._saved
        if any(name in self._adapting for name in saved.keys() ^ view.keys.keys()):
            return True
        pairs = ((view.tensors[name], saved[name]) for name in self._staged if name in view.tensors)
        return any(not nn.parameter.is_lazy(live) and getattr(new, "shape", None) != live.shape for live, new in pairs)

    def _nothing_matches(self) -> str:
        return (
            f"{shown(self._path)}: no name matches. The checkpoint has {some_of(self._saved, 3)}; "
            f"the target has {some_of(self._view.keys, 3)}"
        )

    def _is_left_out_base(self, live: torch.Tensor | None) -> bool:
        return self._plan.view.checkpoint.manifest.partial == TRAINABLE_ONLY and not getattr(
            live, "requires_grad", True
        )

    def _plan_entry(self, name: str, live: torch.Tensor | None) -> None:
        plan, at, value = self._plan, (*self._path, name), self._saved[name]
        if type(value) is Withheld:
            if not (value.is_missing and live is not None and id(live) in self._saved_here):
                plan.findings.refuse(value, at)
            self._as_they_are.append(name)
            return
        if isinstance(value, Tagged) and value.kind == OMITTED:
            _check_base(plan, live, value.value, at)
            self._as_they_are.append(name)
        elif live is not None and _can_fill(plan, live, value) and name not in self._transforming:
            plan.tensors.fill(live, value, at)
            self._as_they_are.append(name)
        else:
            self._staged[name] = self._stage(name, value, at)

    @cached_property
    def _saved_here(self) -> set[int]:
        """The ids of the tensors that have a value for this rank, under any of their names."""
        tensors = self._view.tensors
        return {
            id(tensors[name]) for name, value in self._saved.items() if name in tensors and type(value) is not Withheld
        }

    def _stage(self, name: str, saved: Tree, path: Path) -> Value:
        plan, view = self._plan, self._view
        plan.findings.matched = True
        entry, live = view.state_dict.get(view.key_for(name), ABSENT), view.tensors.get(name)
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
        takes_plain = isinstance(saved, Saved) and subclasses.wraps_plain_elements(entry)
        needs_parts = not plan.kinds.is_dense(entry) and hasattr(entry, "__tensor_flatten__") and not takes_plain
        if needs_parts or is_saved_by_parts(entry, saved):
            return self._stage_by_parts(entry if live is None else live, like, saved, path)
        if plan.kinds.is_split(like) or plan.tensors.may_resize(live):
            copy = subclasses.plain_copy(like) if plan.kinds.hides_its_memory(like) else like.detach().clone()
            if plan.target.engines and isinstance(saved, StoredTensor) and isinstance(live, nn.Parameter):
                plan.tensors.note_source(live, saved)
            plan.tensors.read_into(
                held := plan.kinds.hold(copy, path, like=like), saved, path, plan.tensors.may_resize(live)
            )
            if entry.is_meta and plan.tensors.may_resize(live):
                plan.findings.problems += unset_growth(saved, held.shape, path)
            return lambda: copy
        if isinstance(saved, StoredTensor) and isinstance(live, nn.Parameter) and saved.shape == entry.shape:
            saved = saved if saved.dtype == torch_name(entry.dtype) else plan.tensors.master_of(saved)
            if plan.target.engines:
                plan.tensors.note_source(live, saved)
        return new_value(plan, saved, path)

    def _stage_by_parts(self, tensor: torch.Tensor, like: torch.Tensor, saved: Tree, path: Path) -> Value:
        """Only a tensor of its class can carry the values."""
        if is_saved_by_parts(tensor, saved) and not self._plan.tensors.fits_by_parts(tensor, saved, path):
            return lambda: tensor
        copy = subclasses.copy_of(like.detach())
        self._plan.tensors.resize_like(copy, tensor)
        self._plan.tensors.fill(copy, saved, path)
        return lambda: copy

    def _call_load_state_dict(self) -> None:
        view = self._view
        state: dict[str, Any] = OrderedDict()
        # A hook would change what it is given, so it is not given what has to stay.
        withheld = {name for name in self._as_they_are if name in self._transforming}
        for name in self._as_they_are:
            if name in view.keys and name not in withheld:
                live = view.live(name)
                state[view.keys[name]] = view.state_dict[view.keys[name]] if live is None else live
        given = {name: value() for name, value in self._staged.items()}
        state.update((view.key_for(name), value) for name, value in given.items())
        pytorch.set_module_versions(state, self._saved_versions())
        missing, unexpected = ([*map(view.plain_name, keys)] for keys in _incompatible_keys(view.module, state))
        missing = [name for name in missing if name not in withheld]
        for name in missing:
            if name in self._adapting:
                self._plan.findings.missing((*self._path, name))
        if view.keys and view.keys.keys() <= set(missing):
            self._plan.findings.problems.append(self._nothing_matches())
        self._check_casts(given)
        now = view.module.state_dict() if unexpected else {}
        # Some layers write entries that they cannot load, which does no harm where they have those values already.
        refused = [name for name in unexpected if not _is_same(now.get(view.key_for(name)), given.get(name, ABSENT))]
        self._plan.findings.note_unexpected(self._path, refused)

    def _check_casts(self, given: dict[str, Any]) -> None:
        """A hook may convert a value as it should. One that has only been cast must have survived that."""
        for name, value in given.items():
            live = self._view.tensors.get(name)
            if live is None or not all(map(_is_plain, (live, value))) or not may_change_values(value.dtype, live.dtype):
                continue
            if live.shape == value.shape and torch.equal(*as_bits(live.detach(), value.to(live))):
                problem = cast_problem(shown((*self._path, name)), value, live.dtype)
                self._plan.findings.problems += [problem] if problem else []

    def _saved_versions(self) -> dict[str, Any] | None:
        """The versions that the submodules had when they were saved, by the prefixes that they have now."""
        plan, by_name = self._plan, {}
        origin = plan.renaming.origin(self._path)
        for path, role in plan.view.roles.items():
            versions = role.details.get("versions") if role.kind == MODULE else None
            if isinstance(versions, dict) and (path == origin or plan.renaming.pairs):
                for name, version in versions.items():
                    name = f"{name}.".removeprefix(self._prefix).rstrip(".") if path == origin else name
                    place = self._path if path == origin else path
                    saved_name = dotted((*place, self._view.without_wrappers(name))).rstrip(".")
                    by_name[plan.renaming.to_live(saved_name)] = version
        prefixes = pytorch.module_versions(self._view.state_dict) or {}
        names = {key: dotted((*self._path, self._view.plain_name(key))).rstrip(".") for key in prefixes}
        found = {key: untagged(by_name[name]) for key, name in names.items() if name in by_name}
        return OrderedDict(found) if found else None


def _incompatible_keys(module: nn.Module, state: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Loads the state. An override of load_state_dict may take no `strict`, and may return nothing."""
    seen: list[Any] = []
    parameters = inspect.signature(module.load_state_dict).parameters
    takes_strict = "strict" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    with module.register_load_state_dict_post_hook(lambda _, keys: seen.append(keys)):
        result = module.load_state_dict(state, strict=False) if takes_strict else module.load_state_dict(state)
    keys = result if hasattr(result, "missing_keys") else next(reversed(seen), None)
    return getattr(keys, "missing_keys", []), getattr(keys, "unexpected_keys", [])


def _wrapper_prefix(saved: dict[Any, Tree], view: ModuleView) -> str:
    """What wrappers around the writer's whole model put before every name."""
    prefix = ""
    while saved and all(isinstance(name, str) for name in saved):
        names = [name.removeprefix(prefix) for name in saved]
        first = names[0].partition(".")[0]
        if first not in pytorch.WRAPPER_NAMES or not view.keys.keys().isdisjoint(names):
            break
        if not all(name.startswith(f"{first}.") for name in names):
            break
        prefix += f"{first}."
    return prefix


def _can_fill(plan: LoadPlan, tensor: torch.Tensor, saved: Tree) -> bool:
    if nn.parameter.is_lazy(tensor):
        return False
    if not tensor.dim() and getattr(saved, "shape", None) == (1,):  # how old files hold a scalar, which torch takes
        return False
    return plan.kinds.is_dense(tensor) or hasattr(tensor, "__tensor_flatten__")


def _is_plain(value: Any) -> bool:
    return type(value) in subclasses.PLAIN_TYPES and is_plain_dense(value) and not value.is_meta


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.dtype == b.dtype and torch.equal(a.cpu(), b.cpu())
    return type(a) is type(b) and not isinstance(a, dict | list | tuple | np.ndarray) and a == b


def _check_base(plan: LoadPlan, live: torch.Tensor | None, saved: Any, path: Path) -> None:
    dtype, shape, digest = (lookup(saved, (field,)) for field in ("dtype", "shape", "digest"))
    if live is None or live.is_meta or not plan.kinds.is_dense(live):
        plan.findings.unfit.append(f"{shown(path)}: left out by trainable_only; load the base model first")
        return
    held = plan.kinds.hold(live, path)
    if (held.dtype, held.shape) != (dtype, shape) or type(digest) is not int:
        plan.findings.unfit.append(
            f"{shown(path)}: wrong base model: {held.dtype} {held.shape} in place of {dtype} {shape}"
        )
    else:
        plan.findings.base_sums[shown(path)] = (digest, sums.part_sums(held))


def _warn_of_meta_tensors(view: ModuleView, path: Path) -> None:
    if empty := [name for name, tensor in view.tensors.items() if tensor.is_meta]:
        log.warning("%s still has tensors on the meta device, which were not saved: %s.", shown(path), some_of(empty))
