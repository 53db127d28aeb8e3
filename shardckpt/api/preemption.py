"""Lets all ranks stop at the same step when any of them is told to."""

import signal
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from shardckpt.data.workers import workers_ignoring
from shardckpt.ranks.job import is_distributed


class Preemption:
    """Catches SIGTERM inside a `with` block. Every rank calls `requested()` once per step, on the training thread."""

    def __init__(self, *, signals: Iterable[int] = (signal.SIGTERM,), group: Any = None) -> None:
        self._signals = tuple(signals)
        self._group = group
        self._caught = False
        self._shield = ExitStack()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Preemption":
        self._previous = {number: signal.signal(number, self._catch) for number in self._signals}
        self._shield.enter_context(workers_ignoring(self._signals))
        return self

    def __exit__(self, *_: object) -> None:
        self._shield.close()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _catch(self, *_: object) -> None:
        self._caught = True
        # A worker from before this block dies of the signal, and torch would then raise in the middle of the step.
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            self._previous.setdefault(signal.SIGCHLD, signal.signal(signal.SIGCHLD, lambda *_: None))

    def requested(self) -> bool:
        """True on all ranks at the same call, once a signal has reached any. It costs one small all-reduce."""
        if not is_distributed():
            return self._caught
        on_cpu = (
            any(backend in dist.get_backend(self._group) for backend in ("gloo", "mpi"))
            or not torch.cuda.is_available()
        )
        flag = torch.tensor([int(self._caught)], device="cpu" if on_cpu else "cuda")
        dist.all_reduce(flag, dist.ReduceOp.MAX, self._group)
        return bool(flag.item())
