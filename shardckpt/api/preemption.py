"""Lets all ranks stop at the same step when any of them is told to."""

import os
import signal
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from shardckpt.arguments import checked
from shardckpt.data.workers import workers_ignoring
from shardckpt.ranks.job import is_distributed
from shardckpt.state.pytorch import device_types_of


class Preemption:
    """Catches SIGTERM inside a `with` block. Every rank calls `requested()` once per step, on the training thread."""

    def __init__(self, *, signals: Iterable[int] = (signal.SIGTERM,), group: Any = None) -> None:
        self._signals = tuple(checked({"signals": signals, "group": group})["signals"])
        self._group = group
        self.is_caught = False  # by this rank
        self._shield = ExitStack()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Preemption":
        self._previous = {number: signal.signal(number, self._catch) for number in self._signals}
        self._shield.enter_context(workers_ignoring(self._signals))
        _entered.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._shield.close()
        self._put_the_handlers_back()

    def _put_the_handlers_back(self) -> None:
        if self in _entered:
            _entered.remove(self)
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _catch(self, *_: object) -> None:
        self.is_caught = True
        # A worker from before this block dies of the signal, and torch would then raise in the middle of the step.
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            self._previous.setdefault(signal.SIGCHLD, signal.signal(signal.SIGCHLD, lambda *_: None))

    def requested(self) -> bool:
        """True on all ranks at the same call, once a signal has reached any. It costs one small all-reduce."""
        if not is_distributed():
            return self.is_caught
        flag = torch.tensor([int(self.is_caught)], device=_device_for(self._group or dist.group.WORLD))
        dist.all_reduce(flag, dist.ReduceOp.MAX, self._group)
        return bool(flag.item())


_entered: list[Preemption] = []
_forking = threading.local()


def _before_fork() -> None:
    """A signal has to wait until the child has the usual handlers, or it would be lost."""
    numbers = {number for each in _entered for number in each._signals}
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers) if numbers else None


def _after_fork() -> None:
    if getattr(_forking, "mask", None) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    """A process pool ends its workers with SIGTERM, and waits for them."""
    for each in reversed(_entered[:]):
        each._put_the_handlers_back()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)


def _device_for(group: Any) -> torch.device:
    kinds = device_types_of(group)
    if not kinds or "cpu" in kinds:
        return torch.device("cpu")
    if group.bound_device_id is not None:
        return group.bound_device_id
    # The current device is the first in a script that never sets it, and only moves its model.
    module = torch.get_device_module(kinds[0])
    index = module.current_device()
    if index == 0 and not module.memory_allocated(0):
        index = max(range(module.device_count()), key=module.memory_allocated)
    return torch.device(kinds[0], index)
