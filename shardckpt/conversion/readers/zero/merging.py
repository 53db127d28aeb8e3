"""Merges the parts of a model into one tree. What cannot be merged keeps the name of its part."""

from collections import OrderedDict
from typing import Any

from shardckpt.conversion.readers.zero.experts import EXPERT, stacked_layers
from shardckpt.conversion.readers.zero.part import Part, is_same
from shardckpt.conversion.readers.zero.slices import Joined, Joining, Rules, joined_fields
from shardckpt.format.values import TensorLeaf
from shardckpt.frameworks.deepspeed.model_part import Place
from shardckpt.frameworks.deepspeed.part_names import COPY, SLICE, PartName
from shardckpt.state.optimizers.flat import PARTITIONS


class Merging:
    """A stage is `slices` parts in a row."""

    def __init__(self, parts: list[Part], slices: int) -> None:
        self._parts, self._slices, self._rules = parts, slices, Rules(parts[0].saved)
        self._stacks = tuple(f"{layer['expert_key_prefix']}." for layer in stacked_layers(parts[0].saved))
        self.model: dict[str, Any] = OrderedDict()
        self.joined: dict[str, tuple[int, int]] = {}  # the axis and the number of slices, by name
        self._state: dict[str, dict[str, Any]] = {}
        self._keys: dict[tuple[int, str], str] = {}  # by the part's number and the parameter's name there
        ties: dict[object, list[str]] = {}
        holders = {name: [part for part in parts if name in part.model] for each in parts for name in each.model}
        for name, found in holders.items():
            is_tensor = all(isinstance(part.model[name], TensorLeaf) for part in found)
            ties.setdefault(tuple(id(part.model[name]) for part in found) if is_tensor else name, []).append(name)
        for names in ties.values():
            self._merge(names, holders[names[0]])
        order = {name: at for at, name in enumerate(holders)}
        self.model = OrderedDict(sorted(self.model.items(), key=lambda item: order[_plain(item[0])]))

    def _merge(self, names: list[str], holders: list[Part]) -> None:
        """`names` are those of one tensor."""
        name = next((name for name in names if name in holders[0].state), names[0])
        stage = holders[0].place.number // self._slices
        first = [part for part in holders if part.place.number // self._slices == stage]
        joining = self._joining(names, first)
        models = {self._slice_of(part).number: part for part in first}
        if joining is not None and not joining.splits:
            models = dict.fromkeys(range(self._slices), first[0])
        followers: dict[int, list[Part]] = {id(part): [part] for part in models.values()}
        for part in holders:
            model = models.get(self._slice_of(part).number)
            if model and model is not part and is_same(_entry(model, name), _entry(part, name)):
                followers[id(model)].append(part)
            elif model is not part:
                self._add([str(PartName(each, COPY, part.place)) for each in names], name, [part], *_entry(part, name))
        if joining is None:
            for part in first:
                keys = [str(PartName(each, SLICE, self._slice_of(part))) for each in names]
                self._add(keys, name, followers[id(part)], *_entry(part, name))
            return
        weight, fields = _entry(first[0], name)
        if joining.splits:
            fields = fields and joined_fields([part.state[name] for part in first], joining.splits, weight.shape)
            weight = Joined([part.model[name] for part in first], joining.splits)
        if joining.axis is not None:
            self.joined.update(dict.fromkeys(names, (joining.axis, self._slices)))
        self._add(names, name, [part for each in followers.values() for part in each], weight, fields)

    def _slice_of(self, part: Part) -> Place:
        return Place(part.place.number % self._slices, self._slices)

    def _joining(self, names: list[str], stage: list[Part]) -> Joining | None:
        is_dealt_out = (len(stage) == 1 and EXPERT.fullmatch(names[0])) or names[0].startswith(self._stacks)
        if self._slices == 1 or is_dealt_out:
            return Joining([])
        values = [part.model[names[0]] for part in stage]
        if len(stage) < self._slices:
            return None
        if not all(isinstance(value, TensorLeaf) for value in values):
            return Joining([])
        rules = (self._rules.of(name, [value.shape for value in values]) for name in names)
        return next((rule for rule in rules if rule is not None), None)

    def _add(self, keys: list[str], name: str, parts: list[Part], weight: Any, fields: Any) -> None:
        self.model.update(dict.fromkeys(keys, weight))
        if fields is not None:
            key = f"model.{min(keys)}"
            self._state[key] = fields
            self._keys.update(((part.place.number, name), key) for part in parts)

    def optimizer(self) -> dict[str, Any]:
        firsts: dict[int, int] = {}  # a tied parameter has the place of its first name, as in model.parameters()
        order = {f"model.{name}": firsts.setdefault(id(x), at) for at, (name, x) in enumerate(self.model.items())}
        groups: dict[tuple[str, ...], dict[str, Any]] = {}
        for part in self._parts:
            for group in part.groups:
                keys = sorted((self._keys[part.place.number, name] for name in group["params"]), key=order.__getitem__)
                groups.setdefault(tuple(keys), {**group, "params": keys})
        partitions = {name: state for part in self._parts for name, state in part.partitions.items()}
        tree = {"state": self._state, "param_groups": list(groups.values())}
        return {**tree, PARTITIONS: partitions} if partitions else tree


def _entry(part: Part, name: str) -> tuple[Any, Any]:
    return part.model[name], part.state.get(name)


def _plain(name: str) -> str:
    parsed = PartName.parse(name)
    return parsed.name if parsed else name
