"""Turns a target into a tree of plain values and Held tensors. It copies no tensor."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from shardckpt.errors import UnsupportedError
from shardckpt.format.boxes import Shape
from shardckpt.format.manifest import MODULE, OPTIMIZER, Role
from shardckpt.format.values import SCALARS, Path, Tagged, TensorLeaf, check_depth, children, rebuilt, tensors_in
from shardckpt.host.tensors import Pace, Sharing
from shardckpt.state import flat_state, generators, leaves, nested_engines, objects
from shardckpt.state.axis_orders import AXIS_ORDERS, Noticing
from shardckpt.state.flat_state import MASTER
from shardckpt.state.frameworks import huggingface, pytorch, questions, torchdata
from shardckpt.state.frameworks.neutral import FlatOptimizer
from shardckpt.state.holding import Holder, Ties
from shardckpt.state.module_view import ModuleView
from shardckpt.state.part_names import ORDERING, PARTITIONS
from shardckpt.state.state_places import PLACES, may_have_places, places_in
from shardckpt.state.target import Target, is_container, plain_loader_problem, stateful
from shardckpt.text import log, shown, some_of


class Capture:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.roles: dict[Path, Role] = {}
        self.objects: set[Path] = set()  # where a state_dict() of no known form begins
        self._libraries: frozenset[str] = frozenset()  # of the optimizer that is being walked
        self._noticing: Noticing | None = None  # likewise
        ties = Ties({}, [], [])
        self._tensors = Holder(ties, Sharing.REPLICATED)
        self._buffers = Holder(ties, Sharing.LOWEST_RANK)
        self._stepped = Holder(ties, Sharing.REPLICATED, Pace.OPTIMIZER_STEP)
        self.tree = self.walk(target.root, ())
        if ties.simplified:
            log.warning(
                "%s: only the values are saved, without the tensors that they are made from, such as a mask or a "
                "scale. To save those, give the tensor's class a __tensor_flatten__.",
                some_of(ties.simplified, 3),
            )
        # Last, because a state_dict() call may draw random numbers.
        self.generators = self.walk(generators.capture_globals(), ())

    def walk(self, node: Any, path: Path, depth: int = 0) -> Any:
        kind = type(node)
        if kind in SCALARS:
            return node
        if isinstance(node, torch.Tensor):
            return self._tensor(node, path)
        check_depth(depth, path)
        if is_container(node):
            if kind is OrderedDict and (versions := pytorch.module_versions(node)):
                self.roles[path] = Role(MODULE, {"versions": versions})
                nested_engines.check_weights(node, path)
            return rebuilt(
                node,
                [
                    (key if type(key) in SCALARS else self._key(key, path), self.walk(item, (*path, key), depth + 1))
                    for key, item in children(node)
                ],
            )
        if kind is set or kind is frozenset:
            return kind(self._key(member, path) for member in node)
        if isinstance(node, TensorLeaf):
            return node
        if path in self.target.modules:
            return self._module(self.target.modules[path], path)
        if isinstance(node, FlatOptimizer):
            return self._flat_optimizer(node, path)
        if path in self.target.optimizers:
            self._libraries, self._noticing = objects.libraries_of(node), Noticing(path)
            tree = self._optimizer(node, path)
            self._libraries, self._noticing = frozenset(), None
            if tree is not None:
                return tree
        if (special := leaves.tagged(node, path)) is not None:
            return Tagged(special.kind, self.walk(special.value, path, depth + 1))
        if (source := stateful(node)) is not None:
            self.objects.add(path)
            if isinstance(node, nn.Module):
                nested_engines.check_module(node, path)
            state = torchdata.state_of(node) if torchdata.is_loader(node) else source.state_dict()
            return self.walk(state, path, depth + 1)
        if pytorch.is_plain_loader(node):
            raise UnsupportedError(f"{plain_loader_problem(path)}.")
        if (description := objects.described(node, self._libraries)) is not None:
            return Tagged("object", self.walk(vars(description), path, depth + 1))
        return node  # the codec takes it, or refuses it by path

    def _key(self, key: Any, path: Path) -> Any:
        if type(key) in (tuple, frozenset) or objects.is_named_tuple(key):
            return (tuple if isinstance(key, tuple) else frozenset)(self._key(part, path) for part in key)
        if type(key) in SCALARS or isinstance(key, torch.Tensor):
            return key
        # A key of a subclass is saved as the plain value that it equals, and finds the same entry.
        plain = leaves.tagged(key, path) or objects.plain_scalar(key)
        return key if plain is None else plain

    def _tensor(self, tensor: torch.Tensor, path: Path) -> Any:
        if self._noticing:
            self._noticing.notice(tensor, path)
        return self._tensors.hold(tensor, path) or self.by_parts(tensor, path)

    def by_parts(self, tensor: torch.Tensor, path: Path) -> Tagged:
        special = leaves.tagged(tensor, path)
        assert special
        tree = Tagged(special.kind, self.walk(special.value, path))
        if questions.is_facade(tensor):  # nobody says how its inner tensors are split, so each rank keeps its own
            for _, held in tensors_in(tree):
                held.form = held.form._replace(sharing=Sharing.PER_RANK)
        return tree

    def _module(self, view: ModuleView, path: Path) -> dict[str, Any]:
        tree = OrderedDict()
        for name, key in view.keys.items():
            live = entry if (entry := view.state_dict[key]) is view.tensors.get(name) else view.live(name)
            if live is None:
                if questions.is_placeholder(view.tensors.get(name)):
                    raise UnsupportedError(
                        f"{shown((*path, name))} is split by ZeRO-3 or FSDP, and state_dict() changes it."
                    )
                tree[name] = self.walk(view.state_dict[key], (*path, name), len(path) + 1)
            else:
                holder, at = self._tensors if isinstance(live, nn.Parameter) else self._buffers, path + (name,)
                tree[name] = holder.hold(live, at) or self.by_parts(live, at)
        for name, tensor in view.tensors.items():
            if name not in tree and questions.is_placeholder(tensor):
                _refuse_renamed_placeholder(view, (*path, name))
        versions = view.by_plain_names(pytorch.module_versions(view.state_dict) or {})
        details = view.units.while_unflattened(lambda: huggingface.details_of(view.parts))
        self.roles[path] = Role(MODULE, {"versions": versions, **details})
        return tree

    def _optimizer(self, optimizer: Any, path: Path) -> dict[str, Any] | None:
        """None where its state_dict() is not of torch's usual form."""
        saved = optimizer.state_dict()
        groups = [group["params"] for group in optimizer.param_groups]
        if not isinstance(saved, dict) or not isinstance(saved.get("state"), dict):
            return None
        positions = [group.get("params", ()) for group in saved.get("param_groups", ())]
        if list(map(len, positions)) != list(map(len, groups)):
            return None
        keys = self.target.parameter_keys(groups)
        by_position = {
            position: (key, parameter)
            for group in zip(positions, keys, groups, strict=True)
            for position, key, parameter in zip(*group, strict=True)
        }
        state: dict[Any, Any] = {}
        places: dict[Path, tuple[str, ...]] = {}
        hold = self._stepped.hold
        for position, fields in saved["state"].items():
            if position in by_position and isinstance(fields, dict):
                key, parameter = by_position[position]
                at = path + ("state", key)
                state[key] = entry = {}
                for name, value in fields.items():
                    # A plain tensor is the usual field, and is worth a call less.
                    place = at + (name,)
                    is_plain = type(value) is torch.Tensor and value.layout is torch.strided and value.is_contiguous()
                    entry[name] = (is_plain and hold(value, place, parameter)) or self._state(value, place, parameter)
                if may_have_places(fields, parameter):
                    places.update(places_in(fields, parameter, ("state", key)))
            elif type(position) is str and not any(position in names for names in keys):  # it belongs to no parameter
                state[position] = self.walk(fields, (*path, "state", position), len(path))
            else:
                return None
        rest = {name: self.walk(value, (*path, name)) for name, value in saved.items() if name not in _OPTIMIZER_KEYS}
        details = {"masters": False, "type": questions.kind_of_optimizer(optimizer)}
        if strangers := {key: _dtype_and_shape(p) for key, p in by_position.values() if type(key) is int}:
            details["strangers"] = strangers
        if self._noticing and self._noticing.orders:
            details[AXIS_ORDERS] = self._noticing.orders
        if places:
            details[PLACES] = places
        self.roles[path] = Role(OPTIMIZER, details)
        return {"state": state, "param_groups": self._groups(saved["param_groups"], keys, path), **rest}

    def _state(self, value: Any, path: Path, parameter: Any = None) -> Any:
        if not isinstance(value, torch.Tensor):
            return self.walk(value, path, len(path))
        if self._noticing:
            self._noticing.notice(value, path, parameter)
        return self._stepped.hold(value, path, parameter) or self.by_parts(value, path)

    def _groups(self, groups: list[dict[str, Any]], keys: list[list[str | int]], path: Path) -> Any:
        walked = self.walk([{**group, "params": None} for group in groups], (*path, "param_groups"), len(path))
        return [{**group, "params": names} for group, names in zip(walked, keys, strict=True)]

    def _flat_optimizer(self, optimizer: FlatOptimizer, path: Path) -> dict[str, Any]:
        groups = optimizer.parameters_by_group()
        keys = self.target.parameter_keys(groups)
        key_of = {id(p): key for pair in zip(groups, keys, strict=True) for p, key in zip(*pair, strict=True)}
        states = [master.state() for master in optimizer.masters]
        is_per_element = all(map(flat_state.is_per_element, optimizer.masters, states))
        state: dict[str | int, dict[str, Any]] = {}
        for master, fields in zip(optimizer.masters, states, strict=True):
            entries = flat_state.by_parameter(master, fields if is_per_element else {})
            for stretch, entry in zip(master.stretches, entries, strict=True):
                key = key_of[id(stretch.parameter)]
                if not optimizer.has_copies:
                    del entry[MASTER]
                elif stretch.is_the_weight:
                    entry[MASTER] = stretch.parameter
                if not entry:
                    continue
                at = (*path, "state", key)
                # A scalar other than the step may differ between partitions, as other values may.
                state[key] = {
                    name: self._state(value, (*at, name)) if name == "step" else self.walk(value, (*at, name))
                    for name, value in entry.items()
                }
        self.roles[path] = Role(OPTIMIZER, {"masters": optimizer.has_copies, "type": optimizer.kind})
        tree = {"state": state, "param_groups": self._groups(optimizer.param_groups, keys, path)}
        if is_per_element:
            return tree
        self._libraries = objects.libraries_of(optimizer.masters[0].stepped_by)
        masters = [
            {"extent": flat_state.extent_of(master), "state": fields}
            for master, fields in zip(optimizer.masters, states, strict=True)
        ]
        own = {"masters": self.walk(masters, (*path, PARTITIONS), len(path)), "param_groups": tree["param_groups"]}
        own[ORDERING] = optimizer.ordering()
        self._libraries = frozenset()
        return {"state": state, "param_groups": [], PARTITIONS: {flat_state.own_partition_name(): own}}


_OPTIMIZER_KEYS = ("state", "param_groups")


def _dtype_and_shape(parameter: torch.Tensor) -> tuple[str, Shape]:
    return leaves.torch_name(parameter.dtype), questions.whole_shape(parameter)


def _refuse_renamed_placeholder(view: ModuleView, path: Path) -> None:
    entries = (view.state_dict[key] for name, key in view.keys.items() if name not in view.tensors)
    if any(
        isinstance(entry, torch.Tensor) and entry.shape == (0,) and not questions.is_placeholder(entry)
        for entry in entries
    ):
        raise UnsupportedError(
            f"{shown(path)} is split by ZeRO-3 or FSDP, and state_dict() renames its empty placeholder."
        )
