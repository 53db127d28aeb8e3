"""Loads plain data, such as a replay buffer, which takes the saved length and contents.

Whatever can be is changed in place, since the caller may hold it under another name.
"""

import copy
from argparse import Namespace
from collections import deque
from collections.abc import MutableMapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from shardckpt.checkpoint.view import Withheld
from shardckpt.format.trees import ABSENT, is_sequence, leaves_through_records, rebuilt
from shardckpt.format.values import Path, Tree
from shardckpt.host.tensors import torch_dtype
from shardckpt.loading.fill.new_values import NewValues, without_data_of_others
from shardckpt.loading.fill.scales import check_scales
from shardckpt.loading.fill.state_dicts import check_state_dict
from shardckpt.loading.fill.views import Views, has_values_of
from shardckpt.loading.match.reviving import with_attributes, with_items
from shardckpt.loading.match.walk import Destination, Entries, Value
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.loading.plan.tensors import is_saved_by_parts, overlaps_itself
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state import pytorch
from shardckpt.state.saved_trees import kind_of
from shardckpt.state.stateful import as_stateful
from shardckpt.state.values import objects
from shardckpt.state.values.leaves import torch_name
from shardckpt.text import log, shown, some_of


class PlainData(Destination):
    def __init__(self, plan: LoadPlan) -> None:
        super().__init__(plan.reviver)
        self._plan, self._new = plan, NewValues(plan)
        self._changed: dict[int, Any] = {}  # by id, since a target may have one container in several places
        self._views = Views()

    def in_object(self) -> Destination:
        return self._new

    def take(self, live: Any, saved: Tree, path: Path) -> Value | None:
        if isinstance(live, torch.Tensor) and type(saved) is not Withheld:
            if self._fits(live, saved):
                return self._in_place(live, saved, path)
            self._note_replacement(live, saved, path)
            if isinstance(saved, StoredTensor) and not live.is_meta:
                self._plan.reads.new_tensor(saved, live.device)
        return self._new.take(live, saved, path)

    def takes_all_entries(self, path: Path) -> bool:
        return self._new.takes_all_entries(path) and not self._plan.findings.skips_inside(path)

    def pairs(self, live: Any, ours: Entries, theirs: dict[Any, Tree], path: Path) -> dict[Any, Tree]:
        findings = self._plan.findings
        check_state_dict(self._plan, live, path)
        check_scales(self._plan, ours, theirs, path)
        if theirs.keys().isdisjoint(ours) and (names := _named_tensors(ours, path)):
            findings.problems.append(
                f"{shown(path)}: no name matches. The checkpoint has {some_of(theirs, 3) or 'none'}; the target has "
                f"{some_of(names, 3)}"
            )
        theirs = without_data_of_others(self._plan, ours, theirs, path)
        if objects.is_container(live) and len(ours) != len(theirs):
            log.info("%s had %d entries, and takes the %d that were saved.", shown(path), len(ours), len(theirs))
        for key in [*theirs, *ours] if findings.skips_inside(path) else ():
            if theirs.get(key) is not ABSENT and findings.skips((*path, key)):
                theirs[key] = ABSENT
        if not is_sequence(live):
            theirs |= {key: ABSENT for key in ours if key not in theirs and self._keeps(live, ours[key], (*path, key))}
        return theirs

    def _keeps(self, branch: Any, live: Any, path: Path) -> bool:
        """Whether an entry that the checkpoint lacks stays. A record cannot do without a field."""
        is_record = not isinstance(branch, dict)
        is_needed = (is_record and isinstance(live, torch.Tensor)) or _named_tensors({path[-1]: live}, path[:-1])
        if not self._plan.options.strict or is_needed or as_stateful(live):
            self._plan.findings.missing(path)
            return True
        return is_record

    def _note_replacement(self, live: torch.Tensor, saved: Tree, path: Path) -> None:
        self._plan.target.frameworks.check_loose_tensor(live, path)
        if not _named_tensors({path[-1]: live}, path[:-1]):
            return
        found = f"{saved.dtype} {saved.shape}" if isinstance(saved, StoredTensor) else kind_of(saved)
        said = (
            f"{shown(path)}: {found} in the checkpoint, and {torch_name(live.dtype)} {tuple(live.shape)} in the target"
        )
        if pytorch.is_alias(live):
            self._plan.findings.problems.append(f"{said}, where it shares its memory with another tensor")
        else:
            self._plan.findings.warnings.append(f"{said}. A new tensor takes its place.")

    def built(self, live: Any, saved: Tree, items: dict[Any, Any], path: Path) -> Any:
        """A dict or a list that holds tensors keeps its own class."""
        is_alike = type(live) is not type(saved) and objects.is_container(saved) and objects.is_container(live)
        if is_alike and isinstance(live, dict | list) and is_sequence(live) == is_sequence(saved):
            if any(isinstance(leaf, torch.Tensor) for _, leaf in leaves_through_records(live)):
                saved = rebuilt(live, [])
        return super().built(live, saved, items, path)

    def finished(self, live: Any, node: Tree, path: Path) -> Any:
        new = super().finished(live, node, path)
        if id(live) in self._changed:
            return new
        self._changed[id(live)] = live
        return _updated(live, new)

    def _fits(self, live: torch.Tensor, saved: Tree) -> bool:
        if is_saved_by_parts(live, saved):
            return True
        if not (self._plan.kinds.is_dense(live) and isinstance(saved, StoredTensor)) or overlaps_itself(live):
            return False
        kind = torch_dtype(saved.dtype)
        is_castable = kind == live.dtype or (kind.is_floating_point and live.is_floating_point())
        return is_castable and (saved.shape == live.shape or self._plan.tensors.may_resize(live))

    def _in_place(self, live: torch.Tensor, saved: Tree, path: Path) -> Value:
        """A tensor that shares memory with another is replaced only where their saved values disagree."""
        plan = self._plan
        if isinstance(saved, StoredTensor) and (source := plan.tensors.source_of(live)) is not saved:
            if source:
                new = plan.reads.new_tensor(saved, None if live.is_meta else live.device)
                return lambda: live if has_values_of(live, new) else new
            if saved.shape == live.shape and not self._views.claim(live):
                return self._views.share(live, plan.reads.new_tensor(saved, live.device))
        plan.tensors.fill(live, saved, path)
        return lambda: live


def _named_tensors(entries: Entries, path: Path) -> list[str]:
    """Those that may be a model's weights, which only their names lead to."""
    if not all(type(key) is str for key in path):
        return []
    found = []
    for key, item in entries.items():
        if type(key) is str and isinstance(item, dict):
            found += _named_tensors(item, (*path, key))
        elif type(key) is str and isinstance(item, torch.Tensor) and _may_be_a_weight(item):
            found.append(shown((*path, key)))
    return found


def _may_be_a_weight(tensor: torch.Tensor) -> bool:
    """A single number that stands alone is more likely a metric."""
    return bool(tensor.numel() and (tensor.ndim or isinstance(tensor, torch.nn.Parameter) or pytorch.is_alias(tensor)))


def with_changes(branch: Any, changed: dict[Any, Any]) -> Any:
    """The branch with these entries, or a new one of its class where it cannot be written to."""
    if not changed:
        return branch
    if objects.is_named_tuple(branch):
        return branch._replace(
            **{branch._fields[key] if type(key) is int else key: new for key, new in changed.items()}
        )
    if isinstance(branch, tuple):
        return tuple(changed.get(at, item) for at, item in enumerate(branch))
    if isinstance(branch, MutableMapping | list | deque):
        for key, new in changed.items():
            if is_sequence(branch) and key >= len(branch):
                branch.append(new)  # type: ignore[union-attr]
            else:
                branch[key] = new
        return branch
    return with_attributes(branch if _is_mutable_record(branch) else copy.copy(branch), changed)


def _updated(old: Any, new: Any) -> Any:
    """`old` with the contents of `new` where it can take them, and otherwise `new`."""
    if type(old) is not type(new) or old is new:
        return new
    if isinstance(old, tuple):
        return old if len(old) == len(new) and all(a is b for a, b in zip(old, new, strict=True)) else new
    if not (_take_contents(old, new) or _is_mutable_record(old)):
        return new
    is_only_contents = objects.is_container(old) or isinstance(old, set | np.ndarray)
    return old if is_only_contents else with_attributes(old, objects.attributes(new))


def _take_contents(old: Any, new: Any) -> bool:
    """Gives a container or an array the contents of a new one of its type. False where it cannot hold them."""
    if isinstance(old, set):
        old.clear()
        old.update(new)
    elif isinstance(old, dict | list) or (isinstance(old, deque) and old.maxlen == new.maxlen):
        with_items(old, new)
    elif type(old) is np.ndarray and (old.shape, old.dtype) == (new.shape, new.dtype) and old.flags.writeable:
        old[...] = new
    else:
        return False
    return True


def _is_mutable_record(value: Any) -> bool:
    if isinstance(value, SimpleNamespace | Namespace):
        return True
    return is_dataclass(value) and not value.__dataclass_params__.frozen  # type: ignore[union-attr]
