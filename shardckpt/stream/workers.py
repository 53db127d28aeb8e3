"""Runs work on a few threads, none of which outlives the call."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from shardckpt.storage import cancellation

T = TypeVar("T")
ProgressCallback = Callable[[int, int], object]


class Ending:
    """The end of a thread's work. Ctrl-C can leave an Event's lock held for good, which cannot happen to this."""

    def __init__(self) -> None:
        self._has_come = False
        self._held_until_then = threading.Lock()
        self._held_until_then.acquire()

    def after(self, work: Callable[..., object], *arguments: object) -> None:
        try:
            work(*arguments)
        finally:
            self._has_come = True
            self._held_until_then.release()

    def wait(self) -> None:
        while not self._has_come:
            if not self._held_until_then.acquire(timeout=0.1):
                cancellation.check()

    @staticmethod
    def wait_out(*endings: "Ending") -> None:
        """Puts off another Ctrl-C until they have come. Threads write to addresses that the caller is about to free."""
        interruptions: list[BaseException] = []
        while True:
            try:
                for ending in endings:
                    ending.wait()
                break
            except BaseException as interruption:
                interruptions[:] = [interruption]
        if interruptions:
            raise interruptions.pop()


def run_parallel(items: Sequence[T], work: Callable[[T], object], threads: int) -> None:
    """Starts the items in order. The first failure, or Ctrl-C, stops the rest and is raised."""
    pending = iter(items)
    failures: list[BaseException] = []
    stop = threading.Event()
    starting = threading.Lock()  # a thread at work would hold the GIL against the start of the next
    started: dict[threading.Thread, Ending] = {}

    def worker() -> None:
        cancellation.obey(stop)
        with starting:
            if threading.current_thread() not in started:  # Ctrl-C came during its start, so nobody waits for it
                return
        try:
            for item in pending:
                if stop.is_set():
                    break
                work(item)
        except BaseException as error:
            failures.append(error)
            stop.set()

    count = min(threads, len(items))
    if count == 1:
        count = 0  # the calling thread does the work
    try:
        with starting:
            for _ in range(count):
                ending = Ending()
                thread = threading.Thread(target=ending.after, args=(worker,), name="shardckpt-worker")
                try:
                    thread.start()
                except RuntimeError:  # Python 3.12 starts no threads during exit, when a save may still be pending
                    break
                started[thread] = ending
        for ending in started.values():
            ending.wait()
        if not started:
            for item in pending:
                cancellation.check()
                work(item)
    finally:
        stop.set()
        Ending.wait_out(*started.values())  # an interrupted join can take a running thread for a finished one
        for thread in started:
            thread.join()
    if failures:
        try:
            raise failures[0]
        finally:
            failures.clear()  # their tracebacks lead back here, and such a cycle would keep the work's tensors alive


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
