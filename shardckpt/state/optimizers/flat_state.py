"""The tensors of an optimizer that steps flat masters, by parameter where they can be told apart."""

from collections.abc import Callable
from typing import Any

import torch

from shardckpt.format.trees import leaves
from shardckpt.host.tensors import Held, Holders, Pace
from shardckpt.state.optimizers.masters import Master, Stretch
from shardckpt.state.tensors.marks import split_of

MASTER = "master"


def extent_of(master: Master) -> list[tuple[int, int, int]]:
    """Equal for masters that hold the same elements of the same list of parameters."""
    return [(stretch.start, stretch.stop, stretch.offset) for stretch in master.stretches]


def is_per_element(master: Master, state: dict[str, Any]) -> bool:
    """Whether each tensor in it is a scalar, or has a value for each element of the parameters."""
    for (name, *inside), value in leaves(state):
        if isinstance(value, torch.Tensor) and name not in master.own_layouts and (inside or value.numel() != 1):
            if inside or value.shape != master.tensor.shape or type(value) is not torch.Tensor:
                return False
    return True


def by_parameter(
    master: Master, state: dict[str, Any], holders_of: Callable[[torch.Tensor], Holders]
) -> list[dict[str, Any]]:
    """For each stretch, its share of the master and of the state. A scalar is copied for each."""

    def share(flat: torch.Tensor, stretch: Stretch) -> Held:
        return stretch.held_in(flat, master.sharded, holders_of(stretch.parameter))

    entries: list[dict[str, Any]] = [{MASTER: share(master.tensor, stretch)} for stretch in master.stretches]
    for name, value in state.items():
        if name in master.own_layouts:
            _add_own_layout(master, name, value, entries)
            continue
        for entry, stretch in zip(entries, master.stretches, strict=True):
            if not isinstance(value, torch.Tensor):
                entry[name] = value
            elif name != "step" and value.shape == master.tensor.shape:
                entry[name] = share(value, stretch)
            else:
                entry[name] = value.clone()
    return entries


def _add_own_layout(master: Master, name: str, value: torch.Tensor, entries: list[dict[str, Any]]) -> None:
    stretches = {id(stretch.parameter): stretch for stretch in master.own_layouts[name].stretches}
    for entry, share in zip(entries, master.stretches, strict=True):
        if (stretch := stretches.get(id(share.parameter))) is None:
            continue
        is_in_several = stretch.stop - stretch.start > share.stop - share.start
        if is_in_several and split_of(share.parameter):
            offset = stretch.offset + share.start - stretch.start
            stretch, is_in_several = share._replace(offset=offset), False
        # It changes before the optimizer's step, and DeepSpeed lets the ranks' copies of it differ.
        held = stretch.held_in(value, master.sharded and not is_in_several)
        held.form = held.form._replace(pace=Pace.ANY_TIME)
        entry[name] = held
