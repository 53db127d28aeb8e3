"""Merges the parts of a model into one tree. What cannot be merged keeps the name of its part."""

from collections import OrderedDict
from typing import Any

from shardckpt.conversion.readers.zero.experts import EXPERT, stacked_prefixes
from shardckpt.conversion.readers.zero.part import Part, is_same
from shardckpt.conversion.readers.zero.slices import Joined, Joining, Rules, joined_fields
from shardckpt.format.values import TensorLeaf, Tree
from shardckpt.frameworks.deepspeed.model_part import Place
from shardckpt.frameworks.deepspeed.part_names import COPY, SLICE, PartName
from shardckpt.state.optimizers.flat import PARTITIONS


class Merging:
    """A stage is `slices` parts in a row."""

    def __init__(self, parts: list[Part], slices: int) -> None:
        self._parts, self._slices, self._rules = parts, slices, Rules(parts[0].saved)
        self._stacks = stacked_prefixes(parts[0].saved)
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
        followers = self._add_unequal_copies(names, name, holders, self._originals(first, joining))
        if joining is None:
            for part in first:
                keys = [str(PartName(each, SLICE, self._slice_of(part))) for each in names]
                self._add(keys, name, followers[id(part)], *_entry(part, name))
            return
        weight, fields = _joined_entry(first, name, joining)
        if joining.axis is not None:
            self.joined.update(dict.fromkeys(names, (joining.axis, self._slices)))
        self._add(names, name, [part for each in followers.values() for part in each], weight, fields)

    def _originals(self, stage: list[Part], joining: Joining | None) -> dict[int, Part]:
        """For each slice, the part whose value the others should have too."""
        if joining is not None and not joining.splits:
            return dict.fromkeys(range(self._slices), stage[0])
        return {self._slice_of(part).number: part for part in stage}

    def _add_unequal_copies(
        self, names: list[str], name: str, holders: list[Part], originals: dict[int, Part]
    ) -> dict[int, list[Part]]:
        """Returns the other holders, by the id of the original whose value they have."""
        followers = {id(part): [part] for part in originals.values()}
        for part in holders:
            original = originals.get(self._slice_of(part).number)
            if original is part:
                continue
            if original and is_same(_entry(original, name), _entry(part, name)):
                followers[id(original)].append(part)
            else:
                self._add([str(PartName(each, COPY, part.place)) for each in names], name, [part], *_entry(part, name))
        return followers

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
    """The weight, and its optimizer state if it has any."""
    return part.model[name], part.state.get(name)


def _joined_entry(stage: list[Part], name: str, joining: Joining) -> tuple[Tree, dict[str, Tree] | None]:
    weight, fields = _entry(stage[0], name)
    if not joining.splits:
        return weight, fields
    fields = fields and joined_fields([part.state[name] for part in stage], joining.splits, weight.shape)
    return Joined([part.model[name] for part in stage], joining.splits), fields


def _plain(name: str) -> str:
    parsed = PartName.parse(name)
    return parsed.name if parsed else name
