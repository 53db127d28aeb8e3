"""Gives memory to a target's tensors that are on the meta device."""

from collections.abc import Callable
from functools import cached_property

import torch

from shardckpt.errors import UnsupportedError
from shardckpt.loading.plan.findings import Findings
from shardckpt.loading.plan.reads import Reads
from shardckpt.state.target import Target
from shardckpt.state.tensors import subclasses
from shardckpt.state.tensors.kinds import TensorKinds
from shardckpt.state.values.leaves import type_name


class Replacements:
    def __init__(self, target: Target, steps: list[Callable[[], object]], findings: Findings, reads: Reads) -> None:
        self._target, self._steps, self._findings = target, steps, findings
        self._reads = reads
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # the old one is kept, and so is its id
        self._swapped: set[int] = set()

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The memory that a step will swap into it."""
        new = self._memory_for(tensor, self._devices.get(id(tensor)) or usual_device(tensor, self._target.tensors))
        if id(tensor) not in self._swapped:
            self._swapped.add(id(tensor))
            # Swapping keeps the object, which ties and optimizers refer to.
            self._steps.append(lambda: torch.utils.swap_tensors(tensor, new))
        return new

    def undo(self) -> None:
        for tensor, new in self._made.values():
            if id(tensor) in self._swapped and new.is_meta and not tensor.is_meta:
                torch.utils.swap_tensors(tensor, new)

    def _memory_for(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        if id(tensor) not in self._made:
            new = self._empty_like(tensor, device)
            if isinstance(tensor, torch.nn.Parameter):
                new = torch.nn.Parameter(new, tensor.requires_grad)
            self._keep_class(tensor, new)
            self._reads.note_new(self._target.tensors.local(new))
            vars(new).update(vars(tensor) | vars(new))  # a new wrapper keeps its own inner tensors
            self._made[id(tensor)] = tensor, new
        return self._made[id(tensor)][1]

    def _empty_like(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        if not self._target.tensors.wrapper(tensor) or self._target.tensors.wraps_a_subclass(tensor):
            new = subclasses.rebuilt_with(tensor, lambda part: self._part(part, device))
            if new is not None and not new.is_meta:  # its settings can name the device
                return new
        try:
            return torch.empty_like(tensor, device=device)
        except (NotImplementedError, TypeError) as error:
            raise UnsupportedError(
                f"A {type_name(tensor)} cannot leave the meta device, as its class supports neither "
                "__tensor_unflatten__ nor empty_like. Build it on a real device."
            ) from error

    def _part(self, part: torch.Tensor, device: torch.device) -> torch.Tensor:
        # Detached, because the target may hold the part too, and a swap puts its replacement on the meta device.
        return self._memory_for(part, device).detach() if part.is_meta else part

    def _keep_class(self, tensor: torch.Tensor, new: torch.Tensor) -> None:
        if type(new) is type(tensor):
            return
        if type(new) in subclasses.PLAIN_TYPES and not subclasses.has_own_dispatch(tensor):
            new.__class__ = type(tensor)
        else:
            self._findings.problems.append(
                f"a {type_name(tensor)} would leave the meta device as a {type_name(new)}. Build it on a real device"
            )

    @cached_property
    def _devices(self) -> dict[int, torch.device]:
        layers = [layer for view in self._target.modules.values() for _, layer in view.parts]
        by_layer = (framework.devices(layer) for framework in self._target.frameworks for layer in layers)
        return {key: device for found in by_layer for key, device in found.items()}


def usual_device(tensor: torch.Tensor, kinds: TensorKinds) -> torch.device:
    """Where a tensor on the meta device gets its memory, unless a framework wants it elsewhere."""
    device = kind.device(tensor) if (kind := kinds.wrapper(tensor)) else torch.get_default_device()
    return torch.device("cpu") if device.type == "meta" else device
