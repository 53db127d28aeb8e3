"""Flat tensors that hold stretches of several parameters."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardckpt.format.boxes import Box, Shape, flat_boxes, whole
from shardckpt.host.tensors import Held, Holders, Pace
from shardckpt.state.tensors.axis_orders import Order
from shardckpt.state.tensors.kinds import Parts, Placement
from shardckpt.state.tensors.marks import split_of
from shardckpt.state.tensors.subclasses import elements_of


def flat_parts(shape: Shape, start: int, stop: int, flat: torch.Tensor, order: Order | None = None) -> Parts:
    """The boxes of elements start..stop of a tensor, which lie at the beginning of `flat` with its axes in `order`."""
    if order:
        back = [order.index(axis) for axis in range(len(order))]
        return [
            (Box(tuple(box.offset[at] for at in back), tuple(box.size[at] for at in back)), data.permute(back))
            for box, data in flat_parts(tuple(shape[axis] for axis in order), start, stop, flat)
        ]
    parts, at = [], 0
    for box in flat_boxes(whole(shape), start, stop):
        parts.append((box, flat.detach()[at : at + box.volume].view(box.size)))
        at += box.volume
    return parts


class Stretch(NamedTuple):
    """Elements start..stop of a parameter lie at `offset` in a master. It may be empty."""

    parameter: torch.Tensor
    shape: Shape  # of the whole parameter
    start: int
    stop: int
    offset: int
    is_the_weight: bool = False  # the master is the parameter's own memory, and no copy
    order: Order | None = None  # None where the elements are counted in row-major order

    def placement_in(self, flat: torch.Tensor) -> Placement:
        """Where this parameter's share lies in the master, or in any state that is laid out like it."""
        if flat.dim() > 1:  # a master of one parameter, which has its shape and its strides
            return Placement(self.shape, [(whole(self.shape), flat.detach())] if flat.numel() else [], flat)
        share = flat.detach().view(-1)[self.offset :]
        return Placement(self.shape, flat_parts(self.shape, self.start, self.stop, share, self.order), flat)

    def held_in(self, flat: torch.Tensor, is_split: bool, holders: Holders = Holders()) -> Held:
        """This parameter's share of the master, or of state that is laid out like it."""
        split = split_of(self.parameter)
        placement = self.placement_in(elements_of(flat)).within(split)
        return placement.held(("optimizer",), is_split or split is not None, holders, Pace.OPTIMIZER_STEP)


class StateLayout(NamedTuple):
    """Where the parameters lie in one flat tensor of optimizer state."""

    stretches: list[Stretch]
    size: int
    dtype: torch.dtype


@dataclass(eq=False)
class Master:
    """This rank's flat fp32 copy of some parameters, which is what the optimizer steps."""

    tensor: torch.Tensor
    stepped_by: torch.optim.Optimizer
    group: int
    sharded: bool
    stretches: list[Stretch]
    own_layouts: dict[str, StateLayout] = field(default_factory=dict)  # of state that the engine itself updates

    def layout_of(self, name: str) -> StateLayout:
        dtype = torch.float32 if getattr(self.stepped_by, "fp32_optimizer_states", False) else self.tensor.dtype
        return self.own_layouts.get(name) or StateLayout(self.stretches, self.tensor.numel(), dtype)

    def state(self) -> dict[str, Any]:
        return self.stepped_by.state.get(self.tensor, {})

    def room_for(self, name: str) -> torch.Tensor:
        """The tensor of that name in the state, or a new one of zeros for `set_state`."""
        current = self.state().get(name)
        fits = isinstance(current, torch.Tensor) and current.numel() == self.layout_of(name).size
        return current if fits else self._new_state(name)  # type: ignore[return-value]

    def _new_state(self, name: str) -> torch.Tensor:
        _, size, dtype = self.layout_of(name)
        if size == self.tensor.numel():
            return torch.zeros_like(self.tensor, dtype=dtype, requires_grad=False)
        return self.tensor.new_zeros(size, dtype=dtype)

    def set_state(self, state: dict[str, Any]) -> None:
        self.stepped_by.state.pop(self.tensor, None)
        if state:
            self.stepped_by.state[self.tensor] = state
