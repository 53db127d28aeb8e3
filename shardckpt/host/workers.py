"""Runs work on a few threads, none of which outlives the call."""

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import TypeVar

from shardckpt.host.threads import Crew
from shardckpt.storage import cancellation
from shardckpt.storage.linux import IS_LINUX

T = TypeVar("T")
ProgressCallback = Callable[[int, int], object]


def run_parallel(items: Sequence[T], work: Callable[[T], object], threads: int, shielded: bool = False) -> None:
    """Starts the items in order. The first failure, or Ctrl-C, stops the rest and is raised.

    `shielded` keeps even a single item off this thread, where Ctrl-C could cut its work short at any line.
    """
    pending = iter(items)

    def work_through() -> None:
        for item in pending:
            cancellation.check()
            work(item)

    def work_beside_others() -> None:
        _keep_torch_to_this_thread()
        work_through()

    crew = Crew("shardckpt-worker")
    count = min(threads, len(items))
    try:
        if count > 1 or shielded:
            with suppress(RuntimeError):  # Python 3.12 starts no threads during exit, when a save may still be pending
                crew.start(work_beside_others if count > 1 else work_through, count)
        if crew.is_empty:
            work_through()
        crew.wait()
    finally:
        crew.call_off()
    crew.raise_failure()


def _keep_torch_to_this_thread() -> None:
    """Or each worker would get a team of OpenMP threads as large as the machine. torch's own setting is global."""
    get_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    if get_threads and (set_threads := _openmp_setter()):
        get_threads()  # which gives a new thread torch's setting, and so has to come first
        set_threads(1)


@cache
def _openmp_setter() -> Callable[[int], object] | None:
    return getattr(ctypes.PyDLL(None), "omp_set_num_threads", None) if IS_LINUX else None


def run_shielded(work: Callable[[], T]) -> T:
    """For work that enters torch's modes or changes global settings, which Ctrl-C on this thread could leave on."""
    results: list[T] = []
    run_parallel([work], lambda call: results.append(call()), threads=1, shielded=True)
    return results[0]


class Progress:
    """Calls back with (bytes done, bytes in all), from any thread but one call at a time."""

    def __init__(self, callback: ProgressCallback | None, total: int) -> None:
        self._callback = callback
        self._total = total
        self._done = 0
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        if self._callback:
            with self._lock:
                self._done += count
                self._callback(self._done, self._total)
