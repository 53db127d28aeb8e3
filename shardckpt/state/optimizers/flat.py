"""An optimizer that steps flat masters, as those of ZeRO and FSDP1 do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardckpt.format.manifest import OPTIMIZER, Role
from shardckpt.format.values import Path, Tree
from shardckpt.state.optimizers import flat_state
from shardckpt.state.optimizers.flat_state import MASTER
from shardckpt.state.optimizers.kinds import POOLED, Capturing, Key, OptimizerKind, captured_groups
from shardckpt.state.optimizers.masters import Master, Stretch
from shardckpt.state.values.objects import libraries_of

PARTITIONS = "partitions"  # in its tree: state that only the rank which had it can use
ORDERING = "ordering"  # in each of those: the settings that decided which elements the rank had


@dataclass(eq=False)
class FlatOptimizer(OptimizerKind):
    """An optimizer that steps flat masters in the place of the parameters."""

    masters: list[Master]
    param_groups: list[dict[str, Any]]
    name: str
    has_copies: bool = True  # False where every master is a shard of the weights themselves, so that none is saved
    # The settings that change which elements this rank's masters hold, and can leave their sizes the same.
    ordering: Callable[[], dict[str, bool]] = dict

    def parameters_by_group(self) -> list[list[torch.Tensor]]:
        groups: list[list[torch.Tensor]] = [[] for _ in self.param_groups]
        for master in self.masters:
            groups[master.group] += [stretch.parameter for stretch in master.stretches]
        return groups

    def captured(self, capture: Capturing, keys: list[list[Key]], path: Path) -> Tree:
        groups = self.parameters_by_group()
        key_of = {id(p): key for pair in zip(groups, keys, strict=True) for p, key in zip(*pair, strict=True)}
        states = [master.state() for master in self.masters]
        is_per_element = all(map(flat_state.is_per_element, self.masters, states))
        state: dict[Key, Tree] = {}
        for master, fields in zip(self.masters, states, strict=True):
            entries = flat_state.by_parameter(master, fields if is_per_element else {}, capture.holders_of)
            for stretch, entry in zip(master.stretches, entries, strict=True):
                key = key_of[id(stretch.parameter)]
                if captured := self._captured_entry(capture, stretch, entry, (*path, "state", key)):
                    state[key] = captured
        capture.roles[path] = Role(OPTIMIZER, {"masters": self.has_copies, "type": self.name, POOLED: True})
        settings = captured_groups(capture, self.param_groups, keys, path)
        if is_per_element:
            return {"state": state, "param_groups": settings}
        own = {"masters": self._captured_masters(capture, states, path), "param_groups": settings}
        own[ORDERING] = self.ordering()
        return {"state": state, "param_groups": [], PARTITIONS: {own_partition_name(): own}}

    def _captured_entry(self, capture: Capturing, stretch: Stretch, entry: dict[str, Any], path: Path) -> Tree:
        if not self.has_copies:
            del entry[MASTER]
        elif stretch.is_the_weight:
            entry[MASTER] = stretch.parameter
        # A scalar other than the step may differ between partitions, as other values may.
        return {
            name: capture.state(value, (*path, name), stretch.parameter, follows=False)
            if name == "step"
            else capture.walk(value, (*path, name))
            for name, value in entry.items()
        }

    def _captured_masters(self, capture: Capturing, states: list[dict[str, Any]], path: Path) -> Tree:
        """For state that cannot be told apart by parameter."""
        pairs = zip(self.masters, states, strict=True)
        masters = [{"extent": flat_state.extent_of(master), "state": fields} for master, fields in pairs]
        capture.libraries = libraries_of(self.masters[0].stepped_by)
        tree = capture.walk(masters, (*path, PARTITIONS), len(path))
        capture.libraries = frozenset()
        return tree


def own_partition_name() -> str:
    ranks = torch.distributed
    return f"rank{ranks.get_rank()}of{ranks.get_world_size()}"
