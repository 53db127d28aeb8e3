"""Runs work on a few threads, none of which outlives the call."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from shardckpt.storage import cancellation

T = TypeVar("T")
ProgressCallback = Callable[[int, int], object]


def run_parallel(items: Sequence[T], work: Callable[[T], object], threads: int) -> None:
    """Starts the items in order. The first failure, or Ctrl-C, stops the rest and is raised."""
    pending = iter(items)
    failures: list[BaseException] = []
    stop = threading.Event()
    all_started = threading.Event()  # a thread at work would hold the GIL against the start of the next

    def worker(finished: threading.Event) -> None:
        cancellation.obey(stop)
        all_started.wait()
        try:
            for item in pending:
                if stop.is_set():
                    break
                work(item)
        except BaseException as error:
            failures.append(error)
            stop.set()
        finally:
            finished.set()

    started: dict[threading.Thread, threading.Event] = {}
    count = min(threads, len(items))
    if count == 1:
        count = 0  # the calling thread does the work
    try:
        for _ in range(count):
            finished = threading.Event()
            thread = threading.Thread(target=worker, args=(finished,), name="shardckpt-worker")
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 starts no threads during exit, when a save may still be pending
                break
            started[thread] = finished
        all_started.set()
        for finished in started.values():
            while not finished.wait(0.1):
                cancellation.check()
        if not started:
            for item in pending:
                cancellation.check()
                work(item)
    finally:
        stop.set()
        all_started.set()
        # An interrupted join can take a running thread for a finished one, so it comes last.
        wait_out(lambda: [finished.wait() for finished in started.values()])
        for thread in started:
            thread.join()
    if failures:
        try:
            raise failures[0]
        finally:
            failures.clear()  # their tracebacks lead back here, and such a cycle would keep the work's tensors alive


def wait_out(wait: Callable[[], object]) -> None:
    """Puts off another Ctrl-C until `wait` returns. Threads write to addresses that the caller is about to free."""
    interruptions: list[BaseException] = []
    while True:
        try:
            wait()
            break
        except BaseException as interruption:
            interruptions[:] = [interruption]
    if interruptions:
        raise interruptions.pop()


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


@contextmanager
def paused_collection() -> Iterator[None]:
    """Planning makes many small objects and no cycles. Collections would walk the whole heap again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
