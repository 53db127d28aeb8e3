"""A Checkpointer's background saves, one after another, and what becomes of their failures."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from shardckpt.api.checkpointer.alarm import Alarm
from shardckpt.errors import StorageError
from shardckpt.saving.commit.transaction import SaveResult
from shardckpt.text import log

FAILURES_IN_A_ROW = 3


class Saves:
    """All ranks meet a failure at the same call: when the next save begins, or at the end."""

    def __init__(self, save_async: Callable[..., Future[SaveResult]], alarm: Alarm) -> None:
        self._save_async, self._alarm = save_async, alarm
        self._last: Future[SaveResult] | None = None
        self._failures = 0  # in a row, before the last

    def begin(self, step: int, metrics: Mapping[str, Any] | None) -> None:
        start = time.monotonic()
        self._settle_the_last()
        called = time.monotonic()
        self._alarm.is_busy = True
        try:
            self._last = self._save_async(step=step, metrics=metrics)
        except BaseException:
            self._alarm.is_busy = False
            raise
        self._alarm.note_start(time.monotonic() - start)
        self._last.add_done_callback(partial(self._note_end, time.monotonic() - called))

    def finish(self) -> None:
        """Returns once the last is durable."""
        if last := self._last:
            self._last = None
            last.result()

    def _settle_the_last(self) -> None:
        try:
            self.finish()
        except StorageError:
            self._failures += 1
            if self._failures >= FAILURES_IN_A_ROW:
                self._failures = 0
                raise
        else:
            self._failures = 0

    def _note_end(self, blocked_at_the_call: float, future: Future[SaveResult]) -> None:
        error = future.exception()  # so no other call raises it
        if error is None:
            result = future.result()
            return self._alarm.note_end(result.seconds, max(0, result.blocked_seconds - blocked_at_the_call))
        if isinstance(error, StorageError) and self._failures + 1 < FAILURES_IN_A_ROW:
            log.warning("Training goes on. The next save that is due will try again.")
        else:
            self._alarm.ring_now()  # which has all ranks raise it at one step
        self._alarm.note_end(0, 0)
