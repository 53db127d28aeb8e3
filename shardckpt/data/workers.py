"""Keeps data loaders' workers alive through a signal that a launcher sends to every process of a job."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from shardckpt.state.pytorch import WORKER_LOOP, WORKER_LOOP_MODULES


@contextmanager
def workers_ignoring(signals: tuple[int, ...]) -> Iterator[None]:
    """Covers the workers that start inside it. torch gives them handlers of its own, so the signals are blocked."""
    can_tell_the_sender = hasattr(signal, "sigwaitinfo")
    modules = [sys.modules[name] for name in WORKER_LOOP_MODULES if can_tell_the_sender and name in sys.modules]
    usual = {module: getattr(module, WORKER_LOOP) for module in modules if hasattr(module, WORKER_LOOP)}
    for module, loop in usual.items():
        setattr(module, WORKER_LOOP, _ShieldedLoop(module.__name__, loop, signals))
    try:
        yield
    finally:
        for module, loop in usual.items():
            setattr(module, WORKER_LOOP, loop)


class _ShieldedLoop:
    def __init__(self, module: str, loop: Any, signals: tuple[int, ...]) -> None:
        self._module, self._loop, self._signals = module, loop, signals

    def __reduce__(self) -> Any:
        """A worker that is not forked finds the usual loop in its place."""
        return _ShieldedLoop, (self._module, None, self._signals)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        threading.Thread(target=self._obey_only_the_loader, daemon=True).start()
        return (self._loop or getattr(import_module(self._module), WORKER_LOOP))(*arguments, **options)

    def _obey_only_the_loader(self) -> None:
        parent = multiprocessing.parent_process()
        while signal.sigwaitinfo(self._signals).si_pid != (parent and parent.pid):
            pass
        os._exit(0)  # as torch's own handler does
