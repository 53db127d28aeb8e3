"""Keeps a process to one save or load at a time, and remembers the background save that is under way."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from shardckpt.errors import UsageError

T = TypeVar("T")


class SaveFuture(Future[T]):
    """A future that knows whether anybody has looked at its outcome."""

    observed = False

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.observed = True
        return error


class PendingSave(NamedTuple):
    future: SaveFuture[object]
    thread: threading.Thread
    clean_up: Callable[[], None]  # to be called by whoever waits for it


class OneAtATime:
    """Entering waits for the pending save, and for any other thread's call."""

    def __init__(self) -> None:
        self.pending: PendingSave | None = None
        self._finished: SaveFuture[object] | None = None
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            self.finish()
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def finish(self) -> None:
        if self.pending is None:
            return
        future, thread, clean_up = self.pending
        if thread is threading.current_thread():
            raise UsageError("A save's callback cannot save or load: it would wait for itself.")
        Future.exception(future)  # unlike join, this wait is safe to interrupt
        thread.join()
        clean_up()
        self.pending, self._finished = None, future

    def raise_unobserved_failure(self) -> None:
        future, self._finished = self._finished, None
        if future and not future.observed and (error := future.exception()):
            raise error
