"""Matches an optimizer's parameters and groups with the saved ones."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import torch

from shardckpt.format.boxes import Shape
from shardckpt.format.values import Path, TensorLeaf, Tree, leaves, lookup, map_leaves
from shardckpt.loading.own_state import OwnState
from shardckpt.loading.plan import LoadPlan
from shardckpt.shards.lazy import read_box
from shardckpt.state.dcp_entries import names_by_path
from shardckpt.state.flat_state import MASTER
from shardckpt.state.frameworks import pytorch
from shardckpt.text import dotted, shown, some_of

Key = str | int
Reshard = Callable[[Any, Tree, Path], Tree]
# These say how a step is computed on this machine, not what it computes.
_KEPT_FROM_TARGET = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_SET_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}


def group_key(groups: list[dict[str, Any]]) -> int:
    """Tells an optimizer by its first parameter, which every wrapper shows and no load replaces."""
    return id(next((parameter for group in groups for parameter in group.get("params", ())), None))


class Pairing:
    """Which saved entry each live parameter has, and which saved group each live group."""

    def __init__(
        self,
        plan: LoadPlan,
        groups: list[list[Any]],
        saved: dict[str, Any],
        path: Path,
        libraries: Collection[str] = (),
    ) -> None:
        self.libraries = libraries
        self._plan, self._saved, self._path = plan, saved, path
        role = plan.role_at(path)
        self.details = role.details if role else {}
        self.own = OwnState(plan, self.details, path)
        self.key_of: dict[int, Key] = {}
        self.skipped: set[int] = set()
        self.group_numbers: list[int | None] = []
        saved_groups = [group["params"] for group in saved["param_groups"]]
        self._group_of = {key: number for number, keys in reversed(list(enumerate(saved_groups))) for key in keys}
        is_congruent = list(map(len, groups)) == list(map(len, saved_groups))
        positional = all(type(key) is int for key in self._group_of)
        if positional and not is_congruent:
            plan.problems.append(
                f"{shown(path)}: saved by position in groups of {list(map(len, saved_groups))} parameters, "
                f"and the target's groups have {list(map(len, groups))}"
            )
            return
        live_keys = plan.target.parameter_keys(groups)
        for number, parameters in enumerate(groups):
            for at, parameter in enumerate(parameters):
                by_position = saved_groups[number][at] if is_congruent else None
                self._pair(parameter, live_keys[number][at], by_position, positional)
            keys = [self.key_of.get(id(parameter)) for parameter in parameters]
            if keys in saved_groups:
                self.group_numbers.append(saved_groups.index(keys))
            else:
                numbers = sorted({self._group_of[key] for key in keys if key is not None})
                self.group_numbers.append(self._one_of(numbers, live_keys[number]))
        plan.matched |= bool(self.key_of.keys() - self.skipped)
        claimed = set(self.key_of.values())
        unclaimed = (key for key in saved["state"] if key in self._group_of and key not in claimed)
        plan.note_unexpected((*path, "state"), unexpected := [key for key in unclaimed if not plan.is_skipped((key,))])
        for key in unexpected:
            self.own.warn_of_stranded(saved["state"][key], (*path, "state", key))

    def _pair(self, parameter: Any, own: Key, by_position: Key | None, positional: bool) -> None:
        plan = self._plan
        key = by_position if positional else self._by_name(parameter, own)
        if key is None and id(parameter) in plan.adapted:  # its module has renamed it, as only that knows how
            key = by_position
        if key is not None:
            self.key_of[id(parameter)] = key
        # A weight that is skipped under all of its names starts afresh.
        names = self._names.get(id(parameter), [own]) if plan.options.skip else []
        if names and (all([plan.skips((name,)) for name in names]) or plan.skips((*self._path, "state", key or own))):
            self.skipped.add(id(parameter))
        elif key is None and type(own) is int:
            plan.unfit.append(f"{shown(self._path)}: parameter {own} has no name; put its module in the target too")
        elif key is None and parameter.requires_grad:
            plan.missing((*self._path, "state", own))

    def _by_name(self, parameter: Any, own: Key) -> Key | None:
        if own in self._group_of and not self._plan.renaming.pairs:
            return own
        return next(
            (self._by_live_name[n] for n in self._names.get(id(parameter), [own]) if n in self._by_live_name), None
        )

    @cached_property
    def _names(self) -> dict[int, list[Key]]:
        """Every name that each live tensor has."""
        names: dict[int, list[Key]] = {}
        for path, tensor in self._plan.target.named_tensors:
            names.setdefault(id(tensor), []).append(dotted(path))
        return names

    @cached_property
    def _weights(self) -> dict[Key, Any]:
        """The saved leaves by their dotted paths."""
        return {dotted(path): leaf for path, leaf in leaves(self._plan.tree) if isinstance(leaf, TensorLeaf)}

    @cached_property
    def _by_live_name(self) -> dict[Key, Key]:
        """Each saved key under every name that its parameter was saved under, renamed and free of wrappers."""
        key_of_leaf = {id(self._weights[key]): key for key in self._group_of if key in self._weights}
        found: dict[Key, Key] = {key: key for key in self._group_of}
        for key in self._group_of:
            if isinstance(key, str) and key not in self._weights:
                found.setdefault(".".join(part for part in key.split(".") if part not in pytorch.WRAPPER_NAMES), key)
        if self._group_of and not key_of_leaf:  # as from DCP, which names a parameter within its model
            found = names_by_path(self._plan.tree, self._group_of.keys()) | found
        found.update((name, key_of_leaf[id(leaf)]) for name, leaf in self._weights.items() if id(leaf) in key_of_leaf)
        to_live = self._plan.renaming.to_live
        moved: dict[Key, Key] = {to_live(n): key for n, key in found.items() if isinstance(n, str) and to_live(n) != n}
        return {n: key for n, key in found.items() if not isinstance(n, str) or to_live(n) == n} | moved

    def stepped(self, parameter: Any) -> tuple[str, Shape] | None:
        """The dtype and shape of the tensor that the saved state went with, where the checkpoint shows them."""
        key = self.key_of[id(parameter)]
        stranger = lookup(self.details, ("strangers", key))
        if isinstance(stranger, tuple) and len(stranger) == 2:
            return stranger
        master = lookup(self._saved["state"], (key, MASTER)) if self.details.get("masters") else None
        weight = master if isinstance(master, TensorLeaf) else self._weights.get(key) or self._plan.source_of(parameter)
        return (weight.dtype, weight.shape) if weight else None

    def _one_of(self, numbers: list[int], names: list[Any]) -> int | None:
        settings = [map_leaves(self._settings(number), _comparable) for number in numbers]
        if any(other != settings[0] for other in settings[1:]):
            self._plan.unfit.append(
                f"{shown(self._path)}: {some_of(names, 3)} share a group in the target, "
                "but were saved with different hyperparameters"
            )
            return None
        return numbers[0] if numbers else None

    def _settings(self, number: int) -> dict[str, Any]:
        return {
            key: value for key, value in self._saved["param_groups"][number].items() if key not in _KEPT_FROM_TARGET
        }

    def state_of(self, parameter: Any, reshard: Reshard | None = None) -> dict[str, Tree]:
        """`reshard` sees the saved state first, while that still stands for all ranks'."""
        if id(parameter) in self.skipped or id(parameter) not in self.key_of:
            return {}
        key = self.key_of[id(parameter)]
        saved, path = self._saved["state"].get(key, {}), (*self._path, "state", key)
        return self.own.fields_of(parameter, reshard(parameter, saved, path) if reshard else saved, path)

    def warn_of_another_kind(self, kind: str, groups: list[dict[str, Any]]) -> None:
        """Where no class is recorded, each having settings that the other lacks is the sign."""
        saved_kind = self.details.get("type")
        live = {key for group in groups for key in group}.difference(_KEPT_FROM_TARGET)
        saved = {key for number in range(len(self._saved["param_groups"])) for key in self._settings(number)}
        if saved_kind != kind if saved_kind else live - saved and saved - live - _SET_BY_SCHEDULERS:
            self._plan.warnings.append(
                f"{shown(self._path)} was saved by {shown([saved_kind or 'another kind of optimizer'])} and is loaded "
                f"into {kind}, with its hyperparameters. To start afresh, pass skip=[{dotted(self._path)!r}]."
            )

    def plan_groups(self, groups: list[dict[str, Any]]) -> Callable[[], None]:
        """Returns the step that sets the groups' hyperparameters."""
        plan, numbers = self._plan, self.group_numbers
        staged = [
            (group, plan.stage(self._settings(number), (*self._path, "param_groups", number), group, self.libraries))
            for group, number in zip(groups, numbers, strict=False)
            if number is not None
        ]
        if len(staged) == len(groups):
            plan.group_order[group_key(groups)] = (
                [n for n in numbers if n is not None],
                len(self._saved["param_groups"]),
            )

        def apply() -> None:
            written: set[int] = set()  # groups share a tensor that was given as the default
            for group, settings in staged:
                for key, value in settings().items():
                    if isinstance(old := group.get(key), torch.Tensor) and id(old) in written:
                        new = in_place_of(old.clone(), value)
                        group[key] = old if isinstance(new, torch.Tensor) and torch.equal(new.to(old), old) else new
                    else:
                        group[key] = in_place_of(old, value)
                        written.add(id(group[key]))

        return apply


def in_place_of(old: Any, new: Any) -> Any:
    """`old` with the new value, where it is a tensor that can take it: compiled and captured steps hold on to it."""
    if isinstance(old, torch.Tensor) and old is not new and not old.is_meta:
        if isinstance(new, torch.Tensor) and type(new) is type(old) and new.shape == old.shape:
            return old.copy_(new)
        if isinstance(new, int | float) and old.numel() == 1:
            return old.fill_(new)
    return new


def _comparable(leaf: Any, _: Path) -> Any:
    return read_box(leaf).tolist() if isinstance(leaf, TensorLeaf) else leaf
