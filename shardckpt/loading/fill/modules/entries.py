"""Plans the load of a module: straight into its tensors where that is all that load_state_dict would do."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from shardckpt.checkpoint.view import Withheld
from shardckpt.format.manifest import TRAINABLE_ONLY
from shardckpt.format.trees import lookup
from shardckpt.format.values import OMITTED, Path, Tagged, Tree
from shardckpt.loading.fill.modules.giving import give_state
from shardckpt.loading.fill.modules.names import SavedModule
from shardckpt.loading.fill.modules.staging import stage
from shardckpt.loading.fill.scales import check_scales
from shardckpt.loading.hooks import hooks_of
from shardckpt.loading.match.walk import Value
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.loading.plan.undo import Risk
from shardckpt.state import pytorch
from shardckpt.state.module_view import ModuleView
from shardckpt.state.saved_trees import kind_of, unpickled_weights
from shardckpt.state.tensors import sums
from shardckpt.text import log, shown, some_of


def plan_module(plan: LoadPlan, view: ModuleView, saved: Tree, path: Path) -> None:
    saved = unpickled_weights(saved)
    if not isinstance(saved, dict):
        plan.findings.problems.append(f"{shown(path)}: a module in the target, and {kind_of(saved)} in the checkpoint")
    else:
        _ModuleLoad(plan, SavedModule(plan, view, saved, path)).plan()


class _ModuleLoad:
    def __init__(self, plan: LoadPlan, saved: SavedModule) -> None:
        self._plan, self._saved = plan, saved
        self._view, self._path = saved.view, saved.path
        self._staged: dict[str, Value] = {}
        self._as_they_are: list[str] = []  # filled, or not to be loaded

    def plan(self) -> None:
        saved, findings = self._saved, self._plan.findings
        strange = [name for name in saved.entries if name not in self._view.keys]
        offered = [name for name in strange if isinstance(name, str) and name in saved.adapting]
        if self._view.keys and len(strange) == len(saved.entries) and not offered:
            findings.problems.append(saved.nothing_matches())
            return
        findings.note_unexpected(self._path, [name for name in strange if name not in saved.adapting])
        self._check_scales()
        self._plan_entries(offered)
        self._plan_steps()

    def _check_scales(self) -> None:
        """A load hook may take codes and scales in its own way."""
        view, saved = self._view, self._saved
        if saved.entries.keys() != view.keys.keys() or self._plan.options.skip:
            live = {name: view.state_dict[key] for name, key in view.keys.items()}
            plain = {name: value for name, value in saved.entries.items() if name not in saved.transforming}
            check_scales(self._plan, live, plain, self._path)

    def _plan_entries(self, offered: list[str]) -> None:
        """`offered` are saved names that the module does not have, and that one of its hooks may take."""
        view, path, entries = self._view, self._path, self._saved.entries
        findings = self._plan.findings
        present = {id(view.tensors[name]) for name in entries if name in view.tensors}
        for name in (*view.keys, *offered):
            live = view.live(name) if name in view.keys else None
            if findings.skips((*path, name)):
                self._as_they_are.append(name)
            elif name in entries:
                self._plan_entry(name, live)
            elif (live is not None and id(live) in present) or self._is_left_out_base(live):
                self._as_they_are.append(name)
            else:
                self._plan_unsaved_entry(name, live, may_be_renamed=bool(offered))

    def _is_left_out_base(self, live: torch.Tensor | None) -> bool:
        is_frozen = live is not None and not live.requires_grad
        return is_frozen and self._plan.view.checkpoint.manifest.partial == TRAINABLE_ONLY

    def _plan_entry(self, name: str, live: torch.Tensor | None) -> None:
        plan, at = self._plan, (*self._path, name)
        value = self._saved.entries[name]
        if type(value) is Withheld:
            if not (value.is_missing and live is not None and id(live) in self._saved_here):
                plan.findings.refuse(value, at)
            self._as_they_are.append(name)
            return
        if isinstance(value, Tagged) and value.kind == OMITTED:
            _check_base(plan, live, value.value, at)
            self._as_they_are.append(name)
        elif live is not None and _can_fill(plan, live, value) and name not in self._saved.transforming:
            plan.tensors.fill(live, value, at)
            self._as_they_are.append(name)
        else:
            self._staged[name] = stage(plan, self._view, name, value, at)

    @cached_property
    def _saved_here(self) -> set[int]:
        """The ids of the tensors that have a value for this rank, under any of their names."""
        tensors, entries = self._view.tensors, self._saved.entries
        return {id(tensors[name]) for name, value in entries.items() if name in tensors and type(value) is not Withheld}

    def _plan_unsaved_entry(self, name: str, live: torch.Tensor | None, may_be_renamed: bool) -> None:
        plan, at = self._plan, (*self._path, name)
        if name in self._saved.optional:
            plan.findings.skipped.append(f"{shown(at)}: left as it is, as from_pretrained does without it too")
            self._as_they_are.append(name)
        elif name not in self._saved.adapting:
            plan.findings.missing(at)
        elif live is not None and may_be_renamed:
            plan.tensors.adapted.add(id(live))
            plan.tensors.real(live)  # on the meta device, it needs memory for the hook to fill
            plan.steps += plan.kinds.after_filling(live)

    def _plan_steps(self) -> None:
        plan, view, path = self._plan, self._view, self._path
        may_change_tensors = self._staged or self._saved.adapting.prefixes
        if may_change_tensors:
            plan.exposure.modules.add(path)
            plan.exposure.raise_to(Risk.HIGH if self._is_in_doubt() else Risk.SOME)
        if may_change_tensors or any(pytorch.has_post_load_hooks(part) for _, part in view.parts):
            give = partial(give_state, plan.findings, self._saved, self._staged, self._as_they_are)
            plan.steps.append(partial(view.stand_ins.during, give))
        plan.collectives.add(path, (each for hooks in hooks_of(plan) for each in hooks.collectives(view.parts)))
        plan.steps.append(lambda: _warn_of_meta_tensors(view, path))

    def _is_in_doubt(self) -> bool:
        """Whether only the module's own code can say if the checkpoint fits."""
        view, saved = self._view, self._saved.entries
        if any(name in self._saved.adapting for name in saved.keys() ^ view.keys.keys()):
            return True
        pairs = ((view.tensors[name], saved[name]) for name in self._staged if name in view.tensors)
        return any(not nn.parameter.is_lazy(live) and getattr(new, "shape", None) != live.shape for live, new in pairs)


def _can_fill(plan: LoadPlan, tensor: torch.Tensor, saved: Tree) -> bool:
    if nn.parameter.is_lazy(tensor):
        return False
    if not tensor.dim() and getattr(saved, "shape", None) == (1,):  # how old files hold a scalar, which torch takes
        return False
    return plan.kinds.is_dense(tensor) or hasattr(tensor, "__tensor_flatten__")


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
