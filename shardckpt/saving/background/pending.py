"""Keeps a process to one save or load at a time, and remembers the background save that is under way."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from shardckpt.errors import UsageError
from shardckpt.host.threads import Crew
from shardckpt.host.workers import ProgressCallback
from shardckpt.storage.location import Location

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
    crew: Crew  # empty where it has run on the caller's thread
    runs: tuple[Location, ...]
    clean_up: Callable[[], None]  # to be called by whoever waits for it


class OneAtATime:
    """Entering waits for the pending save, and for any other thread's call."""

    def __init__(self) -> None:
        self.pending: PendingSave | None = None
        self._finished: SaveFuture[object] | None = None
        self._lock = threading.RLock()
        self._this_thread = threading.local()

    def as_callback(self, progress: ProgressCallback | None) -> ProgressCallback | None:
        """The same function, which now shows that a call from inside it must not wait."""
        if progress is None:
            return None

        def callback(done: int, total: int) -> None:
            self._this_thread.is_in_callback = True
            try:
                progress(done, total)
            finally:
                self._this_thread.is_in_callback = False

        return callback

    @property
    def _is_in_callback(self) -> bool:
        pending = self.pending
        is_its_thread = pending is not None and pending.crew.has_this_thread
        return is_its_thread or getattr(self._this_thread, "is_in_callback", False)

    def wait_for(self, *locations: Location | None) -> None:
        """Waits for the pending save if it goes to one of these runs, or to the run of one of these checkpoints."""
        if (pending := self.pending) and not self._is_in_callback:
            places = [location.physical for location in locations if location]
            if any(
                run.physical in (place, place.parent, place.parent.parent) for run in pending.runs for place in places
            ):
                pending.crew.wait()

    def __enter__(self) -> None:
        if self._is_in_callback:
            raise UsageError("A callback of a save or load cannot save, load or wait: it would wait for itself.")
        self._lock.acquire()
        try:
            self.finish()
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def finish(self) -> None:
        if pending := self.pending:
            pending.crew.wait()
            pending.clean_up()
            self.pending, self._finished = None, pending.future

    def unobserved_failure(self) -> BaseException | None:
        """That of the last background save, once."""
        self.finish()
        future, self._finished = self._finished, None
        return future.exception() if future and not future.observed else None

    def raise_unobserved_failure(self) -> None:
        if error := self.unobserved_failure():
            raise error
