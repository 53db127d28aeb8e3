"""The tensors of an optimizer that steps flat masters, by parameter where they can be told apart."""

from typing import Any

import torch

from shardckpt.format.values import leaves
from shardckpt.host.tensors import Held, Pace, Sharing
from shardckpt.state.frameworks.neutral import Master
from shardckpt.state.placement import hold_stretch, split_of

MASTER = "master"


def own_partition_name() -> str:
    ranks = torch.distributed
    return f"rank{ranks.get_rank()}of{ranks.get_world_size()}"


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


def by_parameter(master: Master, state: dict[str, Any]) -> list[dict[str, Any]]:
    """For each stretch, its share of the master and of the state. A scalar is copied for each."""
    entries: list[dict[str, Any]] = [{MASTER: hold_stretch(master.tensor, s, master.sharded)} for s in master.stretches]
    for name, value in state.items():
        if name in master.own_layouts:
            _add_own_layout(master, name, value, entries)
            continue
        for entry, stretch in zip(entries, master.stretches, strict=True):
            if not isinstance(value, torch.Tensor):
                entry[name] = value
            elif name != "step" and value.shape == master.tensor.shape:
                entry[name] = hold_stretch(value, stretch, master.sharded)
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
        held: Held = hold_stretch(value, stretch, master.sharded)
        # It changes before the optimizer's step. Each save compares the ranks' copies, which DeepSpeed lets differ.
        sharing = Sharing.REPLICATED if is_in_several else held.form.sharing
        held.form = held.form._replace(sharing=sharing, pace=Pace.ANY_TIME)
        entry[name] = held
