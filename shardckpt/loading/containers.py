"""Plans the load of plain data, such as a replay buffer, which takes the saved length and contents."""

from collections import deque
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from shardckpt.format.values import ABSENT, Path, Tree, children, leaves, rebuilt
from shardckpt.host.tensors import torch_dtype
from shardckpt.loading.live_kinds import stage_like
from shardckpt.loading.plan import LoadPlan, Value, is_saved_by_parts, overlaps_itself
from shardckpt.loading.views import Views, has_values_of
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state import objects, placement
from shardckpt.state.target import is_container
from shardckpt.text import log, shown


class DataPlanner:
    """Whatever can be is changed in place, since the caller may hold it under another name."""

    def __init__(self, plan: LoadPlan) -> None:
        self._plan = plan
        self._changed: set[int] = set()  # ids of containers, which a target may have in several places
        self._views = Views()

    def value(self, live: Any, saved: Tree, path: Path) -> Value:
        plan = self._plan
        if isinstance(live, torch.Tensor):
            if self._fits(live, saved):
                return self._in_place(live, saved, path)
            self._warn_of_a_loss(live, path, "does not fit the saved value, which takes its place")
        is_first = id(live) not in self._changed
        self._changed.add(id(live))
        if is_container(live) and is_container(saved) and isinstance(live, dict) == isinstance(saved, dict):
            if path and len(live) != len(saved):
                log.info("%s had %d entries, and takes the %d that were saved.", shown(path), len(live), len(saved))
            if any(isinstance(leaf, torch.Tensor) for _, leaf in leaves(live)):
                staged = self._each_child(live, saved, path)
                return (lambda: _updated(live, staged())) if is_first else staged
        if isinstance(live, torch.Tensor) and isinstance(saved, StoredTensor) and not live.is_meta:
            plan.new_tensor(saved, live.device)
        staged = stage_like(plan, saved, path, live)
        return (lambda: _updated(live, staged())) if is_first else staged

    def _each_child(self, live: Any, saved: Any, path: Path) -> Value:
        at_key = dict(children(live))
        items = [(key, self.value(at_key.pop(key, ABSENT), item, (*path, key))) for key, item in children(saved)]
        kept = []
        if isinstance(live, dict) and not self._plan.options.strict:
            kept = list(at_key.items())
            for key in at_key:
                self._plan.missing((*path, key))
        else:
            for key, item in at_key.items():
                self._warn_of_a_loss(item, (*path, key), "is not in the checkpoint, and is dropped")
        kind = live if isinstance(live, dict | list) else saved
        return lambda: rebuilt(kind, [(key, value()) for key, value in items] + kept)

    def _warn_of_a_loss(self, live: Any, path: Path, what: str) -> None:
        """A tensor with a name may be a model's weight, which then stays as it was."""
        if isinstance(live, torch.Tensor) and live.numel() and path and all(type(key) is str for key in path):
            self._plan.warnings.append(f"The target's tensor {shown(path)} {what}. Its memory is not loaded.")

    def _fits(self, live: torch.Tensor, saved: Tree) -> bool:
        if is_saved_by_parts(live, saved):
            return True
        if not (placement.is_dense(live) and isinstance(saved, StoredTensor)) or overlaps_itself(live):
            return False
        kind = torch_dtype(saved.dtype)
        is_castable = kind == live.dtype or (kind.is_floating_point and live.is_floating_point())
        return is_castable and (saved.shape == live.shape or self._plan.may_resize(live))

    def _in_place(self, live: torch.Tensor, saved: Tree, path: Path) -> Value:
        """A tensor that shares memory with another is replaced only where their saved values disagree."""
        plan = self._plan
        if isinstance(saved, StoredTensor) and (source := plan.source_of(live)) is not saved:
            if source:
                new = plan.new_tensor(saved, None if live.is_meta else live.device)
                return lambda: live if not placement.is_split(live) and has_values_of(live, new) else new
            if saved.shape == live.shape and not placement.is_split(live) and not self._views.claim(live):
                return self._views.share(live, plan.new_tensor(saved, live.device))
        plan.fill(live, saved, path)
        return lambda: live


def _updated(old: Any, new: Any) -> Any:
    """`old` with the contents of `new` where it can take them, and otherwise `new`."""
    if type(old) is not type(new) or old is new:
        return new
    if isinstance(old, tuple) and len(old) == len(new) and all(a is b for a, b in zip(old, new, strict=True)):
        return old
    if isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(old, list) or (isinstance(old, deque) and old.maxlen == new.maxlen):
        old.clear()
        old.extend(new)
    elif type(old) is np.ndarray and (old.shape, old.dtype) == (new.shape, new.dtype) and old.flags.writeable:
        old[...] = new
    elif not _is_mutable_record(old):
        return new
    if not is_container(old) and not isinstance(old, set | np.ndarray):
        for name, value in objects.attributes(new).items():
            object.__setattr__(old, name, value)
    return old


def _is_mutable_record(value: Any) -> bool:
    return isinstance(value, SimpleNamespace) or (is_dataclass(value) and not value.__dataclass_params__.frozen)  # type: ignore[union-attr]
