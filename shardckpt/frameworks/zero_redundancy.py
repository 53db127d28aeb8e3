"""torch's ZeroRedundancyOptimizer, which gives each parameter's whole state to one rank."""

from collections.abc import Sequence
from typing import Any

import torch

from shardckpt.errors import UnsupportedError
from shardckpt.format.values import Path
from shardckpt.state.framework import Framework, StandIns
from shardckpt.state.optimizers.usual import UsualOptimizer
from shardckpt.state.pytorch import is_instance
from shardckpt.text import shown


class Share:
    """An ordinary optimizer with all the groups, and with state only for this rank's parameters. It gathers nothing."""

    def __init__(self, sharded: Any, path: Path) -> None:
        if not isinstance(getattr(sharded, "optim", None), torch.optim.Optimizer):
            raise UnsupportedError(f"{shown(path)} overlaps its step with DDP, which is not supported.")
        self.optimizer, self.param_groups = sharded.optim, sharded.param_groups
        everyone = (parameter for group in self.param_groups for parameter in group["params"])
        position_of = {id(parameter): at for at, parameter in enumerate(everyone)}
        own = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self._positions = [position_of[id(parameter)] for parameter in own]
        self.own_ids = set(map(id, own))
        self._group_positions = [[position_of[id(each)] for each in group["params"]] for group in self.param_groups]

    @property
    def state(self) -> dict[Any, Any]:
        return self.optimizer.state

    def state_dict(self) -> dict[str, Any]:
        own, to_all = self.optimizer.state_dict(), dict(enumerate(self._positions))
        groups = zip(self.param_groups, self._group_positions, strict=True)
        return {
            **own,
            "state": {to_all.get(key, key): fields for key, fields in own["state"].items()},
            "param_groups": [{**group, "params": positions} for group, positions in groups],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        to_own = {position: at for at, position in enumerate(self._positions)}
        groups = [
            {**group, "params": sorted(to_own[position] for position in group["params"] if position in to_own)}
            for group in saved["param_groups"]
        ]
        state = {to_own.get(key, key): fields for key, fields in saved["state"].items()}
        self.optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})


class _SharedOut(UsualOptimizer):
    is_pooled = True

    @property
    def step_counter(self) -> Any:
        return self.optimizer.optimizer

    def keeps_state_of(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self.optimizer.own_ids


class ZeroRedundancy(Framework):
    def optimizer(self, optimizer: Any, stand_ins: Sequence[StandIns], path: Path) -> Any:
        is_sharded = is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")
        return _SharedOut(Share(optimizer, path)) if is_sharded else optimizer
