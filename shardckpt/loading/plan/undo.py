"""Puts a target back as it was, after an object has refused its state in the middle of a load.

No plan can foresee what a program's own load hook or load_state_dict will do. So where one is about to run, everything
that the load may change is noted first.
"""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from shardckpt.format.shard import round_up
from shardckpt.format.trees import ABSENT, map_leaves
from shardckpt.format.values import SCALARS, Path
from shardckpt.host import machine
from shardckpt.host.buffers import Buffer
from shardckpt.host.tensors import DTYPE_NAMES, copy_bits, is_opaque, tensor_in, tensors_inside
from shardckpt.state.optimizers.flat import FlatOptimizer
from shardckpt.state.optimizers.usual import UsualOptimizer
from shardckpt.state.stateful import Stateful, present_state
from shardckpt.state.target import Target
from shardckpt.state.tensors.subclasses import PLAIN_TYPES
from shardckpt.state.values import objects
from shardckpt.storage.linux import reserve

_CONTAINERS = (dict, list, deque, set)


class Risk(IntEnum):
    """That something refuses its state once the target has begun to change."""

    NONE = 0
    SOME = 1  # the program's own code runs: worth a copy that fits the memory budget
    HIGH = 2  # and it is given other names or shapes than it has: worth one of any size


class Exposure:
    """What a plan says of the code that its steps will run."""

    def __init__(self) -> None:
        self.risk = Risk.NONE
        self.modules: set[Path] = set()  # whose hooks may change any of their tensors
        self.objects: list[tuple[Any, Stateful, Any]] = []  # each with its present state, where that is known

    def raise_to(self, risk: Risk) -> None:
        self.risk = max(self.risk, risk)


class Undo:
    def __init__(self, target: Target, exposure: Exposure) -> None:
        self._target, self._exposure = target, exposure
        self._seen: dict[int, object] = {}  # kept alive, so that nothing else gets their ids
        self._steps: list[Callable[[], object]] = []
        self._reloads: list[Callable[[], object]] = []
        self._memory: dict[object, torch.Tensor] = {}

    def prepare(self, overwritten: Iterable[torch.Tensor], risk: Risk) -> bool:
        """False where there is no room for the copy."""
        for tensor in overwritten:
            self._note_values(tensor)
        for path, view in self._target.modules.items():
            is_exposed = path in self._exposure.modules
            self._note_module(view.given, with_values=is_exposed)
            if is_exposed:
                self._note(list(view.tensors.values()))  # which may be stand-ins
        for owner, stateful, state in self._exposure.objects:
            self._note_object(owner, stateful, state)
        for optimizer in self._target.optimizers.values():
            if isinstance(optimizer, FlatOptimizer):
                self._note([optimizer.param_groups, *(master.stepped_by for master in optimizer.masters)])
            elif isinstance(optimizer, UsualOptimizer):
                self._note(optimizer.optimizer)
        self._note(self._target.given)
        return self._copy_values(may_use_a_file=risk is Risk.HIGH)

    @torch.no_grad()
    def run(self) -> None:
        # What an object keeps out of sight needs its load_state_dict, which in turn may replace what is in sight.
        for step in (*self._steps, *self._reloads, *(self._steps if self._reloads else ())):
            step()

    def _is_new(self, node: object) -> bool:
        if id(node) in self._seen:
            return False
        self._seen[id(node)] = node
        return True

    def _note(self, node: Any) -> None:
        if isinstance(node, nn.Module):
            return self._note_module(node, with_values=True)
        if type(node) in SCALARS or not self._is_new(node):
            return
        if isinstance(node, torch.Tensor):
            self._note_tensor(node, with_values=True)
        elif isinstance(node, np.ndarray):
            if node.flags.writeable:
                self._steps.append(partial(np.copyto, node, node.copy()))
        elif isinstance(node, torch.optim.Optimizer):
            self._note(vars(node))
        else:
            self._note_contents(node)

    def _note_contents(self, node: Any) -> None:
        entries = objects.entries_of(node, self._target.frameworks)
        if isinstance(node, _CONTAINERS):
            self._steps.append(_restorer_of(node))
        elif entries is not None and not isinstance(node, tuple):
            self._steps += [partial(object.__setattr__, node, *each) for each in objects.attributes(node).items()]
        for item in (entries or {}).values():
            self._note(item)

    def _note_module(self, module: nn.Module, with_values: bool) -> None:
        for part in filter(self._is_new, module.modules()):
            for tensor in filter(self._is_new, (*part.parameters(recurse=False), *part.buffers(recurse=False))):
                # A plain tensor changes only through a read. A subclass may be given its values by a step.
                self._note_tensor(tensor, with_values or type(tensor) not in PLAIN_TYPES)
            if with_values:
                self._note(vars(part))

    def _note_object(self, owner: Any, stateful: Stateful, state: Any) -> None:
        """Its attributes are not searched, since one may be a whole dataset."""
        if isinstance(owner, nn.Module | torch.optim.Optimizer):
            self._note(owner)
        elif hasattr(owner, "__dict__") and self._is_new(owner):
            self._steps.append(_restorer_of(vars(owner)))
        if state is ABSENT and not stateful.is_per_rank:  # asking would start a loader's workers
            state = present_state(stateful)
        if state is not ABSENT:
            self._note(state)
            self._reloads.append(partial(_reload, stateful, map_leaves(state, lambda leaf, _: leaf)))

    def _note_tensor(self, tensor: torch.Tensor, with_values: bool) -> None:
        kinds = self._target.tensors
        if nn.parameter.is_lazy(tensor):
            self._steps.append(partial(_rebind, tensor, tensor.data, type(tensor)))
        elif tensor.is_meta or tensor.layout is not torch.strided or kinds.is_placeholder(tensor):
            return
        elif wrapper := kinds.wrapper(tensor):
            self._note(wrapper.local_tensor(tensor))
        elif is_opaque(tensor):
            self._note(tensors_inside(tensor))
        elif with_values:
            data = tensor.data
            self._steps.append(partial(_rebind, tensor, data, type(tensor)))
            self._note_values(data.as_subclass(torch.Tensor))

    def _note_values(self, tensor: torch.Tensor) -> None:
        """An axis along which it is expanded counts once."""
        if tensor.dtype in DTYPE_NAMES and tensor.numel() and tensor.untyped_storage().nbytes():
            shape = tuple(size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            key = tensor.data_ptr(), tensor.dtype, shape, tensor.stride()
            self._memory.setdefault(key, tensor.detach().as_strided(shape, tensor.stride()))

    def _copy_values(self, may_use_a_file: bool) -> bool:
        sizes = [round_up(tensor.nbytes, 64) for tensor in self._memory.values()]
        room = _room_for(sum(sizes), may_use_a_file)
        if room is None:
            return False
        offset = 0
        for tensor, size in zip(self._memory.values(), sizes, strict=True):
            copy = tensor_in(room, offset, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))
            copy_bits(copy, tensor)
            self._steps.append(partial(copy_bits, tensor, copy))
            offset += size
        return True


def _room_for(size: int, may_use_a_file: bool) -> memoryview | None:
    if size <= machine.memory_budget():
        return Buffer(max(size, 1)).view
    if may_use_a_file:
        with suppress(OSError), tempfile.TemporaryFile() as file:
            reserve(file.fileno(), size)
            return np.memmap(file, np.uint8, "r+", shape=(size,)).data
    return None


def _restorer_of(container: Any) -> Callable[[], None]:
    contents = list(container.items() if isinstance(container, dict) else container)

    def restore() -> None:
        container.clear()
        if isinstance(container, dict):
            for key, item in contents:
                container[key] = item
        elif isinstance(container, set):
            container.update(contents)
        else:
            container.extend(contents)

    return restore


def _rebind(tensor: torch.Tensor, data: torch.Tensor, kind: type) -> None:
    """A hook may have given it other memory, or made a lazy parameter a real one."""
    if type(tensor) is not kind or (tensor.data.data_ptr(), tensor.data.shape) != (data.data_ptr(), data.shape):
        tensor.data = data
        tensor.__class__ = kind


def _reload(stateful: Stateful, state: Any) -> None:
    with suppress(Exception):  # it may refuse any state, and then has its attributes back all the same
        stateful.load_state_dict(state)
