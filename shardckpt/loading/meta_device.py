"""Gives memory to a target's tensors that are on the meta device."""

from collections.abc import Callable
from functools import cached_property

import torch

from shardckpt.errors import UnsupportedError
from shardckpt.state import wrappers
from shardckpt.state.frameworks import dtensor, questions
from shardckpt.state.leaves import type_name
from shardckpt.state.target import Target


class Replacements:
    """It adds to the `steps` and `warnings` of a load's plan."""

    def __init__(self, target: Target, steps: list[Callable[[], object]], warnings: list[str]) -> None:
        self._target, self._steps, self._warnings = target, steps, warnings
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # the old one is kept, and so is its id
        self._swapped: set[int] = set()

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The memory that a step will swap into it."""
        new = self._memory_for(tensor, self._homes.get(id(tensor)) or questions.usual_home(tensor))
        if id(tensor) not in self._swapped:
            self._swapped.add(id(tensor))
            # Swapping keeps the object, which ties and optimizers refer to.
            self._steps.append(lambda: torch.utils.swap_tensors(tensor, new))
        return new

    def _memory_for(self, tensor: torch.Tensor, home: torch.device) -> torch.Tensor:
        if id(tensor) not in self._made:
            new = self._empty_like(tensor, home)
            if isinstance(tensor, torch.nn.Parameter):
                new = torch.nn.Parameter(new, tensor.requires_grad)
            self._warn_of_another_class(tensor, new)
            vars(new).update(vars(tensor) | vars(new))  # a new wrapper keeps its own inner tensors
            self._made[id(tensor)] = tensor, new
        return self._made[id(tensor)][1]

    def _empty_like(self, tensor: torch.Tensor, home: torch.device) -> torch.Tensor:
        if not questions.is_facade(tensor) or dtensor.wraps_a_subclass(tensor):
            new = wrappers.rebuilt_with(tensor, lambda part: self._part(part, home))
            if new is not None and not new.is_meta:  # its settings can name the device
                return new
        try:
            return torch.empty_like(tensor, device=home)
        except (NotImplementedError, TypeError) as error:
            raise UnsupportedError(
                f"A {type_name(tensor)} cannot leave the meta device, as its class supports neither "
                "__tensor_unflatten__ nor empty_like. Build it on a real device."
            ) from error

    def _part(self, part: torch.Tensor, home: torch.device) -> torch.Tensor:
        # Detached, because the target may hold the part too, and a swap puts its replacement on the meta device.
        return self._memory_for(part, home).detach() if part.is_meta else part

    def _warn_of_another_class(self, tensor: torch.Tensor, new: torch.Tensor) -> None:
        warning = f"A {type_name(tensor)} leaves the meta device as a {type_name(new)}."
        if type(new) is not type(tensor) and warning not in self._warnings:
            self._warnings.append(warning)

    @cached_property
    def _homes(self) -> dict[int, torch.device]:
        return questions.homes_in(part for view in self._target.modules.values() for _, part in view.parts)
