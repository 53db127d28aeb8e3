"""Turns a target into a tree of plain values and Held tensors. It copies no tensor."""

from collections import OrderedDict
from copy import copy
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from shardckpt.errors import UnsupportedError
from shardckpt.format.bulk import with_bulk_packed
from shardckpt.format.copies import BUFFERS, WEIGHTS
from shardckpt.format.manifest import MODULE, Role
from shardckpt.format.trees import fields_of, is_plain, tensors_in, with_branches
from shardckpt.format.values import SCALARS, Path, Tagged, TensorLeaf, Tree, check_depth
from shardckpt.host.tensors import UNRELATED, Holders, Pace
from shardckpt.state import generators, pytorch
from shardckpt.state.holding import Holder, Ties
from shardckpt.state.module_view import ModuleView
from shardckpt.state.target import Target, plain_loader_problem
from shardckpt.state.tensors.axis_orders import Noticing
from shardckpt.state.values import leaves, objects
from shardckpt.text import shown

_SETS = frozenset((set, frozenset))


class Capture:
    def __init__(self, target: Target) -> None:
        self.target, self.tensors, self._frameworks = target, target.tensors, target.frameworks
        self.roles: dict[Path, Role] = {}
        self.objects: set[Path] = set()  # where a state_dict() of no known form begins
        self.optimizer_states: list[Path] = []  # the `state` of each optimizer that shows only as a state dict
        self.libraries: frozenset[str] = frozenset()  # of the optimizer that is being walked
        self.noticing: Noticing | None = None  # likewise
        self._ties = Ties(target.frameworks)
        self._replica_groups = target.replica_groups
        self._values = Holder(self._ties, Holders())
        self._buffers = Holder(self._ties, Holders(BUFFERS))
        self._holders: dict[tuple[int | None, Pace | None], Holder] = {}
        self.tree = with_bulk_packed(self.walk(target.root, ()), self._hold_bytes, self.roles)
        # Last, because a state_dict() call may draw random numbers.
        self.generators = self.walk(generators.capture_globals(), ("generators", None))

    def walk(self, node: Any, path: Path, depth: int = 0) -> Tree:
        kind = type(node)
        if kind in SCALARS or isinstance(node, TensorLeaf):
            return node
        if isinstance(node, torch.Tensor):
            return self._tensor(node, path)
        check_depth(depth, path)
        if kind in _SETS:
            return self._set(node, path)
        if kind is not OrderedDict and is_plain(node):
            return copy(node)
        if kind is OrderedDict and (versions := pytorch.module_versions(node)):
            return self._state_dict(node, versions, path, depth)
        if (entries := self.target.entries(node, path)) is not None:
            if kind is dict and "param_groups" in entries:
                self.optimizer_states.append((*path, "state"))
            items = [(self._key(key, path), self.walk(item, (*path, key), depth + 1)) for key, item in entries.items()]
            return with_branches(self._shell(node, path), items)
        if path in self.target.modules:
            return self._module(self.target.modules[path], path)
        if optimizer := self.target.optimizer_at(node, path):
            return optimizer.captured(self, self.target.parameter_keys(optimizer.parameters_by_group()), path)
        return self._object(node, path, depth)

    def _set(self, members: set[Any] | frozenset[Any], path: Path) -> Tree:
        return type(members)(self._key(member, path) for member in members)

    def _hold_bytes(self, data: bytearray, path: Path) -> Any:
        return self._values.hold(torch.frombuffer(data, dtype=torch.uint8), path)

    def _shell(self, branch: Any, path: Path) -> Tree:
        """A saved branch of the same type, whose entries are yet to be replaced."""
        if objects.is_container(branch):
            return branch
        if self.target.is_bundle_at(branch, path):
            return {}
        return leaves.tagged(branch, path) or Tagged("object", vars(objects.described(branch, self._frameworks)))

    def _object(self, node: Any, path: Path, depth: int) -> Tree:
        if (special := leaves.tagged(node, path)) is not None:
            return self._tagged(special, path, depth)
        if stateful := self._frameworks.stateful(node):
            if stateful.is_one_value:
                self.objects.add(path)
            if isinstance(node, nn.Module):
                self._check_inner_state(node, path)
            return self.walk(stateful.state_dict(), path, depth + 1)
        if pytorch.is_plain_loader(node):
            raise UnsupportedError(f"{plain_loader_problem(path)}.")
        if (description := objects.described(node, self._frameworks, self.libraries)) is not None:
            return self._tagged(Tagged("object", vars(description)), path, depth)
        return node  # the codec takes it, or refuses it by path

    def _tagged(self, tagged: Tagged, path: Path, depth: int) -> Tagged:
        if (fields := fields_of(tagged)) is None:
            return Tagged(tagged.kind, self.walk(tagged.value, path, depth + 1))
        return with_branches(tagged, [(key, self.walk(item, (*path, key), depth + 1)) for key, item in fields.items()])

    def _check_inner_state(self, value: object, path: Path) -> None:
        for framework in self._frameworks:
            framework.check_inner_state(value, path)

    def _key(self, key: Any, path: Path) -> Any:
        if type(key) in SCALARS or isinstance(key, torch.Tensor):
            return key
        if type(key) in (tuple, frozenset) or objects.is_named_tuple(key):
            return (tuple if isinstance(key, tuple) else frozenset)(self._key(part, path) for part in key)
        # A key of a subclass is saved as the plain value that it equals, and finds the same entry.
        plain = leaves.tagged(key, path) or objects.plain_scalar(key)
        return key if plain is None else plain

    def holders_of(self, parameter: torch.Tensor) -> Holders:
        """Of a parameter, and of its optimizer state."""
        usual = Holders(WEIGHTS, self._replica_groups.get(id(parameter)))
        return kind.holders(parameter, usual) if (kind := self.tensors.of(parameter)) else usual

    def _weight_holder(self, parameter: torch.Tensor, pace: Pace | None = None) -> Holder:
        key = (self._replica_groups.get(id(parameter)), pace)
        if key not in self._holders:
            self._holders[key] = Holder(self._ties, Holders(WEIGHTS, key[0]), pace)
        return self._holders[key]

    def state(self, value: Any, path: Path, parameter: torch.Tensor, follows: bool = True) -> Tree:
        """One field of a parameter's optimizer state. With `follows`, one of its shape is split like the parameter."""
        if not isinstance(value, torch.Tensor):
            return self.walk(value, path, len(path))
        like = parameter if follows else None
        if self.noticing:
            self.noticing.notice(value, path, like)
        held = self._weight_holder(parameter, Pace.OPTIMIZER_STEP).hold(value, path, like)
        return held or self._by_parts(value, path)

    def plain_state(self, values: list[Any], parameters: list[torch.Tensor]) -> list[Any] | None:
        """`state` of each value, many times as fast. None unless they and their parameters are as plain as can be."""
        if set(map(type, values)) != {torch.Tensor} or any(map(vars, values)) or not self._are_alike(parameters):
            return None
        held = self._weight_holder(parameters[0], Pace.OPTIMIZER_STEP).hold_all(values)
        return held if held and all(map(torch.Tensor.is_contiguous, values)) else None

    def _are_alike(self, parameters: list[torch.Tensor]) -> bool:
        """Whether they are whole parameters, of one group of replicas or of none."""
        if set(map(type, parameters)) != {nn.Parameter}:
            return False
        if not self.tensors.marks.isdisjoint(chain.from_iterable(filter(None, map(vars, parameters)))):
            return False
        return not self._replica_groups or len(set(map(self._replica_groups.get, map(id, parameters)))) == 1

    def _tensor(self, tensor: torch.Tensor, path: Path) -> Tree:
        if self.noticing:
            self.noticing.notice(tensor, path)
        self._frameworks.check_loose_tensor(tensor, path)
        holder = self._weight_holder(tensor) if isinstance(tensor, nn.Parameter) else self._values
        return holder.hold(tensor, path) or self._by_parts(tensor, path)

    def _by_parts(self, tensor: torch.Tensor, path: Path, holders: Holders | None = None) -> Tagged:
        special = leaves.tagged_tensor(tensor, path, self.tensors)
        tree = Tagged(special.kind, self.walk(special.value, path))
        if self.tensors.wrapper(tensor):  # nobody says how its inner tensors are split, so each rank keeps its own
            holders = UNRELATED
        for _, held in tensors_in(tree) if holders else ():
            held.form = held.form._replace(holders=holders)
        return tree

    def _state_dict(self, state: dict[str, Any], versions: dict[str, Any], path: Path, depth: int) -> Tree:
        """A module's own, in which parameters and buffers look alike."""
        self.roles[path] = Role(MODULE, {"versions": versions})
        tree = OrderedDict()
        for key, item in state.items():
            held, at = None, (*path, key)
            if isinstance(item, torch.Tensor):
                self._frameworks.check_loose_tensor(item, at)
                holder = self._buffers if pytorch.is_running_statistic(key) else self._weight_holder(item)
                held = holder.hold(item, at)
            tree[self._key(key, path)] = held or self.walk(item, at, depth + 1)
        return tree

    def _module(self, view: ModuleView, path: Path) -> Tree:
        plain = self._plain_parameters(view)
        tree = OrderedDict([(name, plain.get(name) or self._entry(view, name, (*path, name))) for name in view.keys])
        for name in view.tensors.keys() - tree.keys():
            if self.tensors.is_placeholder(view.tensors[name]):
                self._refuse_renamed_placeholder(view, (*path, name))
        details = {"versions": view.by_plain_names(pytorch.module_versions(view.state_dict) or {})}
        for framework in self._frameworks:
            details |= view.stand_ins.during(partial(framework.details, view.parts))
        self.roles[path] = Role(MODULE, details)
        return tree

    def _plain_parameters(self, view: ModuleView) -> dict[str, Tree]:
        """Empty where they have to be held one by one."""
        entries, tensors = view.state_dict, view.tensors
        found = {
            name: entry
            for name, key in view.keys.items()
            if type(entry := entries[key]) is nn.Parameter and entry is tensors.get(name)
        }
        parameters: list[torch.Tensor] = list(found.values())
        held = self._weight_holder(parameters[0]).hold_all(parameters) if self._are_alike(parameters) else None
        return dict(zip(found, held, strict=True)) if held else {}

    def _entry(self, view: ModuleView, name: str, path: Path) -> Tree:
        live = view.live(name)
        if live is None:
            return self._made_entry(view, name, path)
        if isinstance(live, nn.Parameter):
            return self._weight_holder(live).hold(live, path) or self._by_parts(live, path, self.holders_of(live))
        return self._buffers.hold(live, path) or self._by_parts(live, path, Holders(BUFFERS))

    def _made_entry(self, view: ModuleView, name: str, path: Path) -> Tree:
        """One that state_dict() has made, such as extra state or a converted weight."""
        if self.tensors.is_placeholder(view.tensors.get(name)):
            raise UnsupportedError(f"{shown(path)} is split by ZeRO-3 or FSDP, and state_dict() changes it.")
        entry, source = view.state_dict[view.keys[name]], view.tensors.get(name)
        if isinstance(entry, torch.Tensor) and source is not None:
            holder = self._weight_holder(source) if isinstance(source, nn.Parameter) else self._buffers
            return holder.hold(entry, path) or self._by_parts(entry, path)
        return self.walk(entry, path, len(path))

    def _refuse_renamed_placeholder(self, view: ModuleView, path: Path) -> None:
        for name, key in view.keys.items():
            entry = view.state_dict[key]
            if name not in view.tensors and isinstance(entry, torch.Tensor) and entry.shape == (0,):
                if not self.tensors.is_placeholder(entry):
                    raise UnsupportedError(
                        f"{shown(path)} is split by ZeRO-3 or FSDP, and state_dict() renames its empty placeholder."
                    )
