"""An optimizer that keeps state for each parameter, as torch's do."""

from itertools import chain, repeat
from typing import Any

import torch

from shardckpt.format.manifest import OPTIMIZER, Role
from shardckpt.format.values import Path, Tree
from shardckpt.state.optimizers.kinds import POOLED, Capturing, Key, OptimizerKind, captured_groups, name_of
from shardckpt.state.optimizers.places import PLACES, may_have_places, places_in
from shardckpt.state.tensors.axis_orders import AXIS_ORDERS, Noticing
from shardckpt.state.values.leaves import torch_name
from shardckpt.state.values.objects import libraries_of

UNNAMED = "strangers"  # the detail with the dtype and shape of each parameter that is saved by position


def is_usual_optimizer(node: Any) -> bool:
    """A wrapper that shows no groups is saved and loaded like any other object with a state dict."""
    return isinstance(node, torch.optim.Optimizer) and hasattr(node, "param_groups") and hasattr(node, "state")


class UsualOptimizer(OptimizerKind):
    is_pooled = False  # whether each parameter's state is on only one of the ranks that have the parameter

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.param_groups, self.name = optimizer, optimizer.param_groups, name_of(optimizer)

    @property
    def step_counter(self) -> Any:
        """The optimizer whose class decides how steps are counted."""
        return self.optimizer

    def keeps_state_of(self, parameter: torch.Tensor) -> bool:
        return True

    def parameters_by_group(self) -> list[list[torch.Tensor]]:
        return [group["params"] for group in self.param_groups]

    def captured(self, capture: Capturing, keys: list[list[Key]], path: Path) -> Tree:
        saved = self.optimizer.state_dict()
        owners = self._owners(saved, keys)
        if owners is None:
            return capture.walk(saved, path, len(path))
        capture.libraries = libraries_of(self.optimizer)
        capture.noticing = noticing = Noticing(path)
        state, places = _captured_state(capture, saved["state"], owners, path)
        rest = {
            name: capture.walk(saved[name], (*path, name)) for name in saved if name not in ("state", "param_groups")
        }
        groups = captured_groups(capture, saved["param_groups"], keys, path)
        capture.libraries, capture.noticing = frozenset(), None
        unnamed = {
            key: (torch_name(parameter.dtype), capture.tensors.shape(parameter))
            for key, parameter in owners.values()
            if type(key) is int
        }
        optional = {UNNAMED: unnamed, AXIS_ORDERS: noticing.orders, PLACES: places, POOLED: self.is_pooled}
        details = {"masters": False, "type": self.name} | {name: each for name, each in optional.items() if each}
        capture.roles[path] = Role(OPTIMIZER, details)
        return {"state": state, "param_groups": groups, **rest}

    def _owners(self, saved: Any, keys: list[list[Key]]) -> dict[Any, tuple[Key, torch.Tensor]] | None:
        """Each parameter with its key, by its position in the state dict. None where that is not of torch's form."""
        if not isinstance(saved, dict) or not isinstance(saved.get("state"), dict):
            return None
        positions = [group.get("params", ()) for group in saved.get("param_groups", ())]
        if list(map(len, positions)) != list(map(len, keys)):
            return None
        owners: dict[Any, tuple[Key, torch.Tensor]] = {}
        for numbers, names, parameters in zip(positions, keys, self.parameters_by_group(), strict=True):
            owners.update(zip(numbers, zip(names, parameters, strict=True), strict=True))
        for position, fields in saved["state"].items():
            if position in owners and isinstance(fields, dict):
                continue
            belongs_to_no_parameter = type(position) is str and not any(position in names for names in keys)
            if not belongs_to_no_parameter:
                return None
        return owners


def _captured_state(
    capture: Capturing, saved: dict[Any, Any], owners: dict[Any, tuple[Key, torch.Tensor]], path: Path
) -> tuple[dict[Key, Tree], dict[Path, tuple[str, ...]]]:
    if saved.keys() <= owners.keys() and set(map(type, saved.values())) == {dict}:
        keys, parameters = zip(*map(owners.__getitem__, saved), strict=True)
        values = list(chain.from_iterable(map(dict.values, saved.values())))
        if held := capture.plain_state(values, list(parameters)):
            # Each inner zip takes as many from the one iterator as its parameter has fields.
            by_parameter = map(dict, map(zip, saved.values(), repeat(iter(held))))
            return dict(zip(keys, by_parameter, strict=True)), {}
    state: dict[Key, Tree] = {}
    places: dict[Path, tuple[str, ...]] = {}
    for position, fields in saved.items():
        if position not in owners or not isinstance(fields, dict):
            state[position] = capture.walk(fields, (*path, "state", position), len(path))
            continue
        key, parameter = owners[position]
        at = path + ("state", key)
        state[key] = {name: capture.state(value, at + (name,), parameter) for name, value in fields.items()}
        if may_have_places(fields, parameter, capture.tensors):
            places.update(places_in(fields, parameter, ("state", key), capture.tensors))
    return state, places
