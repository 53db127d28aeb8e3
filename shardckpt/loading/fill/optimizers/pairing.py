"""Matches an optimizer's parameters and groups with the saved ones."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from shardckpt.checkpoint.view import Withheld
from shardckpt.format.boxes import Shape
from shardckpt.format.trees import leaves_through_records, lookup, map_leaves
from shardckpt.format.values import Path, TensorLeaf, Tree
from shardckpt.loading.fill.new_values import new_value
from shardckpt.loading.fill.optimizers.schedulers import note_group_order
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.shards.lazy import read_box
from shardckpt.state import pytorch
from shardckpt.state.optimizers.flat_state import MASTER
from shardckpt.state.optimizers.kinds import Key
from shardckpt.state.optimizers.places import PLACES
from shardckpt.state.optimizers.usual import UNNAMED
from shardckpt.state.saved_trees import is_by_position, names_by_path
from shardckpt.text import dotted, shown, some_of

# These say how a step is computed on this machine, not what it computes.
KEPT_FROM_TARGET = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class Pairing:
    """Which saved entry each live parameter has, and which saved group each live group."""

    def __init__(self, plan: LoadPlan, groups: list[list[Any]], saved: dict[str, Any], path: Path) -> None:
        self._plan, self._saved, self._path = plan, saved, path
        role = plan.role_at(path)
        self.details = role.details if role else {}
        self.key_of: dict[int, Key] = {}
        self.skipped: set[int] = set()
        self.group_numbers: list[int | None] = []
        self._is_by_position = is_by_position(saved)

        by_number = {number: group["params"] for number, group in enumerate(saved["param_groups"])}
        of_others = plan.keys_of_others((*path, "param_groups"))
        own = {number: keys for number, keys in by_number.items() if number not in of_others}
        if self._is_by_position:  # the same position is another parameter on another pipeline stage
            by_number = own
        self._own_keys = {key for keys in own.values() for key in keys}
        self._group_of = {key: number for number, keys in reversed(by_number.items()) for key in keys}

        sizes, saved_sizes = list(map(len, groups)), list(map(len, by_number.values()))
        if self._is_by_position and sizes != saved_sizes:
            plan.findings.problems.append(
                f"{shown(path)}: saved by position in groups of {saved_sizes} parameters, "
                f"and the target's groups have {sizes}"
            )
            return
        self._pair_groups(groups, by_number, is_congruent=sizes == saved_sizes)
        plan.findings.matched |= bool(self.key_of.keys() - self.skipped)
        self._note_unclaimed()

    def _pair_groups(self, groups: list[list[Any]], by_number: dict[int, list[Key]], is_congruent: bool) -> None:
        """A live group gets the saved one with the same parameters, or else one of those that they come from."""
        number_of = {tuple(keys): number for number, keys in reversed(by_number.items())}
        saved_groups = list(by_number.values())
        live_keys = self._plan.target.parameter_keys(groups)
        for number, parameters in enumerate(groups):
            for at, parameter in enumerate(parameters):
                by_position = saved_groups[number][at] if is_congruent else None
                self._pair(parameter, live_keys[number][at], by_position)
            keys: tuple[Any, ...] = tuple(map(self.key_of.get, map(id, parameters)))
            if keys in number_of:
                self.group_numbers.append(number_of[keys])
            else:
                numbers = sorted({self._group_of[key] for key in keys if key is not None})
                self.group_numbers.append(self._one_of(numbers, live_keys[number]))

    def _note_unclaimed(self) -> None:
        findings = self._plan.findings
        claimed = set(self.key_of.values())
        unclaimed = (key for key in self._saved["state"] if key in self._group_of and key not in claimed)
        findings.note_unexpected((*self._path, "state"), [key for key in unclaimed if not findings.is_skipped((key,))])

    def _pair(self, parameter: Any, own: Key, by_position: Key | None) -> None:
        plan = self._plan
        key = by_position if self._is_by_position else self._by_name(parameter, own)
        if key is None and id(parameter) in plan.tensors.adapted:  # its module has renamed it, as only that knows how
            key = by_position
        if key is not None:
            self.key_of[id(parameter)] = key
        # A weight that is skipped under all of its names starts afresh.
        names = self._names.get(id(parameter), [own]) if plan.options.skip else []
        if names and (
            all([plan.findings.skips((name,)) for name in names])
            or plan.findings.skips((*self._path, "state", own if key is None else key))
        ):
            self.skipped.add(id(parameter))
        elif key is None and type(own) is int:
            plan.findings.unfit.append(
                f"{shown(self._path)}: parameter {own} has no name; put its module in the target too"
            )
        elif key is None and parameter.requires_grad:
            plan.findings.missing((*self._path, "state", own))

    def _by_name(self, parameter: Any, own: Key) -> Key | None:
        if own in self._group_of and not self._plan.renaming.pairs:
            return own
        names = self._names.get(id(parameter), [own])
        return next((self._by_live_name[name] for name in names if name in self._by_live_name), None)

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
        found = leaves_through_records(self._plan.view.tree)
        return {dotted(path): leaf for path, leaf in found if isinstance(leaf, TensorLeaf)}

    @cached_property
    def _by_live_name(self) -> dict[Key, Key]:
        """Each saved key under every name that its parameter has in the checkpoint, after rename=."""
        found, to_live = self._by_saved_name(), self._plan.renaming.to_live
        moved: dict[Key, Key] = {to_live(n): key for n, key in found.items() if isinstance(n, str) and to_live(n) != n}
        return {n: key for n, key in found.items() if not isinstance(n, str) or to_live(n) == n} | moved

    def _by_saved_name(self) -> dict[Key, Key]:
        """Each saved key under itself, under its name without wrappers, and under the names of its weight's ties."""
        key_of_leaf = {id(self._weights[key]): key for key in self._group_of if key in self._weights}
        found: dict[Key, Key] = {key: key for key in self._group_of}
        for key in self._group_of:
            if isinstance(key, str) and key not in self._weights:
                found.setdefault(".".join(part for part in key.split(".") if part not in pytorch.WRAPPER_NAMES), key)
        if self._group_of and not key_of_leaf:  # as from DCP, which names a parameter within its model
            found = names_by_path(self._plan.view.tree, self._group_of.keys()) | found
        found.update((name, key_of_leaf[id(leaf)]) for name, leaf in self._weights.items() if id(leaf) in key_of_leaf)
        return found

    def stepped(self, parameter: Any) -> tuple[str, Shape] | None:
        """The dtype and shape of the tensor that the saved state went with, where the checkpoint shows them."""
        key = self.key_of[id(parameter)]
        recorded = lookup(self.details, (UNNAMED, key))
        if isinstance(recorded, tuple) and len(recorded) == 2:
            return recorded
        master = lookup(self._saved["state"], (key, MASTER)) if self.details.get("masters") else None
        if isinstance(master, TensorLeaf):
            return master.dtype, master.shape
        weight = self._weights.get(key) or self._plan.tensors.source_of(parameter)
        return (weight.dtype, weight.shape) if weight else None

    def _one_of(self, numbers: list[int], names: list[Any]) -> int | None:
        settings = [map_leaves(self._settings(number), _comparable) for number in numbers]
        if any(other != settings[0] for other in settings[1:]):
            self._plan.findings.unfit.append(
                f"{shown(self._path)}: {some_of(names, 3)} share a group in the target, "
                "but were saved with different hyperparameters"
            )
            return None
        return numbers[0] if numbers else None

    def _settings(self, number: int) -> dict[str, Any]:
        return {key: value for key, value in self._saved["param_groups"][number].items() if key not in KEPT_FROM_TARGET}

    def state_of(self, parameter: Any) -> dict[str, Tree]:
        """As this rank had it. A rank that did not have the parameter gets what the others had."""
        if id(parameter) in self.skipped or id(parameter) not in self.key_of:
            return {}
        key, plan = self.key_of[id(parameter)], self._plan
        if key in self._own_keys and key in plan.keys_of_others((*self._path, "state")):
            return {}
        saved, path = self._saved["state"].get(key, {}), (*self._path, "state", key)
        if type(saved) is Withheld:
            plan.findings.refuse(saved, path)
            return {}
        return dict(plan.without_others(saved, path))

    def places_of(self, path: Path) -> tuple[Any, ...]:
        """What the save recorded of how a tensor of the state was placed."""
        places = lookup(self.details, (PLACES, path[len(self._path) :]))
        return places if type(places) is tuple else ()

    def plan_groups(self, groups: list[dict[str, Any]]) -> Callable[[], None]:
        """Returns the step that sets the groups' hyperparameters."""
        plan, numbers = self._plan, self.group_numbers
        staged = [
            (group, new_value(plan, self._settings(number), (*self._path, "param_groups", number), group))
            for group, number in zip(groups, numbers, strict=False)
            if number is not None
        ]
        if len(staged) == len(groups):
            order = [number for number in numbers if number is not None]
            note_group_order(plan, groups, order, len(self._saved["param_groups"]))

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
    return read_box(leaf).tolist() if isinstance(leaf, TensorLeaf) and type(leaf) is not Withheld else leaf
